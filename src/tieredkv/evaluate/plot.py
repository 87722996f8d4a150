"""A comparison as a picture. It needs matplotlib, from the `plot` extra."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from tieredkv.evaluate.comparison import Comparison
from tieredkv.evaluate.plot_text import AS_TEXT, set_title
from tieredkv.evaluate.report import wrap_spec

POINTS = 32  # the loss of single tokens is too noisy to read
DASH = 8


def draw(comparison: Comparison, title: str) -> Figure:
    """Loss, KL where there is a reference, and bytes, all by position."""
    figure = Figure(figsize=(9, 8 if comparison.has_reference else 6.5), dpi=120, layout="constrained")
    panels = figure.subplots(3 if comparison.has_reference else 2, sharex=True)
    loss, size = panels[0], panels[-1]
    positions = _means(np.arange(1.0, comparison.length))
    for index, trace in enumerate(comparison.traces):
        style: dict = {"color": "black", "linewidth": 2.2} if trace is comparison.full else {"linewidth": 1.4}
        label = "\n".join(wrap_spec(trace.name, 36))
        loss.plot(positions, _means(trace.loss), label=label, **style)
        # Memories of one size would hide each other, so their dashes take turns.
        dashes = "-" if trace is comparison.full else (DASH * index, (DASH, DASH * (len(comparison.memories) - 1)))
        size.plot(list(trace.sizes), [nbytes / 2**20 for nbytes in trace.sizes.values()], linestyle=dashes, **style)
        if comparison.has_reference:
            panels[1].plot(positions, _means(trace.kl), **style)

    loss.set_ylabel("cross-entropy (nats)")
    if comparison.has_reference:
        panels[1].set_ylabel("KL from full (nats)")
    size.set_ylabel("size (MiB)")
    size.set_ylim(bottom=0)
    size.set_xlabel("position (tokens)")
    size.set_xlim(0, comparison.length * 1.01)
    size.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for panel in panels:
        panel.grid(alpha=0.25)
        if comparison.trained_length <= comparison.length:
            panel.axvline(comparison.trained_length, color="grey", linestyle="--", label="trained length")
    set_title(figure, f"{title} (trained on {comparison.trained_length:,} tokens)")
    legend = figure.legend(*loss.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    for name in legend.get_texts():
        name.set(**AS_TEXT)
    return figure


def _means(values: np.ndarray) -> list[float]:
    return [stretch.mean().item() for stretch in np.array_split(values, min(POINTS, len(values)))]
