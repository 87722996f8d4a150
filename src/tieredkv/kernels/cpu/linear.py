"""Linear layers and norms for a few tokens. A weight is read once, as it is stored, so they run at memory's speed."""

import struct
from array import array

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from tieredkv.kernels.cpu import lanes, pool
from tieredkv.kernels.cpu.jit import address_of, atomic_add, inner, pointer
from tieredkv.kernels.cpu.lanes import LANES, fill, load, store, store_totals
from tieredkv.kernels.cpu.storage import Vectors, fetch, put
from tieredkv.kernels.cpu.workspace import Floats, claim, clear, empty, matrix, reserve, wait_for
from tieredkv.memory.codecs import BFLOAT16, FLOAT32, FLOAT64, FLOATS

BLOCK = 4  # outputs, and tokens, that are summed together
STRIPES = 2  # for each thread, so that one that is held up costs less
STORE, ADD, GATE = range(3)  # out = result; out += result; out = silu(out) * result
_TAKEN, _FINISHED = 0, 8


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.linear`, for a weight on the CPU, and with no gradient. A token's result does not depend on the others."""
    if not (inputs.is_cpu and can_multiply(weight, bias, inputs.dtype, len(weight), inputs.shape[-1])):
        return F.linear(inputs, weight, bias)
    out = inputs.new_empty((*inputs.shape[:-1], len(weight)))
    pool.run([Product(inputs.contiguous(), weight, bias, out)])
    return out


def is_dense(tensor: Tensor, dtype: torch.dtype, *size: int) -> bool:
    return tensor.is_cpu and tensor.dtype is dtype and tensor.shape == size and tensor.is_contiguous()


def can_multiply(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, outputs: int, width: int) -> bool:
    fits = not (outputs % BLOCK or width % LANES) and FLOATS.get(dtype, FLOAT64) != FLOAT64
    return fits and is_dense(weight, dtype, outputs, width) and (bias is None or is_dense(bias, dtype, outputs))


class Product:
    """A task for the pool, on contiguous tensors that `can_multiply`. Each step is rounded, as in torch."""

    def __init__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, mode: int = STORE) -> None:
        outputs, width = weight.shape
        tokens, self._kept = inputs.numel() // width, (inputs, weight, bias, out)
        addresses = inputs.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
        self.arguments = array("q", (0, 0, *addresses, FLOATS[weight.dtype], tokens, outputs, width, mode))
        self.function, self.workspace_bytes = address_of(_run_product), 4 * (tokens + 4) * (width + outputs + 64)


class Norm:
    """A task for the pool: RMSNorm over the last dimension of contiguous tensors."""

    def __init__(self, inputs: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        (width,), (bits,), self._kept = (
            weight.shape,
            struct.unpack("q", struct.pack("d", epsilon)),
            (inputs, weight, out),
        )
        addresses = inputs.data_ptr(), weight.data_ptr(), out.data_ptr()
        self.arguments = array("q", (0, 0, *addresses, FLOATS[weight.dtype], inputs.numel() // width, width, bits))
        self.function, self.workspace_bytes = address_of(_run_norm), 8 * (width + 64)


def _run_norm(arguments: int, workspaces: int, thread: int, threads: int) -> int:
    inputs, weight, out, kind, rows, width = carray(pointer(arguments + 16), 6, np.int64)
    workspace, stride = claim(workspaces, thread), width * (4 if kind == FLOAT32 else 2)
    vector, gains, result = empty(workspace, 1, width), empty(workspace, 1, width), Vectors(out, stride, kind)
    row = atomic_add(arguments + _TAKEN, 1)
    while row < rows:
        fetch(Vectors(inputs, stride, kind), row, vector)
        fetch(Vectors(weight, stride, kind), 0, gains)
        squares = np.float32(0)
        for d in range(width):
            squares += vector[0, d] * vector[0, d]
        scale = np.float32(1 / np.sqrt(squares / width + carray(pointer(arguments + 64), 1, np.float64)[0]))
        for d in range(width):
            vector[0, d] *= scale
        _round(result, row, vector)
        for d in range(width):
            vector[0, d] *= gains[0, d]
        put(result, row, vector[0])
        atomic_add(arguments + _FINISHED, 1)
        row = atomic_add(arguments + _TAKEN, 1)
    wait_for(workspace, arguments + _FINISHED, rows)
    return 1


def _run_product(arguments: int, workspaces: int, thread: int, threads: int) -> int:
    inputs, weights, bias, out, kind, tokens, outputs, width, mode = carray(pointer(arguments + 16), 9, np.int64)
    workspace, size, stripes = claim(workspaces, thread), 4 if kind == FLOAT32 else 2, STRIPES * threads
    wide, all_sums = empty(workspace, tokens, width), reserve(workspace, tokens * outputs + LANES)
    offsets, old = reserve(workspace, outputs), reserve(workspace, outputs + LANES)
    fetch(Vectors(inputs, 0, kind), 0, wide)
    stripe = atomic_add(arguments + _TAKEN, 1)
    while stripe < stripes:
        first, end = outputs // BLOCK * stripe // stripes * BLOCK, outputs // BLOCK * (stripe + 1) // stripes * BLOCK
        count, mine = end - first, pointer(weights + first * width * size)
        sums, result = matrix(all_sums, tokens, count), Vectors(out + first * size, outputs * size, kind)
        if kind == FLOAT32:
            _multiply(sums, wide, carray(mine, count * width, np.float32))
        elif kind == BFLOAT16:
            _multiply(sums, wide, carray(mine, count * width, np.uint16))
        else:
            _multiply(sums, wide, carray(mine, count * width, np.int16))
        offset = clear(matrix(offsets, 1, count))
        if bias:
            fetch(Vectors(bias, size, kind), first, offset)
        for token in range(tokens):
            _combine(mode, result, token, sums[token : token + 1], offset, matrix(old, 1, count))
        atomic_add(arguments + _FINISHED, 1)
        stripe = atomic_add(arguments + _TAKEN, 1)
    wait_for(workspace, arguments + _FINISHED, stripes)
    return 1


@inner
def _combine(mode: int, out: Vectors, token: int, sums: Floats, bias: Floats, old: Floats) -> None:
    """`old` has room to run on to a whole vector."""
    for i in range(sums.size):
        sums[0, i] += bias[0, i]
    if mode != STORE:
        fetch(out, token, old)
        if mode == GATE:
            for i in range(0, old.size, LANES):
                negated = fill(0) - load(old, i)
                store(old, i, load(old, i) / (1 + lanes.exp(lanes.where_less(80, negated, 80, negated))))
            _round(out, token, old)
        _round(out, token, sums)
        for i in range(sums.size):
            sums[0, i] = sums[0, i] * old[0, i] if mode == GATE else sums[0, i] + old[0, i]
    put(out, token, sums[0])


@inner
def _round(place: Vectors, index: int, vector: Floats) -> None:
    put(place, index, vector[0])
    fetch(place, index, vector)


@inner
def _multiply(sums: Floats, inputs: Floats, weights: np.ndarray) -> None:
    (tokens, count), width = sums.shape, inputs.shape[1]
    alone = tokens % BLOCK if tokens % BLOCK < 3 else 0  # three take as long as a block
    for output in range(0, count, BLOCK):
        r0, r1, r2, r3 = output * width, (output + 1) * width, (output + 2) * width, (output + 3) * width
        for t0 in range(0, tokens - alone, BLOCK):
            t1, t2, t3 = t0 + 1, t0 + 2, min(t0 + 3, tokens - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = d0 = d1 = d2 = d3 = fill(0)
            for k in range(0, width, LANES):
                lanes.prefetch(weights, r0 + BLOCK * (2 * width + k), BLOCK)
                w0, w1 = load(weights, r0 + k), load(weights, r1 + k)
                w2, w3 = load(weights, r2 + k), load(weights, r3 + k)
                x = load(inputs, t0 * width + k)
                a0, a1, a2, a3 = a0 + w0 * x, a1 + w1 * x, a2 + w2 * x, a3 + w3 * x
                x = load(inputs, t1 * width + k)
                b0, b1, b2, b3 = b0 + w0 * x, b1 + w1 * x, b2 + w2 * x, b3 + w3 * x
                x = load(inputs, t2 * width + k)
                c0, c1, c2, c3 = c0 + w0 * x, c1 + w1 * x, c2 + w2 * x, c3 + w3 * x
                x = load(inputs, t3 * width + k)
                d0, d1, d2, d3 = d0 + w0 * x, d1 + w1 * x, d2 + w2 * x, d3 + w3 * x
            store_totals(sums, t0 * count + output, a0, a1, a2, a3)
            store_totals(sums, t1 * count + output, b0, b1, b2, b3)
            store_totals(sums, t2 * count + output, c0, c1, c2, c3)
            store_totals(sums, t3 * count + output, d0, d1, d2, d3)
        for token in range(tokens - alone, tokens):
            a0 = a1 = a2 = a3 = fill(0)
            for k in range(0, width, LANES):
                lanes.prefetch(weights, r0 + BLOCK * (2 * width + k), BLOCK)
                x = load(inputs, token * width + k)
                a0, a1 = a0 + load(weights, r0 + k) * x, a1 + load(weights, r1 + k) * x
                a2, a3 = a2 + load(weights, r2 + k) * x, a3 + load(weights, r3 + k) * x
            store_totals(sums, token * count + output, a0, a1, a2, a3)
