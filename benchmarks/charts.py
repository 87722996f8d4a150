"""The plots of docs/benchmarks.md."""

from itertools import accumulate, groupby
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter
from speed import IK, PEER
from tables import FULL, rows_of, setting

FAMILIES = {
    "adaptive": "tieredkv",
    "sink": "sinks and a window",
    "kvpress": "kvpress, its best press",
    "llama.cpp": "llama.cpp, 4 bits",
    "transformers": "quantised cache",
}


def per_byte(records):
    rows = {name: row for name, row in rows_of(records).items() if not name.endswith("first use")}
    figure = Figure(figsize=(9, 3.9), dpi=110, layout="constrained")
    kl, recall = figure.subplots(1, 2, sharex=True)
    measures = ((kl, "kl", lambda by_text: fmean(by_text.values()), min), (recall, "recalled", int, max))
    for index, (start, title) in enumerate(FAMILIES.items()):
        for panel, key, figure_of, best in measures:
            mine = [row for name, row in rows.items() if name.startswith(start) and row.get(key, {}) != {}]
            if not mine:
                continue
            points = sorted((round(row["MiB"], 1), figure_of(row[key])) for row in mine)
            line = {size: best(y for _, y in same) for size, same in groupby(points, key=lambda point: point[0])}
            width = 2.6 if start == "adaptive" else 1.4
            panel.plot(line.keys(), line.values(), "o-", color=f"C{index}", label=title, linewidth=width)
    recall.plot(rows[FULL]["MiB"], rows[FULL]["recalled"], "ks", label=FULL)
    recall.axhline(rows[FULL]["recalled"], color="black", linestyle=":", linewidth=1)
    kl.set(ylim=0, ylabel="KL from the full cache (lower is better)")
    recall.set(ylabel=f"facts recalled, of {rows[FULL]['facts']}")
    for panel in (kl, recall):
        panel.set_xscale("log", base=2)
        panel.set_xlabel("memory (MiB)")
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.grid(alpha=0.25)
    figure.suptitle(setting(next(iter(records))))
    figure.legend(*recall.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def speed(records):
    """The time for a token, and the time to read a prompt."""
    parts, colours = rows_of(records), {PEER: "tab:gray"}
    figure = Figure(figsize=(9, 3.9), dpi=110, layout="constrained")
    decode, prefill = figure.subplots(1, 2)

    def plot(panel, name, x, y, **style):
        colour = colours.setdefault(name, f"C{len(colours) - 1}")
        label = {PEER: "stock llama.cpp", IK: IK}.get(name, f"tieredkv, {name}")
        panel.plot(x, y, color=colour, label=label, linewidth=2.2, **style)

    times = parts.get("decode", {}).get("ms", {})
    for name, own in times.items():
        plot(decode, name, [int(at) for at in own], list(own.values()), marker="o")
    for name, seconds in parts.get("prefill", {}).get("seconds", {}).items():
        plot(prefill, name, [0, *parts["prefill"]["stops"]], [0, *accumulate(seconds)])
    decode.set(title="Decoding", xscale="log", xlabel="position", ylabel="ms a token")
    decode.set_xticks(sorted({int(at) for own in times.values() for at in own}))
    decode.xaxis.set_minor_locator(NullLocator())
    prefill.set(title="Prefill", xlabel="tokens of the prompt", ylabel="seconds")
    for panel in (decode, prefill):
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.25)
    part, record = next(iter(records.items()))
    figure.suptitle(f"{setting(part)} on {record['run']['processor']}, threads: {record['run']['threads']}", size=10)
    lines = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure
