"""The plots of docs/benchmarks.md."""

from itertools import groupby
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter
from speed_contender import PEER, RUNTIMES, TITLES
from tables import FULL, rows_of, setting

FAMILIES = {
    "adaptive": "tieredkv",
    "sink": "sinks and a window",
    "kvpress": "kvpress, its best press",
    "transformers": "quantised cache",
}
STYLES = {
    "ours": {"color": "tab:blue", "marker": "o", "linewidth": 2.6},
    "ours-compiled": {"color": "navy", "marker": "D", "linewidth": 2.6},
    "dynamic": {"color": "tab:red", "marker": "o"},
    "static": {"color": "tab:orange", "marker": "s"},
    "static-compiled": {"color": "tab:brown", "marker": "D"},
    "llama-16": {"color": "tab:green", "marker": "o"},
    "llama-8": {"color": "tab:olive", "marker": "s"},
}
GGUF_STYLES = STYLES | {
    "gguf": {"color": "tab:purple", "marker": "o", "linewidth": 3},
    "gguf-1024": {"color": "orchid", "marker": "s"},
    PEER: STYLES["llama-16"] | {"linewidth": 3},
    "ours": STYLES["ours"] | {"linewidth": 1.5},
    "ours-compiled": STYLES["ours-compiled"] | {"linewidth": 1.5},
}
MEASURES = {
    "median ms": "decode, median (ms a token)",
    "p99 ms": "decode, 99th percentile (ms)",
    "prefill": "prefill (tokens a second)",
    "peak MiB": "peak memory (MiB)",
}
FLOORS = {"ours": ("floor, ours", ":"), "dynamic": ("floor, full cache", "--")}


def per_byte(records):
    rows = {name: row for name, row in rows_of(records).items() if "heads=" not in name}
    figure = Figure(figsize=(9, 3.9), dpi=110, layout="constrained")
    kl, recall = figure.subplots(1, 2, sharex=True)
    measures = ((kl, "kl", lambda by_text: fmean(by_text.values()), min), (recall, "recalled", int, max))
    for start, title in FAMILIES.items():
        for panel, key, figure_of, best in measures:
            mine = [row for name, row in rows.items() if name.startswith(start) and row.get(key, {}) != {}]
            points = sorted((round(row["MiB"], 1), figure_of(row[key])) for row in mine)
            line = {size: best(y for _, y in same) for size, same in groupby(points, key=lambda point: point[0])}
            panel.plot(line.keys(), line.values(), "o-", label=title, linewidth=2.6 if start == "adaptive" else 1.4)
    recall.plot(rows[FULL]["MiB"], rows[FULL]["recalled"], "ks", label=FULL)
    recall.axhline(rows[FULL]["recalled"], color="black", linestyle=":", linewidth=1)
    kl.set(yscale="log", ylabel="KL from the full cache (lower is better)")
    recall.set(ylabel=f"facts recalled, of {rows[FULL]['facts']}")
    for panel in (kl, recall):
        panel.set_xscale("log", base=2)
        panel.set_xlabel("memory (MiB)")
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.grid(alpha=0.25)
    kl.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    kl.yaxis.set_minor_formatter(NullFormatter())
    figure.suptitle(setting(next(iter(records))))
    figure.legend(*recall.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def speed(records):
    """Each run has panels of its own: one for every measure that it has at several positions."""
    wanted = [
        (record, key)
        for record in records.values()
        for key in MEASURES
        if any(len(_line(record, name, key)) > 1 for name in STYLES)
    ]
    rows = -(-len(wanted) // 2)
    figure = Figure(figsize=(9, 1.1 + 2.9 * rows), dpi=110, layout="constrained")
    for index, (record, key) in enumerate(wanted):
        panel = figure.add_subplot(rows, 2, index + 1)
        for name, style in STYLES.items():
            if line := _line(record, name, key):
                panel.plot(line.keys(), line.values(), label=TITLES[name], markersize=4, **style)
        for name, (label, dashes) in FLOORS.items():
            if key == "median ms" and (line := _line(record, name, "floor ms")):
                panel.plot(line.keys(), line.values(), color="gray", linestyle=dashes, label=label)
        _by_position(panel, record["run"], MEASURES[key])
    lines = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    figure.suptitle(setting(next(iter(records))))
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def gguf_speed(records):
    ((part, record),) = records.items()
    figure = Figure(figsize=(9, 5.2), dpi=110, layout="constrained")
    panel = figure.subplots()
    for name, title in RUNTIMES.items():
        if line := _line(record, name, "median ms"):
            panel.plot(line.keys(), line.values(), label=title, markersize=4, **GGUF_STYLES[name])
    floor = _line(record, "gguf", "floor ms")
    panel.plot(floor.keys(), floor.values(), ":", color="gray", label="one read of the file and the memory")
    _by_position(panel, record["run"], "ms a token")
    arguments = record["run"]["arguments"]
    figure.suptitle(setting(part) + f"; transformers in {arguments['dtype']}" * bool(arguments["others"]))
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
    return figure


def _by_position(panel, run, label):
    commit = run.get("commit") or run.get("published in")
    panel.set_title(f"{run['processor']}, threads: {run['threads']}, {commit}", size=9)
    panel.set(xscale="log", yscale="log", xlabel="position", ylabel=label)
    panel.set_xticks(run["arguments"]["positions"], [f"{at:,}" for at in run["arguments"]["positions"]])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.grid(alpha=0.25)


def _line(record, name, key):
    positions = record["figures"]["contenders"].get(name, {}).get("positions", {})
    return {int(at): row[key] for at, row in positions.items() if key in row}
