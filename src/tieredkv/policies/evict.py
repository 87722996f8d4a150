"""Eviction by attention."""

from dataclasses import dataclass

from torch import Tensor

from tieredkv.kernels.rules import FoldRule
from tieredkv.policies.age_cap import AgeCap
from tieredkv.policies.budgeted import BudgetedPolicy
from tieredkv.state.layout import LayerShape, Layout
from tieredkv.state.slots import Slots


@dataclass(frozen=True)
class Evict(BudgetedPolicy):
    """Keeps the tokens with the most recent attention and drops the rest. It is a baseline."""

    name = "evict"
    merges = False

    def choose(self, slots: Slots, surplus: int, probes: Tensor) -> tuple[Tensor, None]:
        return slots.heat.argsort(dim=1, stable=True)[:, :surplus], None

    def rule(self, shape: LayerShape, layout: Layout) -> FoldRule:
        return FoldRule(False, *AgeCap.of(shape, layout))
