"""Policies with no bank, and pinned tokens in a model whose layers all have a sliding window."""

from dataclasses import dataclass, replace

from tieredkv.errors import SpecError
from tieredkv.memory.layout import UNLIMITED, LayerShape, Layout
from tieredkv.memory.policies.base import GROWTH, Plan, Policy
from tieredkv.memory.policies.options import MOST_SLOTS, number
from tieredkv.memory.rules import WindowRule

SINKS = 4  # a spec's pins up to here are attention sinks and not a text, so they slide as in the stock model


@dataclass(frozen=True)
class Sink(Policy):
    """The first tokens, held just before a window that moves token by token (StreamingLLM; Xiao et al., 2023)."""

    name = "sink"
    positional = ("pins", "window")

    pins: int = number(4, 0, MOST_SLOTS)
    window: int = number(1020, 1, MOST_SLOTS)

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        if shape.window <= self.pins + self.window:
            return own_window(shape)
        return self.planned(shape, self.layout())

    def layout(self) -> Layout:
        last = self.pins + self.window - 1
        return Layout(self.pins, ring=self.window - 1, pins_held_from=last, pins_held_at=last)

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> WindowRule:
        return WindowRule()


def own_window(shape: LayerShape) -> Plan:
    """The plan of a sliding-window layer whose whole window fits: it is exact, under every policy."""
    return Sink(0, shape.window).planned(shape, Layout(0, ring=shape.window - 1))


@dataclass(frozen=True)
class Exact(Policy):
    """Keeps everything, through the same attention as the others. It is the only memory that grows."""

    name = "exact"

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        growing = replace(self.planned(shape, Layout(0, ring=GROWTH - 1)), grows=True, room=GROWTH)
        return own_window(shape) if shape.window < UNLIMITED else growing

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> WindowRule:
        return WindowRule()


def all_slide(shapes: tuple[LayerShape, ...]) -> bool:
    return all(shape.window < UNLIMITED for shape in shapes)


def keeping(policy: Policy, shapes: tuple[LayerShape, ...], kept: int) -> tuple[Policy, tuple[LayerShape, ...]]:
    """The policy and the layers to plan by, so that the first `kept` tokens outlast the model's window.

    Such a model knows no distance beyond its window, so it is taken as one that does not slide, with that as its
    trained length.
    """
    if not kept:
        return policy, shapes
    window = min(shape.window for shape in shapes)
    if kept >= window:
        raise SpecError(f"{kept} pinned tokens leave no room in this model's sliding window of {window}")
    unslid = tuple(replace(shape, window=UNLIMITED, trained_length=shape.window) for shape in shapes)
    plans = policy.plan(shapes, policy.head_budgets(shapes, None))
    fits = all(parts[0].layout == own_window(shape).layout for parts, shape in zip(plans, shapes, strict=True))
    return Sink(kept, window - kept) if fits else policy, unslid
