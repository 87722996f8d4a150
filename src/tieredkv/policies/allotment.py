"""How a budget is shared between the heads that retrieve and the rest."""

from dataclasses import dataclass
from typing import Any

from tieredkv.state.layout import LayerShape

RETRIEVAL_SHARE = 0.4  # of the heads, at most
LEAST_SCORE = 0.02  # a head that does not retrieve is only distracted by old tokens that never leak
LOCAL_SHARE = 0.2  # what any other head's bank gets, of an even share of the bytes

Heads = tuple[tuple[int, ...], ...]  # some KV heads of each layer


@dataclass(frozen=True)
class Allotment:
    """The slots of each head's bank. A saved state carries this, so it outlives a calibration or a change of shares."""

    retrieval_heads: Heads
    retrieval_slots: int
    local_slots: int

    @classmethod
    def restore(cls, saved: dict[str, Any], shapes: tuple[LayerShape, ...]) -> "Allotment":
        """Raises KeyError, TypeError or ValueError for what is not an allotment of a model with these layers."""
        allotment = cls(tuple(map(tuple, saved["retrieval_heads"])), saved["retrieval_slots"], saved["local_slots"])
        for heads, shape in zip(allotment.retrieval_heads, shapes, strict=True):
            if heads != tuple(head for head in range(shape.heads) if head in heads):
                raise ValueError(f"the model has no heads {heads}")
        if not all(type(slots) is int and slots > 0 for slots in (allotment.retrieval_slots, allotment.local_slots)):
            raise ValueError("a number of slots is not a whole number above 0")
        return allotment


def best_heads(scores: list[list[float]], eligible: list[bool]) -> Heads:
    """The heads with the highest `scores` [layer][head] in the `eligible` layers."""
    heads = [(layer, head) for layer, row in enumerate(scores) if eligible[layer] for head in range(len(row))]
    scored = [(layer, head) for layer, head in heads if scores[layer][head] > LEAST_SCORE]
    best = sorted(scored, key=lambda at: -scores[at[0]][at[1]])[: round(RETRIEVAL_SHARE * len(heads))]
    return tuple(tuple(sorted(head for at, head in best if at == layer)) for layer in range(len(scores)))
