"""One head's state as the kernels see it, and the table of addresses that it is opened from."""

from typing import NamedTuple

import numpy as np
from numba import carray

from tieredkv.kernels.cpu.algebra import Floats, Integers
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.storage import FORMATS, Vectors, pointer
from tieredkv.memory.layout import EVENTS, LayerShape, Layout
from tieredkv.memory.slots import FREE
from tieredkv.memory.state import State

BIAS, AGE, HEAT, COUNT = range(4)  # rows of `stats`
BIRTHS, MERGES, NERODE_MERGES, DEATHS, REFUSALS = range(len(EVENTS))


class Layer(NamedTuple):
    """What all the heads of a call share."""

    width: int
    group: int
    window: int
    scale: float
    softcap: float
    interleaved: bool
    frequencies: Floats
    age_phases: Floats  # [ages, 2, pairs], turning back by each age; empty unless the layout re-indexes
    rule: np.ndarray  # the policy's numbers
    policy: int  # the address of its kernel, or 0
    beta: float  # a slot's score gains beta * (bias - leak_rate * (position % EPOCH))
    leak_rate: float


class Head(NamedTuple):
    pins: int
    ring: int
    block: int
    keys: Vectors
    values: Vectors
    bank_keys: Vectors
    bank_values: Vectors
    heat: Floats
    stats: Floats
    probes: Floats
    registers: Floats
    events: Integers


def describe(state: State, shape: LayerShape, layout: Layout) -> list[int]:
    """The description of any head of `state`, but for its first number, which is the head's index."""
    sizes = [layout.pins, layout.ring, layout.block, layout.bank, layout.slot_stats, layout.probes, layout.registers]
    storage = [state.keys.shape[1], state.heat.shape[1], shape.width * shape.dtype.itemsize, FORMATS[shape.dtype]]
    return sizes + storage + [tensor.data_ptr() for tensor in vars(state).values()]


@inner
def open_head(description: Integers, width: int) -> Head:
    head, pins, ring, block, bank, stats, probes, registers, exact, heat, stride, kind = description[:12]
    at = description[12:]
    events = len(EVENTS) if bank else 0
    return Head(
        pins,
        ring,
        block,
        Vectors(at[0] + head * exact * stride, stride, kind),
        Vectors(at[1] + head * exact * stride, stride, kind),
        Vectors(at[3] + head * bank * stride, stride, kind),
        Vectors(at[4] + head * bank * stride, stride, kind),
        carray(pointer(at[2] + 4 * head * heat), heat, np.float32),
        carray(pointer(at[5] + 4 * head * stats * bank), (stats, bank), np.float32),
        carray(pointer(at[6] + 4 * head * probes * width), (probes, width), np.float32),
        carray(pointer(at[7] + 4 * head * registers), registers, np.float32),
        carray(pointer(at[8] + 8 * head * events), events, np.int64),
    )


@inner
def exact_slot(head: Head, position: int) -> int:
    return position if position < head.pins else head.pins + (position - head.pins) % (head.ring + head.block)


@inner
def bank_used(head: Head, position: int) -> int:
    return min(head.stats.shape[1], max(0, position - position % head.block - head.ring - head.pins))


@inner
def occupied(head: Head, slot: int) -> bool:
    return head.stats[BIAS, slot] > FREE / 2


@inner
def free(head: Head, slot: int) -> None:
    head.stats[BIAS, slot] = FREE
    for stat in range(HEAT, len(head.stats)):
        head.stats[stat, slot] = 0
