"""What is worked out once for all the rows that are laid out alike."""

from collections import defaultdict
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tieredkv import native
from tieredkv.memory.arena import HeadGroup, Table
from tieredkv.memory.formats import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8
from tieredkv.memory.layout import LayerShape
from tieredkv.memory.policies.base import Plan, Plans, runs_on_kernels
from tieredkv.memory.policies.scored import Novelty
from tieredkv.memory.rules import head_records, is_safe

_CORE_FORMATS = {FLOAT32, BFLOAT16, FLOAT16, INT8, INT4}


class Program:
    """The plans of a run of layers, the table of their arena, and the records from which the kernels work."""

    def __init__(self, first_layer: int, plans: Plans) -> None:
        self.layers, self._made_from = range(first_layer, first_layer + len(plans)), (first_layer, plans)
        placed = [(layer, plan) for layer, own in zip(self.layers, plans, strict=True) for plan in own]
        groups = (
            HeadGroup(at, plan.heads, plan.policy.rule_name, plan.shape.width, plan.layout) for at, plan in placed
        )
        self.table = Table(tuple(groups), plans[0][0].shape.dtype)
        self.groups: dict[int, dict[int, Plan]] = defaultdict(dict)  # by layer, and then by place in the table
        for index, (layer, plan) in enumerate(placed):
            self.groups[layer][index] = plan
        self.repack_at = min(plan.repack_at for _, plan in placed)
        self.room = min(plan.room for _, plan in placed)
        self.grows = any(plan.grows for _, plan in placed)
        self.prepared: dict[tuple[int, str], Any] = {}  # by layer and device: what other kernels than the core's keep

    def __reduce__(self) -> tuple[Any, ...]:
        """What the kernels have prepared holds addresses."""
        return program_of, self._made_from

    def records(self, layer: int) -> np.ndarray | None:
        """A HEAD for each of the layer's heads, the largest banks first, unless only the reference can run them."""
        records = []
        for index, plan in sorted(self.groups[layer].items(), key=lambda item: -item[1].layout.bank):
            rule: Any = runs_on_kernels(type(plan.policy)) and plan.policy.kernel_rule(plan.shape, plan.layout)
            if not is_safe(rule, plan.layout):
                return None
            records.append(head_records(self.table.entries[index], plan.shape, plan.layout, rule))
        return np.concatenate(records)

    @cached_property
    def core_layers(self) -> dict[int, native.Layer | None]:
        """Each layer as the C++ core takes it, or None if the core cannot serve it."""
        return {layer: self._core_layer(layer) for layer in self.layers}

    @cached_property
    def core_handles(self) -> np.ndarray:
        """Of `core_layers`, with 0 for None."""
        return np.array([each.handle if each else 0 for each in self.core_layers.values()], np.int64)

    @cached_property
    def is_served_by_core(self) -> bool:
        """Whether the core can do all that the rules ask, scoring included."""
        scored = (plan for layer in self.layers for plan in self._scored(layer))
        return all(self.core_layers.values()) and all(isinstance(plan.policy, Novelty) for plan in scored)

    def _scored(self, layer: int) -> list[Plan]:
        return [plan for plan in self.groups[layer].values() if "score" in plan.layout.stats]

    def _core_layer(self, layer: int) -> native.Layer | None:
        records, (first, *_) = self.records(layer), self.groups[layer].values()
        if records is None or not (result := core_layer(first.shape, records)):
            return None
        for plan in self._scored(layer):
            if isinstance(plan.policy, Novelty):
                first_layer, first_head = plan.origin
                for head in plan.heads:
                    result.score(
                        head, *plan.policy.score_rule(first_layer + layer, first_head + head, plan.shape.width)
                    )
        return result


@lru_cache(maxsize=256)
def program_of(first_layer: int, plans: Plans) -> Program:
    return Program(first_layer, plans)


def core_layer(shape: LayerShape, records: np.ndarray) -> native.Layer | None:
    """None if the core cannot serve these HEAD records."""
    formats = {*records["dtype"], *records["key_codec"], *records["value_codec"]}
    is_served = formats <= _CORE_FORMATS and records["block"].max() <= native.LONGEST_BLOCK
    return native.Layer(records, shape.rotary.frequencies) if is_served else None
