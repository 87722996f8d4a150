"""One head's state as the kernels see it, and the table of addresses that it is opened from."""

from typing import NamedTuple

import numpy as np
from numba import carray

from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.scratch import Floats, Integers, Scratch, zeros
from tieredkv.kernels.cpu.storage import CODE_FORMATS, FORMATS, Vectors, fetch
from tieredkv.state.call import Span
from tieredkv.state.layout import EVENTS
from tieredkv.state.quantise import packed_bytes
from tieredkv.state.slots import FREE

BIAS, AGE, HEAT, COUNT = range(4)  # rows of `stats`
BIRTHS, MERGES, NERODE_MERGES, DEATHS, REFUSALS = range(len(EVENTS))


class Layer(NamedTuple):
    """What a head's kernels need beside its state."""

    width: int
    group: int
    window: int
    scale: float
    softcap: float
    interleaved: bool
    frequencies: Floats
    age_phases: Floats  # see ageing.py; empty unless the layout re-indexes
    oldest: int  # the greatest age that a key is turned by
    policy: int  # the address of its kernel, or 0
    beta: float  # a slot's score gains beta * (bias - leak_rate * (position % EPOCH))
    leak_rate: float
    scratch: Scratch


class Head(NamedTuple):
    pins: int
    ring: int
    block: int
    pins_held_from: int
    pins_held_at: int
    keys: Vectors
    values: Vectors
    bank_keys: Vectors
    bank_values: Vectors
    heat: Floats
    stats: Floats
    probes: Floats
    registers: Floats
    events: Integers
    ranges: Vectors


# Where each section of a description starts. The first two hold floats.
_RULE, _READ, _LAYER, _HEAD, JOURNAL, DESCRIPTION = 0, 8, 10, 20, 48, 49


def describe_heads(span: Span, frequencies: Floats, age_phases: Floats, policy: int) -> Integers:
    """[heads, DESCRIPTION]. It holds the addresses of the span's state and of the two tables."""
    rule, shape, layout, _, state = span[:5]
    table = np.zeros((shape.heads, DESCRIPTION), np.int64)
    table.view(np.float64)[:, _RULE : _RULE + len(rule)] = rule
    table.view(np.float64)[:, _READ:_LAYER] = getattr(rule, "beta", 1.0), getattr(rule, "leak_rate", 0.0)
    layer = [shape.width, shape.group, shape.window, shape.rotary.interleaved, layout.oldest(shape), policy]
    tables = [frequencies.ctypes.data, len(frequencies), age_phases.ctypes.data, len(age_phases)]
    table[:, _LAYER:_HEAD] = layer + tables

    sizes = [layout.pins, layout.ring, layout.block, layout.pins_held_from, layout.pins_held_at, layout.bank]
    sizes += [layout.slot_stats, layout.probes, layout.registers, layout.recent * layout.tracks_heat]
    plain = [shape.width * shape.dtype.itemsize, FORMATS[shape.dtype]]
    for bits in (0, layout.key_bits, layout.value_bits):
        sizes += [packed_bytes(shape.width, bits), CODE_FORMATS[bits]] if bits else plain
    table[:, _HEAD] = range(shape.heads)
    addresses = [tensor.data_ptr() for tensor in vars(state).values()]
    table[:, _HEAD + 1 : JOURNAL] = [*sizes, state.keys.shape[1], *addresses]
    if span.journal is not None:
        table[:, JOURNAL] = [each.data_ptr() for each in span.journal]
    return table


@inner
def rule_numbers(description: Integers) -> np.ndarray:
    return description[_RULE:_READ].view(np.float64)


@inner
def open_layer(description: Integers, scale: float, softcap: float, scratch: Scratch) -> Layer:
    beta, leak_rate = description[_READ:_LAYER].view(np.float64)
    width, group, window, interleaved, oldest, policy, at, pairs, phases_at, ages = description[_LAYER:_HEAD]
    frequencies = carray(pointer(at), pairs, np.float32)
    age_phases = carray(pointer(phases_at), (ages, 2, pairs), np.float32)
    sizes, turning = (width, group, window, scale, softcap), (interleaved != 0, frequencies, age_phases, oldest)
    return Layer(*sizes, *turning, policy, beta, leak_rate, scratch)


@inner
def open_head(description: Integers, width: int) -> Head:
    head, sizes = description[_HEAD], description[_HEAD + 1 :]
    pins, ring, block, pins_held_from, pins_held_at, bank, stats, probes, registers, heat = sizes[:10]
    stride, kind, key_stride, key_kind, value_stride, value_kind, exact = sizes[10:17]
    at = sizes[17:]
    events = len(EVENTS) if bank else 0
    return Head(
        pins,
        ring,
        block,
        pins_held_from,
        pins_held_at,
        Vectors(at[0] + head * exact * stride, stride, kind),
        Vectors(at[1] + head * exact * stride, stride, kind),
        Vectors(at[3] + head * bank * key_stride, key_stride, key_kind),
        Vectors(at[4] + head * bank * value_stride, value_stride, value_kind),
        carray(pointer(at[2] + 4 * head * heat), heat, np.float32),
        carray(pointer(at[5] + 4 * head * stats * bank), (stats, bank), np.float32),
        carray(pointer(at[6] + 4 * head * probes * width), (probes, width), np.float32),
        carray(pointer(at[7] + 4 * head * registers), registers, np.float32),
        carray(pointer(at[8] + 8 * head * events), events, np.int64),
        Vectors(at[9] + head * 4 * stride, stride, kind),
    )


@inner
def open_ranges(layer: Layer, head: Head) -> tuple[Floats, Floats]:
    """What codec.py needs for the bank's keys, and for its values."""
    ranges = zeros(layer.scratch, 4, layer.width)
    if head.bank_keys.format != head.keys.format:
        fetch(head.ranges, 0, ranges)
    return ranges[:2], ranges[2:]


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
