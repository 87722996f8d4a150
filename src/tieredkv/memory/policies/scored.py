"""What a retrieval head keeps. These are rules of `adaptive`, and no spec names them.

The C++ core computes their scores, and torch/scores.py is its reference.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.head_budgets import HeadBudgets
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.rules import MOST_POOLS, NOVELTY_WEIGHT, FoldRule

# What becomes of a slot that leaves. To pool keeps a trace of it, and unlike merging into any slot, blurs no fact.
FATES = ("drop", "pool", "merge")
POOLS_SHARE = 0.25  # of a bank, at most

# Of a head with a scorer, in units of the mean head's slots:
LIFE = 16.0  # a score falls by 1 while so many tokens come in
# So many of the newest tokens stay, in up to half of a bank. Saved states depend on each fate's number.
RECENT = {"drop": 0.25, "pool": 0.5, "merge": 0.25}


@dataclass(frozen=True)
class Novelty(BudgetedPolicy):
    """Keeps the most novel tokens whole. Attention is no guide here: nothing looks at a fact until it is asked for.

    Novelty is mostly the angle between a key and the mean key, as in kvpress's KeyDiffPress, but before rotation.
    """

    name = "novelty"
    scores_tokens = True
    leaks = False
    protected_share = 1 / 8
    score_life = 8.0

    fate: str = field(default="drop", compare=False)  # heads that differ only in this are scored together

    @property
    def merges(self) -> bool:  # type: ignore[override]
        return self.fate != "drop"

    @property
    def rule_name(self) -> str:
        return f"{self.name}-{self.fate}/{self.rule_version}".replace("-drop", "")

    def least_layout(self, shape: LayerShape, pins: int, block: int) -> Layout:
        layout = super().least_layout(shape, pins, block)
        return replace(layout, stats=("score",)) if self.fate == "pool" else layout  # pools have no weights

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> FoldRule:
        pools = min(MOST_POOLS, math.ceil(POOLS_SHARE * (layout.packed_bank or layout.bank)))
        return super().kernel_rule(shape, layout)._replace(pools=pools if self.fate == "pool" else 0)

    def register_count(self, width: int) -> int:
        return width + 4  # the mean key; then the means and variances of the angle and of the value's length

    def score_rule(self, layer: int, head: int, width: int) -> tuple[float, tuple[np.ndarray, ...]]:
        """The weight of novelty in this head's scores, and the weights, biases and gains of its scorer, if any."""
        return 1.0, ()


@dataclass(frozen=True)
class Learned(Novelty):
    """The idea is KVzap's (arXiv:2601.07891): a cheap function of a token predicts what KVzip would score it."""

    name = "learned"

    budgets: HeadBudgets = field(default=HeadBudgets(()), repr=False)

    def score_rule(self, layer: int, head: int, width: int) -> tuple[float, tuple[np.ndarray, ...]]:
        scorer = opened(self.budgets.scorer, len(self.budgets.learned), width)
        rank = self.budgets.learned.index((layer, head))
        return NOVELTY_WEIGHT, (scorer.weights[rank], scorer.biases[rank], scorer.gains[rank])

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> FoldRule:
        rule, mean = super().kernel_rule(shape, layout), self.budgets.mean_slots
        recent = layout.ring + min(int(RECENT[self.fate] * mean), (layout.packed_bank or layout.bank) // 2)
        return rule._replace(protected=min(recent, rule.age_cap), fade=layout.block / (LIFE * mean))
