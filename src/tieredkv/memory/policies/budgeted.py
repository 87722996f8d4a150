"""Policies that fill a budget of bytes and make room a block at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from tieredkv.errors import SpecError
from tieredkv.memory import rules
from tieredkv.memory.layout import UNLIMITED, LayerShape, Layout, tokens_in
from tieredkv.memory.policies.base import Plan, Policy
from tieredkv.memory.policies.options import MOST_SLOTS, number, tokens_or_size
from tieredkv.memory.policies.window import own_window
from tieredkv.sizes import Size

BLOCK = 32  # and the length of the ring
# What a user's methods take and give. The first two are in torch/slots.py.
Slots = Any
Tokens = Any
Tensor = Any


class AgeCap(NamedTuple):
    """Past the trained length, old slots are held at an age that the model knows, and fade."""

    age: int
    first_cap: int
    period: int

    @classmethod
    def of(cls, shape: LayerShape, layout: Layout) -> "AgeCap":
        age, block = shape.trained_length // 2, layout.block
        # A sliding window keeps ages in range by itself. The cap is applied rarely: it rounds a rotated key again.
        first_cap = UNLIMITED if shape.window < UNLIMITED else -(-shape.trained_length // block) * block
        return cls(age, first_cap, period=max(1, age // 8 // block) * block)

    def holding_pins(self, layout: Layout) -> Layout:
        """The pinned tokens are seen from the cap, in one piece and with their keys untouched."""
        return replace(layout, pins_held_from=self.first_cap, pins_held_at=max(self.age, layout.pins + layout.recent))


@dataclass(frozen=True)
class BudgetedPolicy(Policy):
    """A subclass gives `score`, `score_tokens` or `choose`. With none, the least attended slots leave a full bank."""

    shown = ("budget",)
    merges: ClassVar[bool] = True  # a policy that only drops slots stores no counts and no probes
    leaks: ClassVar[bool] = True
    attention_decay: ClassVar[float] = rules.ATTENTION_DECAY  # what a block leaves of a slot's attention
    protected_share: ClassVar[float] = 0.0  # of the bank: so many of the newest slots stay, whatever their scores
    score_life: ClassVar[float] = math.inf  # a score falls by 1 while this many times the bank's capacity comes in

    budget: int | Size | str = tokens_or_size(1024)
    pins: int = number(4, 0, MOST_SLOTS)

    def score(self, slots: Slots, layer: int) -> Tensor:
        """[heads, slots], anew each time that the bank is full. The lowest scores leave."""
        raise NotImplementedError

    def score_tokens(self, tokens: Tokens) -> Tensor:
        """[heads, tokens]. Each is scored once, and the lowest scores leave first."""
        raise NotImplementedError

    def register_count(self, width: int) -> int:
        """The numbers that `score_tokens` keeps for each head."""
        return 0

    def choose(self, slots: Slots, surplus: int, probes: Tensor) -> tuple[Tensor, Tensor | None]:
        """The `surplus` slots that leave, and the survivor that each merges into (None drops them all).

        Both are indices [heads, surplus]. `probes` [heads, 2, width] are the recent queries' mean and mean square.
        """
        raise NotImplementedError

    @property
    def scores_tokens(self) -> bool:
        """Whether each token is given one score as it leaves the ring."""
        return self.gives("score_tokens") and not (self.gives("choose") or self.gives("score"))

    def gives(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(BudgetedPolicy, method)

    def tokens(self, shapes: tuple[LayerShape, ...]) -> int:
        """The budget in tokens of the ordinary cache, whose sliding layers stop at their window."""
        if isinstance(self.budget, Size):
            return tokens_in(shapes, self.budget.nbytes, MOST_SLOTS)
        return int(self.budget)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        tokens = self.tokens(shapes)
        if shape.window <= tokens:
            return own_window(shape)
        return self.planned(shape, self.filled(self.least_layout(shape, self.pins, BLOCK), shape, shapes))

    def least_layout(self, shape: LayerShape, pins: int, block: int) -> Layout:
        """With a bank of one slot."""
        scored = self.scores_tokens
        stats: Any = ("attention",) * (self.merges or not scored) + ("count",) * self.merges + ("score",) * scored
        registers = self.register_count(shape.width) if scored else 0
        layout = Layout(pins, block, block, 1, stats, 2 * self.merges, registers, reindex=scored)
        return AgeCap.of(shape, layout).holding_pins(layout)

    def filled(self, least: Layout, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Layout:
        """`least`, whose bank has one slot, with as many as the layer's share of the budget holds."""
        spare = self.tokens(shapes) * shape.token_bytes - least.nbytes(shape)
        if spare < 0:
            needed = -(-least.nbytes(shape) // shape.token_bytes)
            size = Size(-(-needed * sum(each.token_bytes for each in shapes) // 1024) * 1024)
            raise SpecError(
                f"{self.name}: a budget of {self.budget} is too small for {self.pins} pinned tokens on this model; "
                f"it needs at least {needed} tokens, or {size}"
            )
        if shape.rotary.frequencies and self.pins > max(4, shape.trained_length - least.recent):
            raise SpecError(f"{self.pins} pinned tokens do not fit the trained length of {shape.trained_length}")
        slot_bytes = replace(least, bank=2).nbytes(shape) - least.nbytes(shape)
        return replace(least, bank=1 + spare // slot_bytes)

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> rules.FoldRule:
        cap = AgeCap.of(shape, layout)
        rule = rules.FoldRule(bool(self.merges), *cap, bool(self.leaks))
        if "score" not in layout.stats:
            return rule
        bank = layout.packed_bank or layout.bank
        protected = min(int(self.protected_share * bank), cap.age)
        return rule._replace(protected=protected, fade=layout.block / (self.score_life * bank))


@dataclass(frozen=True)
class Evict(BudgetedPolicy):
    """Keeps the tokens with the most recent attention and drops the rest. It is a baseline."""

    name = "evict"
    merges = False
