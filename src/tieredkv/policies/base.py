"""What every policy is."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.policies.allotment import Allotment, Heads
from tieredkv.state.layout import UNLIMITED, LayerShape, Layout
from tieredkv.state.slots import Slots
from tieredkv.state.state import Tiers


@dataclass(frozen=True, eq=False)
class Plan:
    """A policy fitted to one part of a layer: some or all of its heads."""

    policy: "Policy"
    shape: LayerShape  # of the part
    layout: Layout
    rule: Any  # what the kernels are told, or None to run the reference
    heads: tuple[int, ...]
    packed: "Plan | None" = None  # takes over, just before the token at `repack_at` is read
    repack_at: int = UNLIMITED

    def after(self, tokens: int) -> "Plan":
        """The plan of a state that has read this many tokens."""
        return self.packed if self.packed and tokens > self.repack_at else self

    def without_kernels(self) -> "Plan":
        return replace(self, rule=None, packed=self.packed and self.packed.without_kernels())


Plans = tuple[tuple[Plan, ...], ...]  # [layer][part]


@dataclass(frozen=True)
class Policy:
    """A frozen dataclass whose fields are the options of its spec."""

    name: ClassVar[str]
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
    def is_built_in(self) -> bool:
        """Only these have kernels. An outside class may change any method, and mean anything by `rule`."""
        return type(self).__module__.startswith(f"{__package__}.")

    def choose_heads(self, shapes: tuple[LayerShape, ...], scores: Callable[[], list[list[float]]]) -> Heads | None:
        """The retrieval heads, if it treats them apart. `scores` gives the model's calibration, which takes time."""
        return None

    def allot(self, shapes: tuple[LayerShape, ...], retrieval_heads: Heads | None) -> Allotment | None:
        """How it shares its bytes between heads, if it has a choice."""
        return None

    def plan(self, shapes: tuple[LayerShape, ...], allotment: Allotment | None) -> Plans:
        plans = {shape: self.plan_layer(shape, shapes) for shape in set(shapes)}
        return tuple((plans[shape],) for shape in shapes)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        raise NotImplementedError

    def planned(self, shape: LayerShape, layout: Layout) -> Plan:
        rule = self.rule(shape, layout) if self.is_built_in else None
        return Plan(self, shape, layout, rule, tuple(range(shape.heads)))

    def rule(self, shape: LayerShape, layout: Layout) -> Any:
        """The numbers that the kernels need for this very class."""
        return None

    def turned_to(self, positions: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
        """The positions to which tokens are turned, and those from which their queries see the pinned tokens."""
        return positions, positions

    def read_bias(self, bank: Slots, position: int) -> Tensor:
        """What the token at `position` adds to each slot's score."""
        return bank.bias

    def observe(self, tiers: Tiers, queries: Tensor, position: int) -> None:
        """Take note of scaled queries [heads, group, tokens, width], the first of which is at `position`."""

    def absorb(self, tiers: Tiers, demoted: Slots, position: int) -> None:
        """Take `demoted`, which may be empty, into `tiers.bank`: a block has ended just before `position`."""
        raise NotImplementedError

    def shrink(self, tiers: Tiers, slots: Slots, capacity: int) -> Slots:
        """`slots`, made no more than `capacity`. Only a policy that repacks needs it."""
        raise NotImplementedError
