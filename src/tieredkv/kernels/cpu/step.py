"""The block step of one head, held to engine/reference.py."""

import numpy as np
from numba import carray, float32, float64, int64, types

from tieredkv.kernels.cpu.algebra import turn
from tieredkv.kernels.cpu.head import (
    AGE,
    BIAS,
    DEATHS,
    DESCRIPTION,
    Head,
    Layer,
    bank_used,
    exact_slot,
    free,
    occupied,
    open_head,
    open_layer,
)
from tieredkv.kernels.cpu.jit import Entry, inner, pointer
from tieredkv.kernels.cpu.lanes import LANES
from tieredkv.kernels.cpu.read_span import read_span
from tieredkv.kernels.cpu.read_token import TOGETHER, read_token
from tieredkv.kernels.cpu.scratch import Floats, Integers, Scratch, empty, release, zeros
from tieredkv.kernels.cpu.slots import open_tiers
from tieredkv.kernels.cpu.storage import Vectors, fetch, put
from tieredkv.state.slots import FREE

SPAN = 32  # the most tokens read at once
QUERIES, KEYS, VALUES, OUTPUT = range(4)
_CALL, _TENSOR, _JOB = 4, 4, 5  # the length of each section of a launch's table

_SIZES, _TABLES = [int64, int64, int64, float64, float64, types.boolean], [float32[::1], float32[:, :, ::1]]
_LAYER = types.NamedTuple([*_SIZES, *_TABLES, int64, int64, float64, float64, int64], Layer)
# After each span a policy's kernel gets the head's description, the span's position and its queries.
POLICY = Entry(_LAYER, int64[::1], int64, float32[:, ::1])
_call_policy = POLICY.call


def step_head(arguments: int, job: int, scratch: Scratch) -> int:
    """A job is a row, a range of its tokens, a head of the layer, and the head's description."""
    addresses = carray(pointer(arguments), 9, np.int64)
    columns_at, positions_at, phases_at, pin_phases_at, table = addresses[4:]
    scale, softcap = carray(pointer(table), 2, np.float64)
    rows, length = carray(pointer(table), _CALL, np.int64)[2:]
    tensors = addresses, carray(pointer(table + 8 * _CALL), (4, _TENSOR), np.int64)
    mine = table + 8 * (_CALL + 4 * _TENSOR + job * _JOB)
    row, done, total, index, description_at = carray(pointer(mine), _JOB, np.int64)
    start = carray(pointer(positions_at), (rows, length), np.int64)[row, 0]
    description = carray(pointer(description_at), DESCRIPTION, np.int64)
    layer = open_layer(description, scale, softcap, scratch)
    columns, size = carray(pointer(columns_at), (rows, length), np.int64), (rows, length, 2, len(layer.frequencies))
    phases, pin_phases = carray(pointer(phases_at), size, np.float32), carray(pointer(pin_phases_at), size, np.float32)

    head = open_head(description, layer.width)
    has_bank = head.stats.shape[1] > 0
    while done < total:
        release(scratch)
        position = start + done
        tokens = min(total - done, head.block - position % head.block if has_bank else SPAN)
        if position < head.pins:
            tokens = min(tokens, head.pins - position)
        end = done + tokens
        span = columns[row, done:end], phases[row, done:end], pin_phases[row, done:end]
        queries = _read_and_write(layer, head, tensors, row, index, position, span)
        closes = has_bank and (start + end) % head.block == 0
        if closes:
            _age(head, start + end)
        if has_bank and not _call_policy(layer.policy, (layer, description, position, queries)):
            return 0
        if closes:
            _finish_block(layer, head, start + end)
        done = end
    return 1


@inner
def _vectors(tensors: tuple[Integers, Integers], which: int, row: int, head: int) -> Vectors:
    kind, row_stride, head_stride, stride = tensors[1][which]
    return Vectors(tensors[0][which] + row * row_stride + head * head_stride, stride, kind)


@inner
def _read_and_write(
    layer: Layer,
    head: Head,
    tensors: tuple[Integers, Integers],
    row: int,
    index: int,
    position: int,
    span: tuple[Integers, Floats, Floats],
) -> Floats:
    """Read one span and store its keys and values. Returns its turned and scaled queries [tokens * group, width]."""
    columns, phases, pin_phases = span
    tokens, width, group = len(columns), layer.width, layer.group
    scratch, vector = layer.scratch, empty(layer.scratch, 1, width)
    queries, pin_queries = empty(scratch, tokens * group, width), empty(scratch, tokens * group, width)
    # The span is read as it will be stored, so that results do not depend on where calls end.
    staging = empty(scratch, 2 * tokens, width)
    keys = Vectors(np.int64(staging.ctypes.data), head.keys.stride, head.keys.format)
    values = Vectors(np.int64(staging[tokens:].ctypes.data), head.keys.stride, head.keys.format)
    for t, column in enumerate(columns):
        fetch(_vectors(tensors, KEYS, row, index), column, vector)
        if not len(layer.age_phases):
            turn(vector[0], phases[t], layer.interleaved)
        put(keys, t, vector[0])
        fetch(_vectors(tensors, VALUES, row, index), column, vector)
        put(values, t, vector[0])
        for g in range(group):
            lane = t * group + g
            fetch(_vectors(tensors, QUERIES, row, index * group + g), column, vector)
            for d in range(width):
                queries[lane, d] = pin_queries[lane, d] = vector[0, d] * np.float32(layer.scale)
            turn(queries[lane], phases[t], layer.interleaved)
            turn(pin_queries[lane], pin_phases[t], layer.interleaved)

    alone, out = tokens == 1 and width % LANES == 0, zeros(scratch, tokens * group, width)
    tiers = open_tiers(layer, head, position, tokens, (keys, values), TOGETHER if alone else 1)
    if alone:
        read_token(layer, head, tiers, queries, pin_queries, out)
    else:
        read_span(layer, head, tiers, queries, pin_queries, out)

    for t, column in enumerate(columns):
        for g in range(group):
            put(_vectors(tensors, OUTPUT, row, index * group + g), column, out[t * group + g])
        for staged, stored in ((keys, head.keys), (values, head.values)):
            fetch(staged, t, vector)
            put(stored, exact_slot(head, position + t), vector[0])
    staging[0, 0] = 0  # Numba frees an array after its last use by name, and it was reached by address
    return queries


@inner
def _age(head: Head, position: int) -> None:
    bias, age = head.stats[BIAS], head.stats[AGE]
    for slot in range(bank_used(head, position - 1)):
        age[slot] += head.block if bias[slot] > FREE / 2 else 0


@inner
def _finish_block(layer: Layer, head: Head, position: int) -> None:
    for slot in range(len(head.heat)):
        head.heat[slot] = 0
    if position + head.block > layer.window:
        for slot in range(bank_used(head, position)):
            if occupied(head, slot) and head.stats[AGE, slot] + head.block > layer.window:
                free(head, slot)
                head.events[DEATHS] += 1
