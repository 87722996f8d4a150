"""A calibration as a picture. It needs matplotlib, from the `plot` extra."""

from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tieredkv.calibrations import Scores
from tieredkv.evaluate.plot_text import set_title
from tieredkv.memory.policies.head_budgets import Heads


def draw_heads(scores: Scores, chosen: Heads, title: str, measure: str = "retrieval score") -> Figure:
    """A `measure` of each KV head by layer, with a dot on the `chosen` ones."""
    figure = Figure(figsize=(9, min(9, 2 + 0.3 * len(scores[0]))), dpi=120, layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(list(zip(*scores, strict=True)), cmap="Blues", norm=PowerNorm(0.5, vmin=0), aspect="auto")
    dots = [(layer, head) for layer, heads in enumerate(chosen) for head in heads]
    if dots:
        layers, heads = zip(*dots, strict=True)
        panel.scatter(layers, heads, color="orange", edgecolor="black", s=24, label="retrieval head")
        figure.legend(loc="outside lower center", frameon=False)
    for axis, label in ((panel.xaxis, "layer"), (panel.yaxis, "KV head")):
        axis.set_label_text(label)
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, label=measure)
    set_title(figure, title)
    return figure
