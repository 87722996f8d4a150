"""A calibration as text."""

import textwrap

from tieredkv.calibrations import Scores
from tieredkv.evaluate import WIDTH
from tieredkv.memory.cache import Cache
from tieredkv.memory.policies.head_budgets import MERGES, Heads

COLUMNS = 9  # heads in one block of the map


def retrieval_heads(cache: Cache) -> Heads:
    budgets = cache.memory.budgets
    return budgets.retrieval_heads if budgets else ((),) * len(cache.architecture.shapes)


def slots(cache: Cache) -> Scores:
    """Of each head's bank, once it is repacked."""
    layers = [[0.0] * shape.heads for shape in cache.architecture.shapes]
    for layer, plans in zip(layers, cache.memory.plans, strict=True):
        for plan in plans:
            for head in plan.heads:
                layer[head] = (plan.packed or plan).layout.bank
    return layers


def render(scores: Scores | None, cache: Cache) -> str:
    """A row for each layer and a column for each KV head, with its score or else its slots."""
    chosen, sizes, blocks = retrieval_heads(cache), slots(cache), []
    for first in range(0, len(sizes[0]), COLUMNS):
        heads = range(first, min(first + COLUMNS, len(sizes[0])))
        lines = ["layer" + "".join(f"{f'h{head}':>7} " for head in heads)]
        for layer, row in enumerate(scores or sizes):
            figures = {head: format(row[head], ".2f" if scores else ".0f") for head in heads}
            cells = (f"[{figure}]" if head in chosen[layer] else f"{figure} " for head, figure in figures.items())
            lines.append(f"{layer:5}" + "".join(cell.rjust(8) for cell in cells))
        blocks.append("\n".join(line.rstrip() for line in lines))

    key = "Each KV head's figure is its number of slots. "
    if scores:
        key = "Each KV head's score is the attention that it pays to the first copy of a repeated passage. "
    if (budgets := cache.memory.budgets) and any(chosen):
        own = [sizes[layer][head] for layer, heads in enumerate(chosen) for head in heads]
        span = " to ".join(f"{size:,}" for size in sorted({min(own), max(own)}))
        key += f"Under {cache.spec}, the {len(own)} heads in brackets get {span} slots each"
        key += f", and the others {local:,}." if (local := budgets.most_slots(MERGES)) else "."
    else:
        key += f"{cache.spec} treats all heads alike."
    return "\n\n".join([textwrap.fill(key, WIDTH), *blocks])
