"""What speed.py saved, drawn against the position."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter
from speed_contender import OURS, PIECE, STOCK, TITLES
from speed_report import MIB, floor, rows_of, slowest

STYLES = {
    "ours": {"color": "tab:blue", "marker": "o", "linewidth": 2.6},
    "ours-compiled": {"color": "navy", "marker": "D", "linewidth": 2.6},
    "dynamic": {"color": "tab:red", "marker": "o"},
    "static": {"color": "tab:orange", "marker": "s"},
    "static-compiled": {"color": "tab:brown", "marker": "D"},
    "llama-16": {"color": "tab:green", "marker": "o"},
    "llama-8": {"color": "tab:olive", "marker": "s"},
}
MEASURES = {
    "a token's time, median (ms)": lambda row: 1000 * median(row["times"]),
    "a token's time, 99th percentile (ms)": lambda row: 1000 * slowest(row["times"]),
    "reading (tokens a second)": lambda row: PIECE / row["read_seconds"] if "read_seconds" in row else None,
    "peak memory (MiB)": lambda row: row["peak_bytes"] / MIB,
}
FLOORS = (("floor, ours", OURS, ":"), ("floor, full cache", STOCK, "--"))


def draw(results):
    figure = Figure(figsize=(9, 7), dpi=110, layout="constrained")
    panels = figure.subplots(2, 2, sharex=True)
    for panel, (label, figure_of) in zip(panels.flat, MEASURES.items(), strict=True):
        for name, style in STYLES.items():
            line = {position: y for position, row in rows_of(results, name).items() if (y := figure_of(row))}
            if line:
                panel.plot(line.keys(), line.values(), label=TITLES[name], markersize=4, **style)
        panel.set_ylabel(label)
    for label, names, dashes in FLOORS:
        if name := next((name for name in names if rows_of(results, name)), None):
            line = {position: 1000 * floor(results, name, row) for position, row in rows_of(results, name).items()}
            for panel in panels[0]:
                panel.plot(line.keys(), line.values(), color="gray", linestyle=dashes, marker="_", label=label)
    for panel in panels.flat:
        _set_axes(panel, [int(position) for position in results["positions"]])
    for panel in panels[1]:
        panel.set_xlabel("position")
    task, machine = results["task"], results["machine"].splitlines()[:-1]
    figure.suptitle("\n".join([f"{Path(task['model']).name} in {task['dtype']}, {task['memory']}", *machine]), size=10)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _set_axes(panel, positions):
    panel.set(xscale="log", yscale="log")
    panel.set_xticks(positions, [f"{position:,}" for position in positions])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.grid(alpha=0.25)
