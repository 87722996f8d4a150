"""What the kernels of every device are given.

A device's module has `prepare(shape, heads)`, which is called once for a layer's HEAD records and gives None if it
cannot serve them, and `attend(spans, inputs, out, shared)`, in which `shared` is a dict that lasts for one step.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.rules import ClusterRule, FoldRule, Rule, WindowRule
from tieredkv.memory.table import ENTRY

_KINDS = (WindowRule, FoldRule, ClusterRule)
WINDOW, FOLD, CLUSTER = range(len(_KINDS))
_NUMBERS = {name: kind for rule in _KINDS for name, kind in rule.__annotations__.items()}
_OTHERS = ("group", "window", "max_age", "pairs", "interleaved", "kind", "journal")
# A head's entry in its arena's table, its layer's geometry and its rule. Every field has 8 bytes.
HEAD = np.dtype(
    ENTRY.descr
    + [(name, "i8") for name in _OTHERS]
    + [(name, "f8" if kind is float else "i8") for name, kind in _NUMBERS.items()]
)


class Projections(NamedTuple):
    """What a layer hands over: queries, keys and values [tokens, heads, width], none of them rotated."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    softcap: float = 0.0
    sink_logits: Tensor | None = None  # [query heads]: one more term in each softmax's denominator, as in gpt-oss


class Span(NamedTuple):
    """One row's tokens in one layer."""

    heads: Any  # what `prepare` gave
    arena: Tensor
    position: int  # of its first token
    first: int  # among the tokens of all rows
    tokens: int
    scores: Tensor | None = None  # float32 [heads, tokens that it demotes], if any head selects by a score

    def split(self, position: int, layout: Layout) -> tuple["Span", "Span"]:
        """The tokens before `position`, and the rest."""
        count, demoted = position - self.position, len(layout.demoted(self.position, position))
        scores = None if self.scores is None else self.scores[:, demoted:]
        rest = self._replace(position=position, first=self.first + count, tokens=self.tokens - count, scores=scores)
        return self._replace(tokens=count), rest


def head_records(entries: np.ndarray, shape: LayerShape, layout: Layout, rule: Rule) -> np.ndarray:
    rotary, numbers = shape.rotary, {"beta": 1} | rule._asdict()
    geometry = shape.group, shape.window, layout.max_age(shape), len(rotary.frequencies), rotary.interleaved
    rest = *geometry, _KINDS.index(type(rule)), 0, *(numbers.get(name, 0) for name in _NUMBERS)
    return np.array([entry + rest for entry in entries.tolist()], HEAD)


def is_safe(rule: Any, layout: Layout) -> bool:
    """The kernels check no bounds, so a layout must hold all that its rule reaches for."""
    if type(rule) is FoldRule:
        pools = {"attention", "count"} <= set(layout.stats) and layout.probes == 2
        return layout.bank > 0 and (pools if rule.merges else bool(layout.stats))
    if type(rule) is ClusterRule:
        fits = layout.registers > 0 and (layout.probes > 0 or not rule.nerode)
        return fits and layout.bank > 0 and layout.block == 1 and not (layout.quantised or layout.stats)
    return type(rule) is WindowRule and not (layout.bank or layout.reindex or layout.stats)
