"""The default policy."""

from dataclasses import dataclass, replace
from functools import cache

from tieredkv.errors import SpecError
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.policies.base import Plan, Plans
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.head_budgets import (
    COARSE_BITS,
    FINE_BITS,
    LEARNED,
    MERGES,
    POOLING,
    Calibration,
    HeadBudgets,
)
from tieredkv.memory.policies.options import AUTO, LEAST_BUDGET, choice, formats, tokens_or_size
from tieredkv.memory.policies.scored import FATES, Learned, Novelty
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.policies.sharing import Sharing, best_heads
from tieredkv.memory.policies.window import own_window
from tieredkv.sizes import Size

EXACT_TOKENS = 4096  # under `budget=auto`, after the pinned ones. It is Ollama's default context
PACKED_BLOCK = 16  # an exact token costs more than two slots, so the ring is shorter than in a plain layout
# Under `bits=auto`, a budget below this gains more from extra slots than it loses by keys of 4 bits...
SMALL_BUDGET = 1024
# ...unless the RMS of its heads' sensitivities is above this. SmolLM2 has 2. pythia-70m, which 4 bits ruin, has 50.
MOST_SENSITIVITY = 2.5


@dataclass(frozen=True)
class Adaptive(BudgetedPolicy):
    """Gives most of its bytes to the heads that retrieve, which keep what scores highest. Every other head merges the
    slots that recent queries can least tell apart.
    """

    name = "adaptive"

    budget: int | Size | str = tokens_or_size(AUTO)
    bits: str = formats()
    heads: str = choice("calibrated", "retrieval", "uniform")

    def tokens(self, shapes: tuple[LayerShape, ...]) -> int:
        """A cache's policy has a number for `auto`, from `auto.resolve`. Until then it goes by the layers alone."""
        if self.budget == AUTO:
            return self.budget_for(shapes, min(EXACT_TOKENS, shapes[0].trained_length))
        return super().tokens(shapes)

    def budget_for(self, shapes: tuple[LayerShape, ...], exact_tokens: int) -> int:
        """A budget that holds so many tokens exactly after the pinned ones, whichever rules the heads are given."""
        slots, budget = max(1, exact_tokens - PACKED_BLOCK), LEAST_BUDGET  # the ring holds at least a block
        for shape in set(shapes):
            for rule in self._rules(HeadBudgets(())).values():
                nbytes = self._layout(shape, rule, slots).nbytes(shape)
                budget = max(budget, -(-nbytes // shape.token_bytes))
        return budget

    def head_budgets(self, shapes: tuple[LayerShape, ...], calibration: Calibration | None) -> HeadBudgets | None:
        if not (sharing := self.sharing(shapes)):
            return None
        if self.heads == "uniform" or not calibration:
            return sharing.uniform()
        if self.heads == "retrieval" or calibration.has_two_sizes:
            return sharing.two_sizes(best_heads(calibration.scores(), sharing.folded))
        if not calibration.scorer:
            return sharing.by_scores(calibration.scores())
        bits = self._suited_bits(shapes, calibration.scorer)
        sharing = self._with_bits(bits).sharing(shapes)
        assert sharing
        return replace(sharing.by_scorer(calibration.scorer), bits=bits)

    def shrunk(self, shapes: tuple[LayerShape, ...], budgets: HeadBudgets) -> HeadBudgets | None:
        if not (sharing := self._with_bits(budgets.bits).sharing(shapes)):
            return None
        return sharing.shrunk(budgets) if self.heads == "calibrated" else sharing.two_sizes(budgets.retrieval_heads)

    def sharing(self, shapes: tuple[LayerShape, ...]) -> Sharing | None:
        """None where there is nothing to share: no layer folds, or there is no repack."""
        tokens = self.tokens(shapes)
        folded = {shape for shape in shapes if shape.window > tokens}
        if not folded or (self.bits, self.heads) == ("16", "uniform"):
            return None
        even = min(self.filled(self._packed(shape, self, 1), shape, shapes).bank for shape in folded)

        @cache
        def price(shape: LayerShape, rule: str) -> tuple[int, int]:
            one, two = (self._packed(shape, rules[rule], slots).nbytes(replace(shape, heads=1)) for slots in (1, 2))
            return 2 * one - two, two - one

        rules, layers = self._rules(HeadBudgets(())), [at for at, shape in enumerate(shapes) if shape in folded]
        prices = {(at, name): price(shapes[at], name) for at in layers for name in rules}
        try:  # the bookkeeping of pools must not cut short what stays exact
            has_room = self._opening(shapes, folded, [rules[POOLING[LEARNED]]])[1] + 1 >= 3 * tokens / 4
        except SpecError:
            has_room = False
        return Sharing(shapes, tokens, even, prices, has_room)

    def plan(self, shapes: tuple[LayerShape, ...], budgets: HeadBudgets | None) -> Plans:
        if budgets is None:
            return super().plan(shapes, None)
        tokens, rules = self.tokens(shapes), self._rules(budgets)
        folded = {shape for shape in shapes if shape.window > tokens}
        used = {MERGES, *(name for layer in budgets.layers for name, _ in layer)}
        opening, repack_at = self._opening(shapes, folded, [rules[name] for name in used])

        def group(shape: LayerShape, heads: tuple[int, ...], rule: str, slots: int) -> Plan:
            layout = self._with_bits(budgets.bits)._packed(shape, rules[rule], slots)
            packed = Plan(rules[rule], replace(shape, heads=len(heads)), layout, heads)
            layout = replace(layout, key_codec="", value_codec="", bank=opening, packed_bank=layout.bank)
            return replace(packed, layout=layout, packed=packed, repack_at=repack_at)

        def groups(shape: LayerShape, of_heads: tuple[tuple[str, int], ...]) -> tuple[Plan, ...]:
            alike = {each: tuple(head for head, its in enumerate(of_heads) if its == each) for each in of_heads}
            plans = (group(shape, heads, *each) for each, heads in alike.items())
            return tuple(plans) if shape in folded else (own_window(shape),)

        return tuple(map(groups, shapes, budgets.layers))

    def _opening(
        self, shapes: tuple[LayerShape, ...], folded: set[LayerShape], rules: list[BudgetedPolicy]
    ) -> tuple[int, int]:
        """The slots of each bank at first, and the last token whose block demotes more than they hold."""
        least = ((self._layout(shape, rule, 1), shape) for shape in folded for rule in rules)
        slots = min(self.filled(*each, shapes).bank for each in least)
        return slots, (slots + self.pins) // PACKED_BLOCK * PACKED_BLOCK + 2 * PACKED_BLOCK - 1

    def _rules(self, budgets: HeadBudgets) -> dict[str, BudgetedPolicy]:
        scored = [rule for fate in FATES for rule in (Novelty(fate=fate), Learned(fate=fate, budgets=budgets))]
        rules: dict[str, BudgetedPolicy] = {MERGES: self} | {rule.rule_name: rule for rule in scored}
        if unknown := {name for layer in budgets.layers for name, _ in layer} - rules.keys():
            raise SpecError(f"{self.name} has no rule {min(unknown)!r}: upgrade tieredkv")
        return rules

    def _layout(self, shape: LayerShape, rule: BudgetedPolicy, slots: int) -> Layout:
        return replace(rule.least_layout(shape, self.pins, PACKED_BLOCK), bank=min(slots, shape.window), reindex=True)

    def _suited_bits(self, shapes: tuple[LayerShape, ...], scorer: bytes) -> str:
        found = opened(scorer, sum(shape.heads for shape in shapes), shapes[0].width).sensitivities
        is_tolerant = found is not None and (found**2).mean() <= MOST_SENSITIVITY**2
        return COARSE_BITS if is_tolerant and self.tokens(shapes) < SMALL_BUDGET else FINE_BITS

    def _with_bits(self, bits: str) -> "Adaptive":
        """Bits that the user gave are kept."""
        return replace(self, bits=bits) if self.bits == AUTO else self

    def _packed(self, shape: LayerShape, rule: BudgetedPolicy, slots: int) -> Layout:
        bits = FINE_BITS if self.bits == AUTO else self.bits
        keys, values = ("" if name == "16" else name for name in (bits.split("/") * 2)[:2])
        return replace(self._layout(shape, rule, slots), key_codec=keys, value_codec=values)
