"""Policies that fill a budget of bytes and make room a block at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.memory import rules
from tieredkv.memory.layout import LayerShape, Layout, tokens_in, whole_age
from tieredkv.memory.policies.age_cap import AgeCap
from tieredkv.memory.policies.base import Plan, Policy
from tieredkv.memory.policies.options import MOST_SLOTS, number, tokens_or_size
from tieredkv.memory.policies.sink import own_window
from tieredkv.sizes import Size
from tieredkv.torch.fold import pool, select
from tieredkv.torch.slots import Slots
from tieredkv.torch.tiers import Tiers

BLOCK = 32  # and the length of the ring


@dataclass(frozen=True)
class Tokens:
    """Whole blocks of one row's tokens, as they leave the ring. The heads may be those of several layers."""

    keys: Tensor  # [heads, tokens, width], unrotated
    values: Tensor
    positions: range
    layers: Tensor  # [heads]: each one's layer,
    heads: Tensor  # and its number there
    registers: Tensor  # [heads, register_count]: what is written here is kept for the next call. They start at 0
    layout: Layout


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

    def _gives(self, method: str) -> bool:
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
        scored = self._gives("score_tokens") and not (self._gives("choose") or self._gives("score"))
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

    def observe(self, tiers: Tiers, queries: Tensor, position: int) -> None:
        if self.merges:
            moments = torch.stack([queries.sum((1, 2)), queries.square().sum((1, 2))], 1)
            tiers.probes = tiers.probes + (1 - rules.PROBE_DECAY) / (tiers.layout.block * tiers.shape.group) * moments

    def absorb(self, tiers: Tiers, demoted: Slots, position: int) -> None:
        if len(demoted):
            bank, fade = tiers.bank, self.kernel_rule(tiers.shape, tiers.layout).fade
            attention, count = self.attention_decay * bank.attention, rules.COUNT_DECAY * bank.count
            bank = replace(bank, attention=attention, count=count, score=bank.score - fade * bank.occupied)
            slots = bank.first(tiers.layout.bank_used(position - 1)).join(demoted)
            slots = self.shrink(tiers, slots, tiers.layout.bank)
            tiers.record("births", len(demoted))
            tiers.bank = slots.join(bank.after(len(slots)))
        if self.merges:
            tiers.probes = rules.PROBE_DECAY * tiers.probes
        AgeCap.of(tiers.shape, tiers.layout).apply(tiers, position, self.leaks)

    def shrink(self, tiers: Tiers, slots: Slots, capacity: int) -> Slots:
        layout = tiers.layout
        # Keys are compared and pooled as queries see them.
        rotates = self.merges and layout.reindex and len(slots) > capacity
        if rotates:
            slots = replace(slots, keys=tiers.rotate_by_age(slots.keys, slots.age + layout.block - 1))
        while len(slots) > capacity:
            slots = self._make_room(tiers, slots, min(len(slots) - capacity, max(layout.block, len(slots) // 4)))
        if rotates:
            age = whole_age(slots.age.detach())
            slots = replace(slots, keys=tiers.rotate_by_age(slots.keys, age + layout.block - 1, -1), age=age)
        return slots

    def _selected(self, tiers: Tiers, slots: Slots, surplus: int) -> tuple[Tensor, Tensor | None]:
        if self._gives("choose"):
            return self.choose(slots, surplus, tiers.probes)
        layout = tiers.layout
        if self._gives("score"):
            scores = self.score(slots, tiers.layer)
            if scores.shape != slots.bias.shape:
                raise SpecError(
                    f"{self.name} must give scores of size {list(slots.bias.shape)}, not {list(scores.shape)}"
                )
            slots, layout = (
                replace(slots, score=scores.to(slots.bias.dtype).nan_to_num()),
                replace(layout, stats=("score",)),
            )
        return select(self.kernel_rule(tiers.shape, layout), layout, slots, surplus, tiers.probes)

    def _make_room(self, tiers: Tiers, slots: Slots, surplus: int) -> Slots:
        capacity = len(slots) - surplus
        with torch.no_grad():
            sources, targets = self._selected(tiers, slots, surplus)
        own = torch.arange(len(slots), device=sources.device).expand(len(sources), -1)
        gone = torch.zeros_like(own, dtype=torch.bool).scatter(1, sources, True)
        if gone.is_cpu and ((gone.sum(1) != surplus).any() or (targets is not None and gone.gather(1, targets).any())):
            raise ValueError(f"{self.name} must choose {surplus} distinct slots a head, and merge them into others")
        if targets is not None:
            pull = slots.bias + (slots.keys * tiers.probes[:, :1]).sum(-1) if self.merges else slots.bias
            slots = pool(slots, own.scatter(1, sources, targets), pull, "bound")
        tiers.record("deaths" if targets is None else "merges", surplus)

        # Survivors beyond the capacity move into the holes.
        holes, movers = gone[:, :capacity], capacity + gone[:, capacity:].int().argsort(dim=1, stable=True)
        return slots.take(torch.where(holes, movers.gather(1, (holes.cumsum(1) - 1).clamp(min=0)), own[:, :capacity]))
