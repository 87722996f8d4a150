"""What every policy is."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar

from tieredkv.errors import SpecError
from tieredkv.memory.layout import UNLIMITED, LayerShape, Layout
from tieredkv.memory.policies.head_budgets import Calibration, HeadBudgets
from tieredkv.memory.rules import Rule

GROWTH = 256  # slots that a growing memory adds at a time


@dataclass(frozen=True, eq=False)
class Plan:
    """A policy fitted to some or all of a layer's heads."""

    policy: "Policy"
    shape: LayerShape  # of those heads
    layout: Layout
    heads: tuple[int, ...]
    packed: "Plan | None" = None  # takes over, just before the token at `repack_at` comes in
    repack_at: int = UNLIMITED
    grows: bool = False  # without end: its ring is made longer before it would wrap round
    rooms: tuple[int, ...] = ()  # a row begins smaller, with room for each of these numbers of tokens in turn
    room: int = UNLIMITED  # the most tokens that a row can have before it needs a larger plan
    origin: tuple[int, int] = (0, 0)  # in a part of a model, the model's numbers for its layer 0 and its head 0

    def after(self, tokens: int) -> "Plan":
        """The plan of a row that has this many tokens."""
        return self.packed if self.packed and tokens > self.repack_at else self.with_room(tokens)

    def with_room(self, tokens: int) -> "Plan":
        """The smallest form of this plan that has room for so many tokens."""
        if self.grows and tokens > self.room:
            return self._resized(-(-tokens // GROWTH) * GROWTH)
        return next((stage for stage in self._stages if tokens <= stage.room), self)

    @cached_property
    def _stages(self) -> tuple["Plan", ...]:
        """They are made once, so that all rows share what is compiled for them."""
        return tuple(self._resized(room) for room in self.rooms if room + self.layout.block < self.layout.capacity)

    def _resized(self, room: int) -> "Plan":
        """A bank or a ring fills from its start, so until it is full its size changes no result."""
        layout, slots = self.layout, room - self.layout.pins
        if layout.bank:
            layout = replace(layout, bank=slots - layout.ring)
        else:
            layout = replace(layout, ring=slots - layout.block)
        return replace(self, layout=layout, room=room, rooms=())


Plans = tuple[tuple[Plan, ...], ...]  # of each layer, in the order of their first heads


def in_stages(plans: Plans, pins: int) -> Plans:
    """`plans`, for rows that begin small, and double their room after the `pins` until they have their full size."""
    every = [plan for layer in plans for plan in layer]
    full = min(max(plan.layout.capacity for plan in every), *(plan.repack_at for plan in every))
    rooms, size = [], GROWTH
    while size <= 3 / 4 * (full - pins):  # a last step any smaller would not be worth its copy
        rooms.append(pins + size)
        size *= 2
    staged = {plan: replace(plan, rooms=tuple(rooms)) for plan in every}
    return tuple(tuple(staged[plan] for plan in layer) for layer in plans)


@dataclass(frozen=True)
class Policy:
    """A frozen dataclass whose fields are the options of its spec."""

    name: ClassVar[str]
    rule_version: ClassVar[int] = 1  # a state is refused by any other, so a rule that changes keeps its old class
    positional: ClassVar[tuple[str, ...]] = ()  # options that a spec gives without their names
    shown: ClassVar[tuple[str, ...]] = ()  # options that it prints even at their defaults

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if "accepts" in option.metadata and not option.metadata["accepts"](value):
                given = repr(value) if isinstance(value, str) else value
                raise SpecError(f"{self.name}: {option.name} must be {option.metadata['valid']}, not {given}")

    def __str__(self) -> str:
        """The spec, as short as it can be."""
        changed = [option.name for option in fields(self) if getattr(self, option.name) != option.default]
        names = dict.fromkeys([*self.positional, *self.shown, *changed])
        items = [f"{'' if name in self.positional else name + '='}{getattr(self, name)}" for name in names]
        return f"{self.name}:{','.join(items)}" if items else self.name

    @property
    def rule_name(self) -> str:
        """What a state says that it was filled by."""
        return f"{_RULE_NAMES.get(self.name, self.name)}/{self.rule_version}"

    def head_budgets(self, shapes: tuple[LayerShape, ...], calibration: Calibration | None) -> HeadBudgets | None:
        """How it shares its bytes between heads, if it has a choice."""
        return None

    def shrunk(self, shapes: tuple[LayerShape, ...], budgets: HeadBudgets) -> HeadBudgets | None:
        """`budgets`, which were those of a policy with fewer pins, made to fit."""
        return None

    def plan(self, shapes: tuple[LayerShape, ...], budgets: HeadBudgets | None) -> Plans:
        plans = {shape: self.plan_layer(shape, shapes) for shape in set(shapes)}
        return tuple((plans[shape],) for shape in shapes)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        raise NotImplementedError

    def planned(self, shape: LayerShape, layout: Layout) -> Plan:
        return Plan(self, shape, layout, tuple(range(shape.heads)))

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> Rule:
        """The numbers by which the kernels and the reference fill a bank."""
        raise NotImplementedError


_RULE_NAMES = {"adaptive": "merge", "evict": "attention", "sink": "window", "exact": "window"}


def runs_on_kernels(policy: type[Policy]) -> bool:
    """An outside class that replaces any of our methods, but those for scoring tokens, runs on the reference."""
    ours = [base for base in policy.__mro__ if base.__module__.startswith(f"{__package__}.")]
    methods = {name for base in ours for name, value in vars(base).items() if hasattr(value, "__get__")}
    replaced = {name for base in policy.__mro__ if base not in ours for name in vars(base) if name[:2] != "__"}
    return not (methods | {"attention_decay"}) & replaced - {"score_tokens", "register_count"}
