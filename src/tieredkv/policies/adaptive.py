"""The default policy."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tieredkv.kernels import rules
from tieredkv.policies.age_cap import AgeCap
from tieredkv.policies.allotment import LOCAL_SHARE, RETRIEVAL_SHARE, Allotment, Heads, best_heads
from tieredkv.policies.base import Plan, Plans
from tieredkv.policies.budgeted import BLOCK, BudgetedPolicy
from tieredkv.policies.options import choice
from tieredkv.policies.retain import Retain
from tieredkv.policies.sink import own_window
from tieredkv.state.layout import LayerShape, Layout
from tieredkv.state.slots import Slots, take

BITS = {"8/4": (8, 4), "16": (0, 0), "8": (8, 8), "4": (4, 4)}  # of keys and of values
PACKED_BLOCK = 16  # an exact token costs more than two slots, so the ring is shorter than in a plain layout


@dataclass(frozen=True)
class Adaptive(BudgetedPolicy):
    """Gives most of its bytes to the heads that retrieve, which keep what is novel. Every other head merges the slots
    that recent queries can least tell apart: the Nerode test as a cost, not a threshold.
    """

    name = "adaptive"

    bits: str = choice(*BITS)
    heads: str = choice("calibrated", "uniform")

    @property
    def repacks(self) -> bool:
        return (self.bits, self.heads) != ("16", "uniform")

    def choose_heads(self, shapes: tuple[LayerShape, ...], scores: Callable[[], list[list[float]]]) -> Heads | None:
        tokens = self.tokens(shapes)
        folded = [shape.window > tokens for shape in shapes]
        return best_heads(scores(), folded) if self.heads == "calibrated" and any(folded) else None

    def allot(self, shapes: tuple[LayerShape, ...], retrieval_heads: Heads | None) -> Allotment | None:
        tokens, heads = self.tokens(shapes), retrieval_heads or ((),) * len(shapes)
        # How many layers there are of each shape and number of retrieval heads.
        folded = Counter((shape, len(mine)) for shape, mine in zip(shapes, heads, strict=True) if shape.window > tokens)
        if not (self.repacks and folded):
            return None
        even = min(self.filled(self._least(shape, retrieves=False), shape, shapes).bank for shape, _ in folded)
        if not any(heads):
            return Allotment(heads, even, even)
        budget = sum(layers * tokens * shape.token_bytes for (shape, _), layers in folded.items())
        useful = range(1, 1 + min(64 * tokens, max(shape.window for shape, _ in folded)))

        def cost(retrieval_slots: int, local_slots: int) -> int:
            return sum(
                layers * self._packed(shape, retrieves, slots).nbytes(replace(shape, heads=count))
                for (shape, many), layers in folded.items()
                for retrieves, count, slots in ((True, many, retrieval_slots), (False, shape.heads - many, local_slots))
            )

        def most(bytes_of: Callable[[int], int]) -> int:
            return max(1, bisect_right(useful, budget, key=bytes_of))

        retrieval_slots = most(lambda slots: cost(slots, max(1, round(LOCAL_SHARE * even))))
        # Where few heads retrieve they would get slots that recall nothing, and starve the rest.
        trained_length = max(shape.trained_length for shape, _ in folded)
        retrieval_slots = min(retrieval_slots, max(trained_length, round(even / RETRIEVAL_SHARE)))
        return Allotment(heads, retrieval_slots, most(lambda slots: cost(retrieval_slots, slots)))

    def plan(self, shapes: tuple[LayerShape, ...], allotment: Allotment | None) -> Plans:
        if allotment is None:
            return super().plan(shapes, None)
        tokens = self.tokens(shapes)
        folded = {shape for shape in shapes if shape.window > tokens}
        opening = min(self.filled(_unquantised(self._least(each, False)), each, shapes).bank for each in folded)
        # The last token whose block demotes more than the opening holds.
        repack_at = (opening + self.pins) // PACKED_BLOCK * PACKED_BLOCK + 2 * PACKED_BLOCK - 1

        def part(shape: LayerShape, heads: tuple[int, ...], retrieves: bool) -> Plan:
            shape = replace(shape, heads=len(heads))
            layout = self._packed(shape, retrieves, allotment.retrieval_slots if retrieves else allotment.local_slots)
            policy = Retain.of(shape, layout) if retrieves else self
            first = policy.planned(shape, replace(_unquantised(layout), bank=opening))
            packed = replace(policy.planned(shape, layout), heads=heads)
            return replace(first, heads=heads, packed=packed, repack_at=repack_at)

        def parts(shape: LayerShape, retrieving: tuple[int, ...]) -> tuple[Plan, ...]:
            if shape not in folded:
                return (own_window(shape),)
            local = tuple(head for head in range(shape.heads) if head not in retrieving)
            return tuple(part(shape, heads, heads is retrieving) for heads in (retrieving, local) if heads)

        return tuple(map(parts, shapes, allotment.retrieval_heads))

    def _least(self, shape: LayerShape, retrieves: bool) -> Layout:
        keys, values = BITS[self.bits]
        layout = Layout(self.pins, PACKED_BLOCK, PACKED_BLOCK, 1, key_bits=keys, value_bits=values, reindex=True)
        cap = AgeCap.of(shape, layout)
        layout = replace(layout, pins_held_from=cap.first_turn, pins_held_at=cap.pins_held_at(layout))
        if retrieves:
            return replace(layout, slot_stats=3, probes=1, registers=4, novelty=True)
        return replace(layout, slot_stats=4, probes=2)

    def _packed(self, shape: LayerShape, retrieves: bool, slots: int) -> Layout:
        return replace(self._least(shape, retrieves), bank=min(slots, shape.window))

    def choose(self, slots: Slots, surplus: int, probes: Tensor) -> tuple[Tensor, Tensor]:
        heat = slots.heat + rules.LEAST_HEAT
        weight = heat / heat.sum(1, True) + rules.COUNT_WEIGHT * slots.count / slots.count.sum(1, True)
        weight = weight * (1 + rules.TIE_BREAK * torch.arange(len(slots), device=weight.device))
        wanted = max(rules.CANDIDATES * (PACKED_BLOCK if self.repacks else BLOCK), 2 * surplus)
        light, candidates = weight.topk(min(len(slots) - 1, wanted), largest=False)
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


def _unquantised(layout: Layout) -> Layout:
    return replace(layout, key_bits=0, value_bits=0)
