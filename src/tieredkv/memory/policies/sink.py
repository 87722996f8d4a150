"""Attention sinks and a sliding window."""

from dataclasses import dataclass

from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.policies.base import Plan, Policy
from tieredkv.memory.policies.options import MOST_SLOTS, number
from tieredkv.memory.rules import WindowRule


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
