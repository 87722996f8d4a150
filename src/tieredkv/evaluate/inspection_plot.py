"""An inspection as a picture. It needs matplotlib, from the `plot` extra."""

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from tieredkv.evaluate.inspection import FATES, Inspection
from tieredkv.evaluate.inspection_report import title
from tieredkv.evaluate.plot_text import set_title

COLOURS = ("#08519c", "#fdae6b", "#eeeeee")  # of FATES
KINDS = {"merges": "#e6550d", "retrieves": "#08519c", "evicts": "#31a354"}
STRETCHES = 128
MOST_POINTS = 20_000


def draw(inspection: Inspection) -> Figure:
    figure = Figure(figsize=(11, 5), dpi=110, layout="constrained")
    slots, text = figure.subplots(1, 2, width_ratios=(2, 3))
    for kind, colour in KINDS.items():
        if heads := [head for head in inspection.heads if head.kind == kind and len(head.ages)]:
            points = np.concatenate([np.stack([head.ages, head.weights]) for head in heads], 1)
            points = points[:, :: 1 + points.shape[1] // MOST_POINTS]
            slots.scatter(*points, s=5, alpha=0.3, linewidths=0, color=colour, label=f"a head that {kind}")
    if slots.collections:
        slots.set(xscale="log", yscale="log")
        slots.legend(markerscale=3, frameon=False)
        for axis in (slots.xaxis, slots.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            axis.set_minor_formatter(NullFormatter())
    slots.set(xlabel="age, in tokens", ylabel="weight", title="Slots" if slots.collections else "No slots")

    layers = 1 + inspection.heads[-1].layer
    image = inspection.fates(STRETCHES) @ np.array([to_rgb(colour) for colour in COLOURS])
    extent = (0, inspection.length, layers - 0.5, -0.5)
    text.imshow(image.clip(0, 1), aspect="auto", interpolation="nearest", extent=extent)
    text.set(xlabel="position in the text", ylabel="layer, with a row for each head", title="What each head remembers")
    text.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    text.yaxis.set_major_locator(MaxNLocator(integer=True))
    patches = [Patch(facecolor=c, edgecolor="grey", label=fate) for fate, c in zip(FATES, COLOURS, strict=True)]
    figure.legend(handles=patches, loc="outside lower right", ncols=3, frameon=False)
    set_title(figure, title(inspection))
    return figure
