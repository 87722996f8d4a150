"""What a head with a fitted scorer keeps. It is a rule of `adaptive`, and no spec names it."""

from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.policies.budgeted import Tokens
from tieredkv.memory.policies.head_budgets import HeadBudgets
from tieredkv.memory.policies.novelty import Novelty
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.rules import FoldRule, ScoreRule

NOVELTY_WEIGHT = 0.4  # the scorer alone keeps what is quoted, and loses planted facts
# In units of the mean head's slots:
LIFE = 16.0  # a score falls by 1 while so many tokens come in
RECENT = 0.25  # so many of the newest tokens stay, in up to half of a bank


@dataclass(frozen=True)
class Learned(Novelty):
    """The idea is KVzap's (arXiv:2601.07891): a cheap function of a token predicts what KVzip would score it."""

    name = "learned"

    budgets: HeadBudgets = field(default=HeadBudgets(()), repr=False)

    def score_tokens(self, tokens: Tokens) -> Tensor:
        vectors, device = torch.cat([tokens.keys, tokens.values], -1).float(), tokens.keys.device
        scorer = opened(self.budgets.scorer, len(self.budgets.learned), tokens.keys.shape[2], str(device))
        predicted = scorer.of(_ranks(self.budgets, device)[tokens.layers, tokens.heads])(vectors)
        return predicted + NOVELTY_WEIGHT * super().score_tokens(tokens)

    def score_rule(self, layer: int, head: int, width: int) -> ScoreRule:
        scorer, rank = (
            opened(self.budgets.scorer, len(self.budgets.learned), width),
            self.budgets.learned.index((layer, head)),
        )
        return ScoreRule(
            NOVELTY_WEIGHT, *(each[rank].numpy() for each in (scorer.weights, scorer.biases, scorer.gains))
        )

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> FoldRule:
        rule, mean = super().kernel_rule(shape, layout), self.budgets.mean_slots
        recent = layout.ring + min(int(RECENT * mean), (layout.packed_bank or layout.bank) // 2)
        return rule._replace(protected=min(recent, rule.age_cap), fade=layout.block / (LIFE * mean))


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _ranks(budgets: HeadBudgets, device: torch.device) -> Tensor:
    """[layers, heads]: each learned head's place in the scorer."""
    ranks = torch.zeros(len(budgets.layers), max(map(len, budgets.layers)), dtype=torch.long, device="cpu")
    for rank, place in enumerate(budgets.learned):
        ranks[place] = rank
    return ranks.to(device)
