"""The findings as pictures, with a row of panels for each model."""

from collections.abc import Iterator

import numpy as np
import plan
from claims import Results
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from noise import interval

STRETCHES = 16  # the loss at single positions is too noisy to read

GROUPS = {
    "baselines": (
        "Tiered Memory, K-Means Memory and the baselines",
        [plan.SINK, plan.KMEANS_128, plan.KMEANS_64, plan.BEST],
    ),
    "rope": ("The three RoPE modes", [plan.KMEANS_128, plan.NO_ROPE, plan.REINDEXED]),
    "ring": ("A ring of 16 against 64", [plan.BEST, plan.LONG_RING]),
    "gate-and-nerode": ("Neither, Nerode merging, the gate, and both", [plan.NEITHER, plan.BEST, plan.GATE, plan.BOTH]),
    "small-bank": ("A bank of 32", [plan.KMEANS_32, plan.UNGATED_32, plan.GATED_32]),
}


def figures(models: list[Results]) -> Iterator[tuple[str, Figure]]:
    for stem, (title, names) in GROUPS.items():
        figure, rows = _grid(title, models, 3)
        for results, (loss, stream, floors) in zip(models, rows, strict=True):
            for index, name in enumerate([*names, plan.STOCK]):
                color = "black" if name == plan.STOCK else f"C{index}"
                _draw_loss(loss, results, name, color)
                _draw_stream(stream, results, name, color)
                _draw_floors(floors, results, name, index, color)
            loss.axvline(results.setting["trained_length"], color="grey", linestyle="--", label="trained length")
            floors.set_xticks([])
            floors.set_xlim(-0.6, len(names) + 0.6)
            floors.sharey(stream)
            for panel in (stream, floors):
                panel.axhline(results.data["text_ratio"], color="grey", linestyle=":", label="real text")
            stream.set_ylim(0, 1)
        yield stem, _with_legend(figure)
    yield "sweep", _sweep(models)


def _grid(title: str, models: list[Results], columns: int) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(11, 1 + 2.8 * len(models)), dpi=100, layout="constrained")
    figure.suptitle(title)
    rows = figure.subplots(len(models), columns, squeeze=False)
    for results, panels in zip(models, rows, strict=True):
        panels[0].set_title(results.name, loc="left", fontweight="bold", parse_math=False)
        for panel in panels:
            panel.grid(alpha=0.25)
    return figure, rows


def _with_legend(figure: Figure) -> Figure:
    handles: dict = {}
    for panel in figure.axes:
        handles |= {label: handle for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_loss(panel: Axes, results: Results, name: str, color: str) -> None:
    loss = results.loss(name, "by_position")
    x, y = ([part.mean() for part in np.array_split(values, STRETCHES)] for values in (np.arange(len(loss)), loss))
    panel.plot(x, y, color=color, label=name)
    panel.set(xlabel="position in the text", ylabel="cross-entropy (nats)")


def _draw_stream(panel: Axes, results: Results, name: str, color: str) -> None:
    ratios = results.ratios(name)
    window = len(results.data["stream"][name]["tokens"][0]) / ratios.shape[1]
    panel.plot((np.arange(ratios.shape[1]) + 0.5) * window, ratios.mean(0), color=color)
    panel.set(xlabel="position in the stream", ylabel="distinct ratio, mean of seeds")


def _draw_floors(panel: Axes, results: Results, name: str, at: float, color: str) -> None:
    floors = results.floor(name)
    panel.plot(at + np.linspace(-0.08, 0.08, len(floors)), floors, "o", color=color, markersize=4, alpha=0.7)
    panel.set_ylabel("floor of each seed")


def _sweep(models: list[Results]) -> Figure:
    figure, rows = _grid("The thresholds of Nerode merging, with both merge rules", models, 3)
    for results, (merges, loss, floors) in zip(models, rows, strict=True):
        for index, merge in enumerate(plan.MERGE_RULES):
            names, color = [plan.swept(pair, merge) for pair in plan.THRESHOLDS], f"C{index}"
            x = np.arange(len(names)) + 0.3 * index - 0.15
            counts = [results.count("validation", name, "nerode_merges") for name in names]
            merges.bar(x, counts, width=0.3, color=color, label=f"merge={merge}")
            means, halves = zip(*(interval(results.loss(n) - results.loss(plan.NEITHER)) for n in names), strict=True)
            loss.errorbar(x, means, halves, fmt="o", color=color, capsize=3)
            for at, name in zip(x, names, strict=True):
                if name in plan.STREAMED:
                    _draw_floors(floors, results, name, at, color)
        merges.set_yscale("symlog")
        merges.set_ylabel("Nerode merges")
        loss.axhline(0, color="grey")
        loss.set_ylabel("cross-entropy less nerode=0")
        floors.set_ylim(0, 1)
        for panel, shown in ((merges, plan.THRESHOLDS), (loss, plan.THRESHOLDS), (floors, plan.THRESHOLDS[:3])):
            panel.set_xticks(range(len(shown)), [f"{tau}\n{tv}" for tau, tv in shown])
            panel.set_xlabel("tau (above) and tv")
    return _with_legend(figure)
