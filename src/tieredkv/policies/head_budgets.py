"""How a budget is shared between heads."""

from dataclasses import dataclass
from typing import Any

from tieredkv.state.layout import LayerShape

RETRIEVAL_SHARE = 0.4  # of the heads, at most
LEAST_SCORE = 0.02  # a head that does not retrieve is only distracted by old tokens that never leak
LOCAL_SHARE = 0.2  # what any other head's bank gets, of an even share of the bytes
RETRIEVES, MERGES = "novelty/1", "merge/1"

Heads = tuple[tuple[int, ...], ...]  # some KV heads of each layer


@dataclass(frozen=True)
class HeadBudgets:
    """A saved state carries these, so it outlives a calibration, and a change of shares or of the default rule."""

    layers: tuple[tuple[tuple[str, int], ...], ...]  # [layer][head]: its rule, and the slots of its bank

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

    def most_slots(self, rule: str) -> int:
        return max((slots for layer in self.layers for name, slots in layer if name == rule), default=0)


def best_heads(scores: list[list[float]], eligible: list[bool]) -> Heads:
    """The heads with the highest `scores` [layer][head] in the `eligible` layers."""
    heads = [(layer, head) for layer, row in enumerate(scores) if eligible[layer] for head in range(len(row))]
    scored = [(layer, head) for layer, head in heads if scores[layer][head] > LEAST_SCORE]
    best = sorted(scored, key=lambda at: -scores[at[0]][at[1]])[: round(RETRIEVAL_SHARE * len(heads))]
    return tuple(tuple(sorted(head for at, head in best if at == layer)) for layer in range(len(scores)))
