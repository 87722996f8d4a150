"""Each head's rule and size, and what a model's calibration offers for choosing them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tieredkv.memory.layout import LayerShape

MERGES, RETRIEVES, LEARNED = "merge/1", "novelty/1", "learned/1"
# The same scores, but what leaves is not dropped. It merges into one of a few pools, or else into any slot.
POOLING = {RETRIEVES: "novelty-pool/1", LEARNED: "learned-pool/1"}
MERGING = {RETRIEVES: "novelty-merge/1", LEARNED: "learned-merge/1"}  # of provisional budgets, and of saved states
FINE_BITS, COARSE_BITS = "8/4", "4"

Heads = tuple[tuple[int, ...], ...]  # some KV heads of each layer


class Calibration(NamedTuple):
    scores: Callable[[], list[list[float]]]  # [layer][head], for retrieval. They may have to be measured first
    scorer: bytes | None = None  # of all the heads, if one has been fitted
    has_two_sizes: bool = False  # the model was tuned under `heads=retrieval`, when that was the default


@dataclass(frozen=True)
class HeadBudgets:
    """A saved state carries these, so it outlives a calibration, and a change of shares or of the default rule."""

    layers: tuple[tuple[tuple[str, int], ...], ...]  # [layer][head]: its rule, and the slots of its bank
    scorer: bytes = field(default=b"", repr=False)  # of the learned heads alone
    # Each head's slots before more tokens were pinned, so that pinning in steps gives what pinning at once does.
    unpinned: tuple[int, ...] = field(default=(), repr=False, compare=False)
    # If these only stand in until the model is calibrated: the memory's spec before any tokens were pinned.
    provisional: str = field(default="", repr=False)
    bits: str = FINE_BITS  # what `bits=auto` stands for

    @classmethod
    def of_two_sizes(
        cls, shapes: tuple[LayerShape, ...], retrieval_heads: Any, retrieval_slots: int, local_slots: int
    ) -> "HeadBudgets":
        layers = [[(MERGES, local_slots)] * shape.heads for shape in shapes]
        for layer, heads in zip(layers, retrieval_heads, strict=True):
            for head in heads:
                layer[head] = RETRIEVES, retrieval_slots
        return cls(tuple(map(tuple, layers)))

    @property
    def retrieval_heads(self) -> Heads:
        return tuple(tuple(head for head, (rule, _) in enumerate(each) if rule != MERGES) for each in self.layers)

    @cached_property
    def learned(self) -> list[tuple[int, int]]:
        heads = ((layer, head, rule) for layer, each in enumerate(self.layers) for head, (rule, _) in enumerate(each))
        return [(layer, head) for layer, head, rule in heads if rule in (LEARNED, POOLING[LEARNED], MERGING[LEARNED])]

    @cached_property
    def mean_slots(self) -> float:
        return sum(slots for layer in self.layers for _, slots in layer) / sum(map(len, self.layers))

    def most_slots(self, rule: str) -> int:
        return max((slots for layer in self.layers for name, slots in layer if name == rule), default=0)
