"""No compression."""

from dataclasses import dataclass, replace

from tieredkv.memory.layout import UNLIMITED, LayerShape, Layout
from tieredkv.memory.policies.base import GROWTH, Plan, Policy
from tieredkv.memory.policies.sink import own_window
from tieredkv.memory.rules import WindowRule


@dataclass(frozen=True)
class Exact(Policy):
    """Keeps everything, through the same attention as the others. It is the only memory that grows."""

    name = "exact"

    def plan_layer(self, shape: LayerShape, shapes: tuple[LayerShape, ...]) -> Plan:
        growing = replace(self.planned(shape, Layout(0, ring=GROWTH - 1)), grows=True, room=GROWTH)
        return own_window(shape) if shape.window < UNLIMITED else growing

    def kernel_rule(self, shape: LayerShape, layout: Layout) -> WindowRule:
        return WindowRule()
