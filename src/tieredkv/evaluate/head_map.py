"""A calibration as text."""

import textwrap

from tieredkv.calibrations import Scores
from tieredkv.engine.cache import Cache
from tieredkv.evaluate.report import WIDTH
from tieredkv.policies.head_budgets import MERGES, RETRIEVES, Heads

COLUMNS = 10  # heads in one block of the map


def retrieval_heads(cache: Cache) -> Heads:
    budgets = cache.memory.budgets
    return budgets.retrieval_heads if budgets else ((),) * len(cache.architecture.shapes)


def render(scores: Scores, cache: Cache) -> str:
    """A row for each layer and a column for each KV head. Those that `cache` treats as retrieval heads are marked."""
    chosen, budgets = retrieval_heads(cache), cache.memory.budgets
    blocks = []
    for first in range(0, len(scores[0]), COLUMNS):
        heads = range(first, min(first + COLUMNS, len(scores[0])))
        lines = ["layer" + "".join(f"{f'h{head}':>6} " for head in heads)]
        for layer, row in enumerate(scores):
            cells = (f"[{row[head]:.2f}]" if head in chosen[layer] else f"{row[head]:.2f} " for head in heads)
            lines.append(f"{layer:5}" + "".join(cell.rjust(7) for cell in cells))
        blocks.append("\n".join(line.rstrip() for line in lines))

    key = "Each KV head's score is the attention that it pays to the first copy of a repeated passage. "
    if budgets and any(chosen):
        key += (
            f"Under {cache.spec}, the {sum(map(len, chosen))} heads in brackets get {budgets.most_slots(RETRIEVES):,} "
            f"slots each, and the others {budgets.most_slots(MERGES):,}."
        )
    else:
        key += f"{cache.spec} treats all heads alike."
    return "\n\n".join([textwrap.fill(key, WIDTH), *blocks])
