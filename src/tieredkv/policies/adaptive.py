"""The default policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tieredkv.kernels import rules
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.slots import Slots, take
from tieredkv.policies.age_cap import AgeCap
from tieredkv.policies.budgeted import BudgetedPolicy


@dataclass(frozen=True)
class Adaptive(BudgetedPolicy):
    """Merges the slots that recent queries can least tell apart: the Nerode test as a cost, not a threshold."""

    name = "adaptive"

    def choose(self, slots: Slots, surplus: int, probes: Tensor) -> tuple[Tensor, Tensor]:
        heat = slots.heat + rules.LEAST_HEAT
        weight = heat / heat.sum(1, True) + rules.COUNT_WEIGHT * slots.count / slots.count.sum(1, True)
        weight = weight * (1 + rules.TIE_BREAK * torch.arange(len(slots), device=weight.device))
        light, candidates = weight.topk(min(len(slots) - 1, rules.CANDIDATES), largest=False)
        light, weight = light[..., None], weight[:, None]

        mean_square = torch.lerp(probes[:, 1:], probes[:, 1:].mean(-1, True), rules.PROBE_SHRINK)
        seen_keys = (slots.keys - slots.keys.mean(1, True)) * mean_square.sqrt()
        key_gap = torch.cdist(take(seen_keys, candidates), seen_keys).square()
        # Without the floor, repeated tokens tie at zero in the first layer and rounding picks the merge.
        floor = rules.VALUE_FLOOR * slots.values.square().sum(-1, True).mean(1, True)
        value_gap = torch.cdist(take(slots.values, candidates), slots.values).square() + floor
        cost = (key_gap * value_gap * (light * weight / (light + weight))).nan_to_num(0)  # [heads, candidates, slots]

        into_heavier = cost.masked_fill(weight <= light, torch.inf).amin(-1)
        chosen = into_heavier.argsort(dim=1, stable=True)[:, :surplus]
        sources = candidates.gather(1, chosen)
        gone = torch.zeros_like(slots.occupied).scatter(1, sources, True)
        return sources, take(cost, chosen).masked_fill(gone[:, None], torch.inf).argmin(-1)

    def rule(self, shape: LayerShape, layout: Layout) -> rules.FoldRule:
        return rules.FoldRule(True, *AgeCap.of(shape, layout))
