"""The options of K-Means Memory and Tiered Memory. torch/papers.py defines what they do."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from tieredkv.errors import SpecError
from tieredkv.memory.layout import FREE, LayerShape, Layout, Rotary
from tieredkv.memory.policies.base import Plan, Policy
from tieredkv.memory.policies.options import MOST_SLOTS, choice, number
from tieredkv.memory.policies.window import own_window
from tieredkv.memory.rules import ClusterRule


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
