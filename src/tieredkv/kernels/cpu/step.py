"""The block step of one head, held to machine/reference.py, and the threads that run it for all heads."""

import numpy as np
from numba import float32, float64, int64, prange, types

from tieredkv.kernels.cpu.algebra import Floats, Integers, padded, turn, zeros
from tieredkv.kernels.cpu.head import AGE, BIAS, DEATHS, Head, Layer, bank_used, exact_slot, free, occupied, open_head
from tieredkv.kernels.cpu.jit import Entry, inner, take_turn, threaded
from tieredkv.kernels.cpu.read import read
from tieredkv.kernels.cpu.storage import Vectors, fetch, put
from tieredkv.memory.slots import FREE

SPAN = 32  # the most tokens read at once
QUERIES, KEYS, VALUES, OUTPUT = range(4)

_SIZES, _TABLES = [int64, int64, int64, float64, float64, types.boolean], [float32[::1], float32[:, :, ::1]]
_LAYER = types.NamedTuple([*_SIZES, *_TABLES, int64, int64, float64, float64], Layer)
_PHASES = float32[:, :, :, ::1]
STEP = Entry(_LAYER, int64[::1], int64[:, ::1], int64[:, ::1], _PHASES, _PHASES)
# After each span a policy's kernel gets the head's description, the span's position and its queries.
POLICY = Entry(_LAYER, int64[::1], int64, float32[:, ::1])
_call_step, _call_policy = STEP.call, POLICY.call


@threaded
def step_heads(
    step: int, layer: Layer, jobs: Integers, tensors: Integers, columns: Integers, phases: Floats, pin_phases: Floats
) -> int:
    """Returns how many jobs were finished. Heads differ in size, so each thread takes the next job when it is free."""
    finished, taken = 0, np.zeros(1, np.int64)
    for _ in prange(len(jobs)):
        job = take_turn(taken)
        while job < len(jobs):
            finished += _call_step(step, (layer, jobs[job], tensors, columns, phases, pin_phases))
            job = take_turn(taken)
    return finished


def step_head(
    layer: Layer, job: Integers, tensors: Integers, columns: Integers, phases: Floats, pin_phases: Floats
) -> int:
    """A job is a row, a head of the layer, the row's position, a range of its tokens, and the head's description."""
    row, index, start, done, total = job[:5]
    description = job[5:]
    head = open_head(description, layer.width)
    has_bank = head.stats.shape[1] > 0
    while done < total:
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
def _vectors(tensors: Integers, which: int, row: int, head: int) -> Vectors:
    address, kind, row_stride, head_stride, stride = tensors[which]
    return Vectors(address + row * row_stride + head * head_stride, stride, kind)


@inner
def _read_and_write(
    layer: Layer,
    head: Head,
    tensors: Integers,
    row: int,
    index: int,
    position: int,
    span: tuple[Integers, Floats, Floats],
) -> Floats:
    """Read one span and store its keys and values. Returns its turned and scaled queries [tokens * group, width]."""
    columns, phases, pin_phases = span
    tokens, width, group = len(columns), layer.width, layer.group
    queries, vector = zeros(tokens * group, width), zeros(1, width)
    across, pin_across = zeros(width, padded(tokens * group)), zeros(width, padded(tokens * group))
    # The span is read as it will be stored, so that results do not depend on where calls end.
    staging = zeros(2 * tokens, width)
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
                queries[lane, d] = vector[0, d] = vector[0, d] * np.float32(layer.scale)
            turn(queries[lane], phases[t], layer.interleaved)
            turn(vector[0], pin_phases[t], layer.interleaved)
            for d in range(width):
                across[d, lane], pin_across[d, lane] = queries[lane, d], vector[0, d]

    out = read(layer, head, position, tokens, (keys, values), across, pin_across)

    for t, column in enumerate(columns):
        for g in range(group):
            for d in range(width):
                vector[0, d] = out[d, t * group + g]
            put(_vectors(tensors, OUTPUT, row, index * group + g), column, vector[0])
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
