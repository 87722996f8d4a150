"""Policies that fill a budget of bytes and make room a block at a time."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.kernels import rules
from tieredkv.kernels.reference import pool
from tieredkv.policies.age_cap import AgeCap
from tieredkv.policies.base import Plan, Policy
from tieredkv.policies.options import MOST_SLOTS, number, tokens_or_size
from tieredkv.policies.sink import own_window
from tieredkv.sizes import Size
from tieredkv.state.layout import LayerShape, Layout, whole_age
from tieredkv.state.slots import Slots
from tieredkv.state.state import Tiers

RING = BLOCK = 32


@dataclass(frozen=True)
class BudgetedPolicy(Policy):
    """Does all but choose: a subclass says which slots leave a full bank, and where they go."""

    shown = ("budget",)
    merges: ClassVar[bool] = True  # a policy that only drops slots stores no counts and no probes
    leaks: ClassVar[bool] = True

    budget: int | Size = tokens_or_size(1024, least=80, most_bytes=256 << 30)
    pins: int = number(4, 0, MOST_SLOTS)

    def choose(self, slots: Slots, surplus: int, probes: Tensor) -> tuple[Tensor, Tensor | None]:
        """The `surplus` slots that leave, and the survivor that each merges into (None drops them all).

        Both are indices [heads, surplus]. `probes` [heads, 2, width] are the recent queries' mean and mean square.
        """
        raise NotImplementedError

    def tokens(self, shapes: tuple[LayerShape, ...]) -> int:
        """The budget in tokens of the ordinary cache, whose sliding layers stop at their window."""
        if isinstance(self.budget, int):
            return self.budget

        def cost(tokens: int) -> int:
            return sum(min(tokens, shape.window) * shape.token_bytes for shape in shapes)

        return bisect_right(range(1, MOST_SLOTS + 1), self.budget.nbytes, key=cost)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        tokens = self.tokens(shapes)
        if shape.window <= tokens:
            return own_window(shape)
        least = Layout(self.pins, RING, BLOCK, bank=1, slot_stats=4 if self.merges else 3, probes=2 * self.merges)
        return self.planned(shape, self.filled(least, shape, shapes))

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

    def turned_to(self, positions: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
        layout, cap = plan.layout, AgeCap.of(plan.shape, plan.layout)
        if layout.reindex:
            return (positions % layout.block + 1 - layout.block,) * 2
        return positions, torch.where(positions < cap.first_turn, positions, cap.pins_held_at(layout))

    def observe(self, tiers: Tiers, queries: Tensor, position: int) -> None:
        if self.merges:
            moments = torch.stack([queries.sum((1, 2)), queries.square().sum((1, 2))], 1)
            tiers.probes = tiers.probes + (1 - rules.PROBE_DECAY) / (tiers.layout.block * tiers.shape.group) * moments

    def absorb(self, tiers: Tiers, demoted: Slots, position: int) -> None:
        if len(demoted):
            bank, demoted = self.admit(tiers, demoted, position)
            slots = bank.first(tiers.layout.bank_used(position - 1)).join(demoted)
            slots = self.shrink(tiers, slots, tiers.layout.bank)
            tiers.record("births", len(demoted))
            tiers.bank = slots.join(bank.after(len(slots)))
        if self.merges:
            tiers.probes = rules.PROBE_DECAY * tiers.probes
        AgeCap.of(tiers.shape, tiers.layout).apply(tiers, position, self.leaks)

    def admit(self, tiers: Tiers, demoted: Slots, position: int) -> tuple[Slots, Slots]:
        """The bank and the demoted tokens, with their statistics as the next choice should see them."""
        bank = tiers.bank
        return replace(bank, heat=rules.HEAT_DECAY * bank.heat, count=rules.COUNT_DECAY * bank.count), demoted

    def shrink(self, tiers: Tiers, slots: Slots, capacity: int) -> Slots:
        layout = tiers.layout
        # Keys are compared and pooled as queries see them.
        turns = self.merges and layout.reindex and len(slots) > capacity
        if turns:
            slots = replace(slots, keys=tiers.turn_by_age(slots.keys, slots.age + layout.block - 1))
        while len(slots) > capacity:
            slots = self._make_room(tiers, slots, min(len(slots) - capacity, max(layout.block, len(slots) // 4)))
        if turns:
            age = whole_age(slots.age.detach())
            slots = replace(slots, keys=tiers.turn_by_age(slots.keys, age + layout.block - 1, -1), age=age)
        return slots

    def _make_room(self, tiers: Tiers, slots: Slots, surplus: int) -> Slots:
        capacity = len(slots) - surplus
        with torch.no_grad():
            sources, targets = self.choose(slots, surplus, tiers.probes)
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
