"""K-Means Memory, token by token as the paper gives it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.policies.base import Plan, Policy
from tieredkv.memory.policies.options import MOST_SLOTS, choice, number
from tieredkv.memory.policies.sink import own_window
from tieredkv.memory.rules import DISTANCE_RATE, EPOCH, ClusterRule
from tieredkv.torch.fold import pool
from tieredkv.torch.rotary import Rotary
from tieredkv.torch.slots import FREE, Slots
from tieredkv.torch.tiers import Tiers


@dataclass(frozen=True)
class KMeans(Policy):
    """Streaming k-means over keys: a token takes a free slot, or else merges into the nearest centroid."""

    name = "kmeans"
    shown: ClassVar[tuple[str, ...]] = ("m",)

    m: int = number(128, 1, MOST_SLOTS)
    leak: float = number(0.001, 0, 0.5)  # the share of its mass that a centroid loses with each token
    floor: float = number(0.5, 0, 1)  # the mass below which it dies
    beta: float = number(1.0, 0, 100)
    birth: str = choice("greedy", "dpmeans")
    rope: str = choice("raw", "none", "reindex")
    pins: int = number(0, 0, MOST_SLOTS)

    @property
    def leak_rate(self) -> float:
        return -math.log1p(-self.leak)

    @property
    def gate(self) -> float:
        """A birth needs this many times the running mean distance to the nearest centroid; 0 is greedy fill."""
        return float(self.birth == "dpmeans")

    def layout(self) -> Layout:
        reindex = self.rope == "reindex"
        return Layout(self.pins, ring=0, bank=self.m, registers=1, reindex=reindex)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        layout = self.layout()
        if self.rope != "raw" and not any(each.rotary.frequencies for each in shapes):
            raise SpecError(f"{self.name}: rope={self.rope} needs a model with rotary positions")
        fits = shape.window <= layout.pins + layout.recent + layout.bank
        unrotated = replace(shape, rotary=Rotary())
        return own_window(shape) if fits else self.planned(unrotated if self.rope == "none" else shape, layout)

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> ClusterRule:
        return ClusterRule(self.leak_rate, math.log(self.floor) if self.floor else FREE, float(self.beta), self.gate)

    def slot_bias(self, bank: Slots, position: int) -> Tensor:
        return torch.where(bank.occupied, self.beta * (bank.bias - self.leak_rate * (position % EPOCH)), FREE)

    def absorb(self, tiers: Tiers, demoted: Slots, position: int) -> None:
        # The leak is deferred: a slot's log mass is its bias less `leaked`, which is paid off once an epoch.
        leaked = self.leak_rate * (position % EPOCH)
        if position % EPOCH == 0:
            tiers.bank = replace(tiers.bank, bias=tiers.bank.bias - self.leak_rate * EPOCH)
        if self.floor:
            dead = tiers.bank.occupied & (tiers.bank.bias < math.log(self.floor) + leaked)
            tiers.bank = tiers.bank.free(dead)
            tiers.record("deaths", dead.sum(1))
        if len(demoted):
            self._insert(tiers, replace(demoted, bias=demoted.bias + leaked))

    def _insert(self, tiers: Tiers, token: Slots) -> None:
        bank, mean_distance = tiers.bank, tiers.registers[:, 0]
        distances = (bank.keys - token.keys).detach().norm(dim=-1).nan_to_num(0)
        distance, nearest = distances.masked_fill(~bank.occupied, torch.inf).min(1)
        has_room, is_empty = ~bank.occupied.all(1), ~bank.occupied.any(1)
        novel = is_empty | (distance > self.gate * mean_distance) | (self.gate == 0)
        born = has_room & novel
        tiers.record("births", born)
        tiers.record("merges", ~born)
        tiers.record("refusals", has_room & ~novel)

        updated = torch.where(mean_distance > 0, torch.lerp(mean_distance, distance, DISTANCE_RATE), distance)
        tiers.registers = torch.where(is_empty, mean_distance, updated)[:, None]
        # A free slot has no mass, so a birth is a merge too.
        target = torch.where(born, bank.occupied.int().argmin(1), nearest)
        own = torch.arange(self.m, device=target.device).expand(len(target), -1)
        slots = bank.join(token)
        tiers.bank = pool(slots, torch.cat([own, target[:, None]], 1), slots.bias, "sum").first(self.m)
