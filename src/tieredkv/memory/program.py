"""What is worked out once for all the rows that are laid out alike."""

import warnings
from collections import defaultdict
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from tieredkv.memory.policies.base import Plan, Plans, runs_on_kernels
from tieredkv.memory.table import HeadGroup, Table
from tieredkv.torch.convention import head_records, is_safe
from tieredkv.torch.scores import ScoredHeads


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
        self.scored = ScoredHeads.all_of(self.table, [plan for _, plan in placed])
        self._prepared: dict[tuple[int, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """What the kernels have prepared holds addresses."""
        return program_of, self._made_from

    def to_score(self, start: int, end: int) -> range:
        """The positions that need a score in a step from `start` to `end`."""
        return self.scored[0].layout.demoted(start, end) if self.scored else range(0)

    def runs_on(self, device: str) -> bool:
        return all(self.prepared(layer, device) for layer in self.layers)

    def records(self, layer: int) -> np.ndarray | None:
        """A HEAD for each of the layer's heads, the largest banks first, unless only the reference can run them."""
        records = []
        for index, plan in sorted(self.groups[layer].items(), key=lambda item: -item[1].layout.bank):
            rule: Any = runs_on_kernels(type(plan.policy)) and plan.policy.kernel_rule(plan.shape, plan.layout)
            if not is_safe(rule, plan.layout):
                return None
            records.append(head_records(self.table.entries[index], plan.shape, plan.layout, rule))
        return np.concatenate(records)

    def prepared(self, layer: int, device: str) -> Any:
        """The layer's heads as a device's kernels take them, or None if they cannot."""
        if (layer, device) not in self._prepared:
            kernels, records, (plan, *_) = kernels_for(device), self.records(layer), self.groups[layer].values()
            self._prepared[layer, device] = (
                None if records is None else kernels and kernels.prepare(plan.shape, records)
            )
        return self._prepared[layer, device]


@lru_cache(maxsize=256)
def program_of(first_layer: int, plans: Plans) -> Program:
    return Program(first_layer, plans)


@cache
def kernels_for(device: str) -> Any:
    """A device's module, if it has one. Numba and Triton are slow to import."""
    if device == "cuda" and find_spec("triton"):
        try:
            return import_module("tieredkv.torch.triton.launch")
        except (AttributeError, ImportError, OSError, RuntimeError) as error:
            warnings.warn(f"Triton cannot be loaded, so the memory runs in PyTorch: {error}", stacklevel=1)
    return import_module("tieredkv.kernels.cpu.launch") if device == "cpu" else None
