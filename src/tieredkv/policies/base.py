"""What every policy is."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.slots import Slots
from tieredkv.memory.state import Tiers


@dataclass(frozen=True)
class Plan:
    """A policy fitted to one layer."""

    policy: "Policy"
    shape: LayerShape
    layout: Layout
    rule: Any  # what the kernels are told, or None to run the reference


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
                raise SpecError(f"{self.name}: {option.name} must be {option.metadata['valid']}, not {value}")

    def __str__(self) -> str:
        """The spec, as short as it can be."""
        changed = [option.name for option in fields(self) if getattr(self, option.name) != option.default]
        names = dict.fromkeys([*self.positional, *self.shown, *changed])
        items = [f"{'' if name in self.positional else name + '='}{getattr(self, name)}" for name in names]
        return f"{self.name}:{','.join(items)}" if items else self.name

    def plan(self, shapes: tuple[LayerShape, ...]) -> tuple[Plan, ...]:
        """A plan for each layer. Layers of one shape share theirs."""
        plans = {shape: self.plan_layer(shape, shapes) for shape in set(shapes)}
        return tuple(plans[shape] for shape in shapes)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        raise NotImplementedError

    def planned(self, shape: LayerShape, layout: Layout) -> Plan:
        # A subclass may change any method, so it does not inherit its parent's kernel.
        rule = self.rule(shape, layout) if "rule" in vars(type(self)) else None
        return Plan(self, shape, layout, rule)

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
