"""Print what per_byte.py and peers.py saved as a Markdown table, judge it, and draw KL and recall against bytes."""

import argparse
import json
import sys
from itertools import groupby
from pathlib import Path
from statistics import fmean

from common import MEMORY, WINDOW, verdict
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from per_byte import FULL

MIB = 2**20


def load(paths):
    files = [json.loads(path.read_text()) for path in paths]
    if any(file["task"] != files[0]["task"] for file in files):
        raise SystemExit("These results are from different texts or settings.")
    return files[0]["task"], {name: row for file in files for name, row in file["rows"].items()}


def print_table(task, rows):
    facts = sum(len(passage["facts"]) for passage in task["passages"])
    titles = ["memory", "MiB", *(f"KL, {text}" for text in task["texts"]), f"recalled, of {facts}"]
    print(f"{task['model']}, {task['dtype']}, {task['length']:,} tokens\n")
    lines = [titles, ["---"] * len(titles)]
    for name, row in sorted(rows.items(), key=lambda item: round(item[1]["bytes"] / MIB, 1)):
        kl = [f"{row['kl'][text]:.4f}" if row["kl"] else "" for text in task["texts"]]
        lines.append([name, f"{row['bytes'] / MIB:.1f}", *kl, str(sum(row["recalled"])) if row["recalled"] else ""])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def judge(task, rows, args):
    ours, met = rows[args.memory], []
    recalled = sum(ours["recalled"])
    if FULL in rows:
        share = recalled / max(1, sum(rows[FULL]["recalled"]))
        met.append(verdict("recall / the full cache's", share, at_least=args.recall_target))
    if uniform := rows.get(f"{args.memory},heads=uniform"):
        met.append(verdict("recalled, less a uniform bank's", recalled - sum(uniform["recalled"]), at_least=0))
        for text, kl in uniform["kl"].items():
            met.append(verdict(f"{text}: KL / a uniform bank's", ours["kl"][text] / kl, at_most=1))
    if args.window not in rows:
        return all(met)
    window = rows[args.window]
    met.append(verdict(f"bytes / {args.window}", ours["bytes"] / window["bytes"], at_most=1))
    if FULL not in rows:
        met.append(verdict(f"recall / {args.window}", recalled / max(1, sum(window["recalled"])), at_least=2))
    presses = [row for name, row in rows.items() if name.startswith("kvpress") and row["bytes"] == window["bytes"]]
    for text in task["texts"]:
        met.append(verdict(f"{text}: KL / {args.window}", ours["kl"][text] / window["kl"][text], at_most=0.25))
        if best := min((row["kl"][text] for row in presses if row["kl"]), default=None):
            met.append(verdict(f"{text}: KL / the best press of that size", ours["kl"][text] / best, at_most=0.4))
    return all(met)


def family(name):
    """The line that a row belongs to in the plot, if any."""
    if name.startswith("adaptive"):
        return None if "," in name else "tieredkv"
    known = {"sink": "sinks and a window", "kvpress": "kvpress, its best press", "transformers": "quantised cache"}
    return next((title for start, title in known.items() if name.startswith(start)), None)


def draw(task, rows):
    figure = Figure(figsize=(9, 3.9), dpi=110, layout="constrained")
    kl, recall = figure.subplots(1, 2, sharex=True)
    measures = ((kl, "kl", lambda by_text: fmean(by_text.values()), min), (recall, "recalled", sum, max))
    for title in dict.fromkeys(filter(None, map(family, rows))):
        for panel, key, figure_of, best in measures:
            mine = [row for name, row in rows.items() if family(name) == title and row[key]]
            points = sorted((row["bytes"] / MIB, figure_of(row[key])) for row in mine)
            line = {size: best(y for _, y in same) for size, same in groupby(points, key=lambda point: point[0])}
            panel.plot(
                line.keys(), line.values(), marker="o", label=title, linewidth=2.6 if title == "tieredkv" else 1.4
            )
    recall.plot(rows[FULL]["bytes"] / MIB, sum(rows[FULL]["recalled"]), "ks", label=FULL)
    recall.axhline(sum(rows[FULL]["recalled"]), color="black", linestyle=":", linewidth=1)
    kl.set(yscale="log", ylabel="KL from the full cache (lower is better)")
    recall.set(ylabel=f"facts recalled, of {len(rows[FULL]['recalled'])}")
    for panel in (kl, recall):
        panel.set_xscale("log", base=2)
        panel.set_xlabel("memory (MiB)")
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.grid(alpha=0.25)
    kl.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    kl.yaxis.set_minor_formatter(NullFormatter())
    figure.suptitle(f"{Path(task['model']).name} in {task['dtype']}, {task['length']:,} tokens")
    figure.legend(*recall.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--memory", default=MEMORY, help="the memory under test")
    parser.add_argument("--window", default=WINDOW, help="the baseline of the same size")
    parser.add_argument("--recall-target", type=float, default=0.85, help="the least share of the full cache's")
    parser.add_argument("--plot", type=Path, help="a picture to draw")
    args = parser.parse_args(arguments)
    task, rows = load(args.results)
    print_table(task, rows)
    if args.plot:
        draw(task, rows).savefig(args.plot)
    return judge(task, rows, args)


if __name__ == "__main__":
    sys.exit(not main())
