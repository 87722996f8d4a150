"""The part of a memory that one worker holds: the layers of its pipeline stage, and the heads of its tensor rank.

Each head keeps the size and the rule that it has on one device, so the division changes no result. But where
ranks outnumber the KV heads, each copy of a head folds by the queries of its own rank alone.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from tieredkv.errors import SpecError
from tieredkv.memory.layout import UNLIMITED, LayerShape
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.base import Plan, Plans
from tieredkv.memory.policies.window import SINKS
from tieredkv.memory.program import Program, program_of
from tieredkv.memory.row import Row
from tieredkv.runtimes.vllm.blueprint import Blueprint

PAGE_ALIGNMENT = 256  # bytes, as the device's allocator would give an arena
SLACK = 2  # tokens. Banks have whole slots, so a memory's size varies by about this much with its pins


class Place(NamedTuple):
    """Where a worker is in the model."""

    layers: range
    rank: int = 0
    ranks: int = 1

    def heads(self, shape: LayerShape) -> range:
        """As vLLM divides the weights: a run of the KV heads, or with fewer heads than ranks a copy of one."""
        first = self.rank * shape.heads // self.ranks
        return range(first, first + max(1, shape.heads // self.ranks))


class Part:
    def __init__(self, memory: Memory, place: Place) -> None:
        self.shapes = tuple(_shape(memory.shapes[layer], place) for layer in place.layers)
        self.plans: Plans = tuple(_plans(memory.plans[layer], memory.shapes[layer], place) for layer in place.layers)
        plans = [plan for layer in self.plans for plan in layer]
        self.nbytes = max(sum(plan.after(at).layout.nbytes(plan.shape) for plan in plans) for at in (0, UNLIMITED))

    @cached_property
    def opening(self) -> Program:
        """A row's layout before its one repack."""
        return program_of(0, self.plans)

    @cached_property
    def packed(self) -> Program:
        """Its layout after that."""
        return program_of(0, Row(self.plans).plans_after(UNLIMITED))


class Parts:
    """A worker's Part for each length of instructions, and the one size of page that holds any of them.

    Every worker works this out from the same blueprint and the places of all, so all come to the same numbers.
    """

    def __init__(self, blueprint: Blueprint, places: Sequence[Place], own: Place) -> None:
        self._blueprint, self._places, self._own = blueprint, places, own
        shapes = blueprint.architecture.shapes
        slack = SLACK * sum(shape.token_bytes for shape in shapes)
        self._most_bytes = blueprint.most_bytes + slack
        self.most_pins = bisect_left(range(1, shapes[0].trained_length + 1), True, key=self._is_too_many)
        self.reserve = min(blueprint.reserve or 0, self.most_pins)
        # Between these numbers of pins a part's size rises or falls evenly. The first few can change a sliding layer.
        counts = {0, min(SINKS + 1, self.most_pins), self.reserve, self.most_pins}
        extremes = [blueprint.memory(pins) for pins in sorted(counts)]
        self.extremes = [Part(memory, own) for memory in extremes]
        self.page_bytes = -(-(max(map(self._largest_part, extremes)) + slack) // PAGE_ALIGNMENT) * PAGE_ALIGNMENT
        self._pinning = lru_cache(maxsize=256)(self._part_pinning)

    def part_for(self, instruction_tokens: int) -> Part:
        """Instructions that must be cut anyway leave half of the memory to the conversation."""
        return self._pinning(instruction_tokens if instruction_tokens <= self.most_pins else self.most_pins // 2)

    def _part_pinning(self, pins: int) -> Part:
        memory = self._blueprint.memory(pins)
        while self._largest_part(memory) > self.page_bytes:  # `heads=retrieval` can load one worker unevenly
            pins = pins * 15 // 16
            memory = self._blueprint.memory(pins)
        return Part(memory, self._own)

    def _largest_part(self, memory: Memory) -> int:
        return max(Part(memory, place).nbytes for place in self._places)

    def _is_too_many(self, pins: int) -> bool:
        """A rule may refuse them, have no pins at all, or grow by them as `kmeans` does."""
        try:
            memory = self._blueprint.memory(pins)
        except SpecError:
            return True
        return memory.pins < pins or memory.row_bytes > self._most_bytes


def _shape(shape: LayerShape, place: Place) -> LayerShape:
    heads = len(place.heads(shape))
    return replace(shape, heads=heads, group=shape.heads * shape.group // place.ranks // heads)


def _plans(plans: tuple[Plan, ...], shape: LayerShape, place: Place) -> tuple[Plan, ...]:
    own, group = place.heads(shape), _shape(shape, place).group

    def cut(plan: Plan) -> Plan:
        heads = tuple(head - own.start for head in plan.heads if head in own)
        part, packed = replace(plan.shape, heads=len(heads), group=group), plan.packed and cut(plan.packed)
        return replace(plan, shape=part, heads=heads, packed=packed, origin=(place.layers.start, own.start))

    held = (cut(plan) for plan in plans if any(head in own for head in plan.heads))
    return tuple(sorted(held, key=lambda plan: plan.heads))
