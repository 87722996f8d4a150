"""Eviction by attention."""

from dataclasses import dataclass

from tieredkv.policies.budgeted import BudgetedPolicy


@dataclass(frozen=True)
class Evict(BudgetedPolicy):
    """Keeps the tokens with the most recent attention and drops the rest, much as H2O (Zhang et al., 2023) does."""

    name = "evict"
    merges = False
