"""What a retrieval head keeps. It is a part of `adaptive`, and no spec names it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.kernels import rules
from tieredkv.policies.age_cap import AgeCap
from tieredkv.policies.budgeted import BudgetedPolicy
from tieredkv.state.layout import LayerShape, Layout
from tieredkv.state.slots import Slots
from tieredkv.state.state import Tiers


@dataclass(frozen=True)
class Retain(BudgetedPolicy):
    """Keeps the most novel tokens whole. Attention is no guide here: nothing looks at a fact until it is asked for.

    Novelty is mostly the angle between a key and the mean key, as in kvpress's KeyDiffPress, but before rotation.
    """

    name = "retain"
    merges = False
    leaks = False

    protected: int = 0  # a token younger than this stays, however ordinary
    fade: float = 0.0  # the novelty that a slot loses with each block

    @classmethod
    def of(cls, shape: LayerShape, layout: Layout) -> "Retain":
        protected = min(int(rules.PROTECTED_SHARE * layout.bank), AgeCap.of(shape, layout).age)
        return cls(protected=protected, fade=layout.block / (rules.NOVELTY_LIFE * layout.bank))

    def admit(self, tiers: Tiers, demoted: Slots, position: int) -> tuple[Slots, Slots]:
        rate = len(demoted) / min(position - tiers.layout.ring - tiers.layout.pins, rules.NOVELTY_MEMORY)
        keys, values = demoted.keys.detach(), demoted.values.detach()
        tiers.probes = torch.lerp(tiers.probes, keys.mean(1, True), rate)
        # One less the cosine, in a form that keeps its digits when all keys point nearly one way.
        angle = (F.normalize(keys, dim=-1) - F.normalize(tiers.probes, dim=-1)).square().sum(-1) / 2
        # A fact is a run of tokens, and is lost with any one of them.
        near = torch.arange(len(demoted), device=keys.device)
        near = ((near - near[:, None]).abs() <= rules.NOVELTY_REACH).to(keys.dtype)
        signs = torch.stack([angle @ near / near.sum(0), values.norm(dim=-1)], 1)  # [heads, 2, tokens]

        mean, variance = tiers.registers[..., None].chunk(2, 1)
        mean = torch.lerp(mean, signs.mean(-1, True), rate)
        variance = torch.lerp(variance, (signs - mean).square().mean(-1, True), rate)
        tiers.registers = torch.cat([mean, variance], 1)[..., 0]
        spread = variance.sqrt() + rules.LEAST_SPREAD * mean + rules.LEAST_HEAT
        of_key, of_value = ((signs - mean) / spread).clamp(-rules.MOST_NOVELTY, rules.MOST_NOVELTY).unbind(1)
        faded = replace(tiers.bank, heat=tiers.bank.heat - self.fade * tiers.bank.occupied)
        return faded, replace(demoted, heat=of_key + rules.VALUE_NOVELTY * of_value)

    def choose(self, slots: Slots, surplus: int, probes: Tensor) -> tuple[Tensor, None]:
        worth = slots.heat.masked_fill(slots.age < self.protected, torch.inf).masked_fill(~slots.occupied, -torch.inf)
        return worth.argsort(dim=1, stable=True)[:, :surplus], None

    def rule(self, shape: LayerShape, layout: Layout) -> rules.FoldRule:
        return rules.FoldRule(False, *AgeCap.of(shape, layout), True, self.protected, self.fade)
