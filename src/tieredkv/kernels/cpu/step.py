"""The block step of one head, held to machine/reference.py, and the threads that run it for all heads."""

from typing import Any

import numpy as np
from numba import prange
from numba.extending import overload

from tieredkv.kernels.cpu import fold
from tieredkv.kernels.cpu.algebra import Floats, Integers, padded, turn, zeros
from tieredkv.kernels.cpu.head import AGE, DEATHS, Head, Layer, bank_used, exact_slot, free, occupied, open_head
from tieredkv.kernels.cpu.jit import inner, threaded
from tieredkv.kernels.cpu.read import read
from tieredkv.kernels.cpu.storage import Vectors, fetch, put
from tieredkv.kernels.rules import FoldRule

SPAN = 32  # the most tokens read at once
QUERIES, KEYS, VALUES, OUTPUT = range(4)
_KERNELS: dict[type, Any] = {FoldRule: fold}


def _by_rule(name: str, default: Any) -> Any:
    """A function that is, at compile time, the kernel `name` of its first argument's rule."""

    def chosen(*args: Any) -> None:
        raise NotImplementedError

    @overload(chosen)
    def choose(*args):  # type: ignore[no-untyped-def]  # Numba wants the two signatures alike
        function = getattr(_KERNELS.get(args[0].instance_class), name, None)
        return (lambda *args: function(*args)) if function else (lambda *args: default)

    return chosen


_observe = _by_rule("observe", None)
_absorb = _by_rule("absorb", None)
_bias_terms = _by_rule("bias_terms", (1.0, 0.0))


@threaded
def step(
    rule: Any, layer: Layer, jobs: Integers, tensors: Integers, columns: Integers, phases: Floats, pin_phases: Floats
) -> None:
    """A job is (row, head of the layer, head of the state, position, tokens, then the state's description)."""
    for job in prange(len(jobs)):
        _step_head(rule, layer, jobs[job], tensors, columns, phases, pin_phases)


@inner
def _step_head(
    rule: Any, layer: Layer, job: Integers, tensors: Integers, columns: Integers, phases: Floats, pin_phases: Floats
) -> None:
    row, index, own_index, start, total = job[:5]
    head = open_head(job[5:], own_index, layer.width)
    has_bank, done = head.stats.shape[1] > 0, 0
    while done < total:
        position = start + done
        tokens = min(total - done, head.block - position % head.block if has_bank else SPAN)
        if position < head.pins:
            tokens = min(tokens, head.pins - position)
        end = done + tokens
        span = columns[row, done:end], phases[row, done:end], pin_phases[row, done:end]
        queries = _read_and_write(layer, head, tensors, row, index, position, span, _bias_terms(rule, position))
        _observe(rule, layer, head, position, queries)
        done = end
        if has_bank and (start + done) % head.block == 0:
            _age(head, start + done)
            _absorb(rule, layer, head, start + done)
            _finish_block(layer, head, start + done)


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
    bias_terms: tuple[float, float],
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

    out = read(layer, head, position, tokens, (keys, values), across, pin_across, bias_terms)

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
    for slot in range(bank_used(head, position - 1)):
        if occupied(head, slot):
            head.stats[AGE, slot] += head.block


@inner
def _finish_block(layer: Layer, head: Head, position: int) -> None:
    for slot in range(len(head.heat)):
        head.heat[slot] = 0
    if position + head.block > layer.window:
        for slot in range(bank_used(head, position)):
            if occupied(head, slot) and head.stats[AGE, slot] + head.block > layer.window:
                free(head, slot)
                head.events[DEATHS] += 1
