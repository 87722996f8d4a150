"""Scores the tokens that a step will demote: by a user's own rule, or by the reference for ours."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.memory import rules
from tieredkv.memory.policies.base import Plan
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.head_budgets import HeadBudgets
from tieredkv.memory.policies.scored import Learned, Novelty
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.program import Program
from tieredkv.torch.arena import torch_dtype
from tieredkv.torch.slots import Tokens
from tieredkv.torch.tiers import exact_slots


def scores_of(policy: BudgetedPolicy, tokens: Tokens) -> Tensor:
    """[heads, tokens]."""
    if isinstance(policy, Learned):
        return predicted(policy.budgets, tokens) + rules.NOVELTY_WEIGHT * novelty(tokens)
    return novelty(tokens) if isinstance(policy, Novelty) else policy.score_tokens(tokens)


def novelty(tokens: Tokens) -> Tensor:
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


def predicted(budgets: HeadBudgets, tokens: Tokens) -> Tensor:
    """By the heads' scorers."""
    ranks, *scorer = _scorer_on(tokens.keys.device, budgets, tokens.keys.shape[2])
    weights, biases, gains = (each[ranks[tokens.layers, tokens.heads]] for each in scorer)
    sums = torch.baddbmm(biases[:, None], torch.cat([tokens.keys, tokens.values], -1).float(), weights)
    scores = sums[..., 0] + (F.gelu(sums[..., 1:]) * gains[:, None]).sum(-1)
    return scores.clamp(rules.LOWEST_SCORE, rules.HIGHEST_SCORE)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _scorer_on(device: torch.device, budgets: HeadBudgets, width: int) -> list[Tensor]:
    """Each learned head's place in the scorer [layers, heads], and then the scorer's weights, biases and gains."""
    scorer = opened(budgets.scorer, len(budgets.learned), width)
    ranks = np.zeros((len(budgets.layers), max(map(len, budgets.layers))), np.int64)
    for rank, place in enumerate(budgets.learned):
        ranks[place] = rank
    return [torch.from_numpy(each).to(device) for each in (ranks, scorer.weights, scorer.biases, scorer.gains)]


class ScoredHeads:
    """All the heads of an arena that one rule scores. They go together, since PyTorch's cost is by the call."""

    def __init__(self, plan: Plan, entries: np.ndarray) -> None:
        self.policy: Any = plan.policy
        self.layout, self._shape, self._entries = plan.layout, plan.shape, np.sort(entries, order=["layer", "index"])
        self._origin = plan.origin
        self._columns: dict[tuple[int | None, torch.device], Any] = {}  # an upload would stall a GPU

    @torch.no_grad()
    def score(self, arena: Tensor, start: int, end: int, scores: Tensor, layer: int | None, *fresh: Tensor) -> None:
        """Fill in `scores` [layers, heads, demoted tokens] for a step from `start` to `end`, in one layer or in all.

        Those that are not in the ring yet come from that layer's `fresh` keys and values [tokens, heads, width].
        """
        if (layer, arena.device) not in self._columns:
            entries = self._entries if layer is None else self._entries[self._entries["layer"] == layer]
            columns = np.stack([entries[name] for name in ("layer", "index", "registers", "keys", "values")])
            self._columns[layer, arena.device] = columns if arena.is_cpu else torch.tensor(columns, device=arena.device)
        layers, heads, registers_at, *rings = torch.as_tensor(self._columns[layer, arena.device], device=arena.device)
        if not len(heads):
            return
        layout, shape, demoted = self.layout, self._shape, self.layout.demoted(start, end)
        dtype, wide = torch_dtype(shape.dtype), torch_dtype(shape.precise_dtype)
        held = torch.arange(min(demoted.start, start), min(demoted.stop, start), device=arena.device)
        stored, slots, vectors = _numbers(arena, dtype), exact_slots(layout, held) * shape.width, []
        for offsets, new in zip(rings, fresh or (None, None), strict=True):
            found = stored.unfold(0, shape.width, 1)[offsets[:, None] // dtype.itemsize + slots]
            if new is not None:
                new = new[max(0, demoted.start - start) : demoted.stop - start, heads].transpose(0, 1)
                found = torch.cat([found, new.to(dtype)], 1)
            vectors.append(found.to(wide))

        precise = _numbers(arena, wide)
        places = registers_at[:, None] // precise.itemsize + torch.arange(layout.registers, device=arena.device)
        numbers = layers + self._origin[0], heads + self._origin[1]
        tokens = Tokens(vectors[0], vectors[1], demoted, *numbers, precise[places], layout)
        given = scores_of(self.policy, tokens)
        if given.shape != (wanted := (len(heads), len(demoted))):
            raise SpecError(f"{self.policy.name} must give scores of size {list(wanted)}, not {list(given.shape)}")
        precise[places] = tokens.registers
        scores[layers if layer is None else 0, heads] = given.to(scores.dtype).nan_to_num()


@lru_cache(maxsize=256)
def scored_heads(program: Program) -> list[ScoredHeads]:
    plans, entries = dict[tuple, Plan](), defaultdict(list)
    for groups in program.groups.values():
        for index, plan in groups.items():
            if "score" in plan.layout.stats:
                plans.setdefault(kind := (plan.policy, plan.shape.width, plan.origin), plan)
                entries[kind].append(program.table.entries[index])
    return [ScoredHeads(plan, np.concatenate(entries[kind])) for kind, plan in plans.items()]


def _numbers(arena: Tensor, dtype: torch.dtype) -> Tensor:
    return arena[: len(arena) // dtype.itemsize * dtype.itemsize].view(dtype)
