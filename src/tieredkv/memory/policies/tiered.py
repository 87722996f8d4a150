"""Tiered Memory, token by token as the paper gives it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.policies.kmeans import KMeans
from tieredkv.memory.policies.options import MOST_SLOTS, choice, number
from tieredkv.memory.rules import ClusterRule
from tieredkv.torch.fold import pool
from tieredkv.torch.slots import Slots
from tieredkv.torch.tiers import Tiers


@dataclass(frozen=True)
class Tiered(KMeans):
    """An exact ring before a K-Means bank, whose centroids merge when recent queries cannot tell them apart."""

    name = "tiered"
    shown = ("e", "m")

    m: int = number(64, 1, MOST_SLOTS)
    e: int = number(16, 1, MOST_SLOTS)  # the token being read is one of them
    nerode: int = number(32, 0, MOST_SLOTS)  # 0 never merges
    tau: float = number(0.2, 0)
    tv: float = number(0.05, 0)
    g: float = number(0.0, 0)
    merge: str = choice("sum", "max")
    probes: int = number(32, 1, 4096)

    @property
    def gate(self) -> float:
        return float(self.g) or super().gate

    def layout(self) -> Layout:
        return replace(super().layout(), ring=self.e - 1, probes=self.probes if self.nerode else 0)

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> ClusterRule:
        nerode = {"nerode": self.nerode, "tau": float(self.tau), "tv": float(self.tv), "sums_mass": self.merge == "sum"}
        return super().kernel_rule(shape, layout)._replace(**nerode)  # type: ignore[arg-type]

    def observe(self, tiers: Tiers, queries: Tensor, position: int) -> None:
        if self.nerode:
            recent = queries[:, -self.probes :, 0].detach()
            end = (position + 1) * tiers.shape.group
            places = torch.arange(end - recent.shape[1], end, device=queries.device) % self.probes
            tiers.probes = tiers.probes.index_copy(1, places, recent)

    def absorb(self, tiers: Tiers, demoted: Slots, position: int) -> None:
        super().absorb(tiers, demoted, position)
        if self.nerode and position % self.nerode == 0:
            tiers.round_bank()
            home = self._nerode_classes(tiers)
            tiers.record("nerode_merges", (home != torch.arange(self.m, device=home.device)).sum(1))
            tiers.bank = pool(tiers.bank, home, tiers.bank.bias, self.merge)

    @torch.no_grad()
    def _nerode_classes(self, tiers: Tiers) -> Tensor:
        """Each slot joins the first that it agrees with, unless that one is itself joining another."""
        bank = tiers.bank
        keys = tiers.rotate_by_age(bank.keys, bank.age) if self.rope == "reindex" else bank.keys
        profiles = keys @ tiers.probes.mT
        same_scores = torch.cdist(profiles, profiles, p=torch.inf) <= self.tau
        value_gap = torch.cdist(bank.values, bank.values, compute_mode="donot_use_mm_for_euclid_dist")
        same_values = value_gap / tiers.shape.width**0.5 <= self.tv
        own = torch.arange(self.m, device=keys.device)
        agree = same_scores & same_values & bank.occupied[:, None] & bank.occupied[..., None]
        first = (agree | (own == own[:, None])).int().argmax(-1)
        return torch.where(first.gather(1, first) == first, first, own)
