"""What a retrieval head keeps. It is a rule of `adaptive`, and no spec names it."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.memory import rules
from tieredkv.memory.policies.budgeted import BudgetedPolicy, Tokens


@dataclass(frozen=True)
class Novelty(BudgetedPolicy):
    """Keeps the most novel tokens whole. Attention is no guide here: nothing looks at a fact until it is asked for.

    Novelty is mostly the angle between a key and the mean key, as in kvpress's KeyDiffPress, but before rotation.
    """

    name = "novelty"
    leaks = False
    protected_share = 1 / 8
    score_life = 8.0

    merges: bool = field(default=False, compare=False)  # type: ignore[misc]  # either way its heads are scored together

    @property
    def rule_name(self) -> str:
        return f"{self.name}{'-merge' * self.merges}/{self.rule_version}"

    def register_count(self, width: int) -> int:
        return width + 4  # the mean key; then the means and variances of the angle and of the value's length

    def score_rule(self, layer: int, head: int, width: int) -> rules.ScoreRule:
        return rules.ScoreRule(1.0)

    def score_tokens(self, tokens: Tokens) -> Tensor:
        """In standard deviations."""
        (_, count, width), block = tokens.keys.shape, tokens.layout.block
        # Only a row's first block can be short.
        skipped = -count % block
        keys, values = (F.pad(x, (0, 0, skipped, 0)).unflatten(1, (-1, block)) for x in (tokens.keys, tokens.values))
        real = F.pad(keys.new_ones(count), (skipped, 0)).view(-1, block, 1)
        ends = range(tokens.positions.stop - count - skipped + block, tokens.positions.stop + 1, block)
        ever = [end - tokens.layout.pins for end in ends]

        def running_mean(samples: Tensor, register: Tensor) -> Tensor:
            """[heads, blocks, block, n] -> [heads, blocks, 1, n]: `register` [heads, n] once each block has joined."""
            means = [register]
            for mean, demoted in zip(((samples * real).sum(2) / real.sum(1)).unbind(1), ever, strict=True):
                means.append(torch.lerp(means[-1], mean, min(block, demoted) / min(demoted, rules.NOVELTY_MEMORY)))
            register.copy_(means[-1])
            return torch.stack(means[1:], 1)[:, :, None]

        of_key, of_mean, of_variance = tokens.registers.split([width, 2, 2], 1)
        # One less the cosine, in a form that keeps its digits when all keys point nearly one way.
        gaps = F.normalize(keys, dim=-1) - F.normalize(running_mean(keys, of_key), dim=-1)
        angles = gaps.square().sum(-1, True) / 2
        # A fact is a run of tokens, and is lost with any one of them.
        near = keys.new_ones(block, block).triu(-rules.NOVELTY_REACH).tril(rules.NOVELTY_REACH)
        signs = torch.cat([near @ (angles * real) / (near @ real).clamp(min=1), values.norm(dim=-1, keepdim=True)], -1)

        mean = running_mean(signs, of_mean)
        spread = running_mean((signs - mean).square(), of_variance).sqrt() + rules.LEAST_SPREAD * mean + 1e-12
        by_key, by_value = ((signs - mean) / spread).clamp(-rules.DEVIATIONS, rules.DEVIATIONS).unbind(-1)
        return (by_key + rules.NOVELTY_VALUE_WEIGHT * by_value).flatten(1)[:, skipped:]
