"""The default policy."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from tieredkv.errors import SpecError
from tieredkv.policies.base import Plan, Plans
from tieredkv.policies.budgeted import BudgetedPolicy
from tieredkv.policies.head_budgets import (
    LOCAL_SHARE,
    MERGES,
    RETRIEVAL_SHARE,
    RETRIEVES,
    HeadBudgets,
    Heads,
    best_heads,
)
from tieredkv.policies.novelty import Novelty
from tieredkv.policies.options import choice, formats
from tieredkv.policies.sink import own_window
from tieredkv.state.layout import LayerShape, Layout

PACKED_BLOCK = 16  # an exact token costs more than two slots, so the ring is shorter than in a plain layout


@dataclass(frozen=True)
class Adaptive(BudgetedPolicy):
    """Gives most of its bytes to the heads that retrieve, which keep what is novel. Every other head merges the slots
    that recent queries can least tell apart.
    """

    name = "adaptive"

    bits: str = formats("8/4")
    heads: str = choice("calibrated", "uniform")

    def choose_heads(self, shapes: tuple[LayerShape, ...], scores: Callable[[], list[list[float]]]) -> Heads | None:
        tokens = self.tokens(shapes)
        folded = [shape.window > tokens for shape in shapes]
        return best_heads(scores(), folded) if self.heads == "calibrated" and any(folded) else None

    def head_budgets(self, shapes: tuple[LayerShape, ...], retrieval_heads: Heads | None) -> HeadBudgets | None:
        tokens, heads = self.tokens(shapes), retrieval_heads or ((),) * len(shapes)
        # How many layers there are of each shape and number of retrieval heads.
        folded = Counter((shape, len(mine)) for shape, mine in zip(shapes, heads, strict=True) if shape.window > tokens)
        if not folded or (self.bits, self.heads) == ("16", "uniform"):
            return None
        even = min(self.filled(self._packed(shape, MERGES, 1), shape, shapes).bank for shape, _ in folded)
        if not any(heads):
            return HeadBudgets.of_two_sizes(shapes, heads, even, even)
        budget = sum(layers * tokens * shape.token_bytes for (shape, _), layers in folded.items())
        useful = range(1, 1 + min(64 * tokens, max(shape.window for shape, _ in folded)))

        def cost(retrieval_slots: int, local_slots: int) -> int:
            return sum(
                layers * self._packed(shape, rule, slots).nbytes(replace(shape, heads=count))
                for (shape, n), layers in folded.items()
                for rule, count, slots in ((RETRIEVES, n, retrieval_slots), (MERGES, shape.heads - n, local_slots))
            )

        def most(bytes_of: Callable[[int], int]) -> int:
            return max(1, bisect_right(useful, budget, key=bytes_of))

        retrieval_slots = most(lambda slots: cost(slots, max(1, round(LOCAL_SHARE * even))))
        # Where few heads retrieve they would get slots that recall nothing, and starve the rest.
        trained_length = max(shape.trained_length for shape, _ in folded)
        retrieval_slots = min(retrieval_slots, max(trained_length, round(even / RETRIEVAL_SHARE)))
        return HeadBudgets.of_two_sizes(
            shapes, heads, retrieval_slots, most(lambda slots: cost(retrieval_slots, slots))
        )

    def plan(self, shapes: tuple[LayerShape, ...], budgets: HeadBudgets | None) -> Plans:
        if budgets is None:
            return super().plan(shapes, None)
        tokens = self.tokens(shapes)
        folded = {shape for shape in shapes if shape.window > tokens}
        opening = min(self.filled(_unquantised(self._packed(each, MERGES, 1)), each, shapes).bank for each in folded)
        # The last token whose block demotes more than the opening holds.
        repack_at = (opening + self.pins) // PACKED_BLOCK * PACKED_BLOCK + 2 * PACKED_BLOCK - 1

        def group(shape: LayerShape, heads: tuple[int, ...], rule: str, slots: int) -> Plan:
            packed = Plan(self._rule(rule), replace(shape, heads=len(heads)), self._packed(shape, rule, slots), heads)
            layout = replace(_unquantised(packed.layout), bank=opening, packed_bank=packed.layout.bank)
            return replace(packed, layout=layout, packed=packed, repack_at=repack_at)

        def groups(shape: LayerShape, of_heads: tuple[tuple[str, int], ...]) -> tuple[Plan, ...]:
            alike = {each: tuple(head for head, its in enumerate(of_heads) if its == each) for each in of_heads}
            plans = (group(shape, heads, *each) for each, heads in alike.items())
            return tuple(plans) if shape in folded else (own_window(shape),)

        return tuple(map(groups, shapes, budgets.layers))

    def _rule(self, name: str) -> BudgetedPolicy:
        rules = {MERGES: self, RETRIEVES: Novelty()}
        if name not in rules:
            raise SpecError(f"{self.name} has no rule {name!r}: upgrade tieredkv")
        return rules[name]

    def _packed(self, shape: LayerShape, rule: str, slots: int) -> Layout:
        keys, values = ("" if name == "16" else name for name in (self.bits.split("/") * 2)[:2])
        least = self._rule(rule).least_layout(shape, self.pins, PACKED_BLOCK)
        return replace(least, bank=min(slots, shape.window), key_codec=keys, value_codec=values, reindex=True)


def _unquantised(layout: Layout) -> Layout:
    return replace(layout, key_codec="", value_codec="")
