"""Eviction by attention."""

from dataclasses import dataclass

from tieredkv.memory.policies.budgeted import BudgetedPolicy


@dataclass(frozen=True)
class Evict(BudgetedPolicy):
    """Keeps the tokens with the most recent attention and drops the rest. It is a baseline."""

    name = "evict"
    merges = False
