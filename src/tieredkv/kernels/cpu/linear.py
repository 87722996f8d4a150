"""A linear layer for a few tokens. It reads each weight once, as it is stored, so it runs at the speed of memory."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from tieredkv.kernels.cpu import lanes, pool
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.lanes import LANES, fill, load, store_totals
from tieredkv.kernels.cpu.scratch import Floats, Scratch, empty, zeros
from tieredkv.kernels.cpu.storage import BFLOAT16, FLOAT32, FORMATS, Vectors, fetch, put

BLOCK = 4  # outputs, and tokens, that are summed together


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.linear`, for a weight on the CPU, and with no gradient. A token's result does not depend on the others."""
    (outputs, width), dtype = weight.shape, weight.dtype
    fits = inputs.is_cpu and inputs.dtype is dtype and inputs.shape[-1] == width and dtype in FORMATS
    if bias is not None:
        fits = fits and bias.is_cpu and (bias.dtype, bias.shape, bias.stride()) == (dtype, (outputs,), (1,))
    if not fits or outputs % BLOCK or width % LANES or not weight.is_contiguous():
        return F.linear(inputs, weight, bias)
    inputs = inputs.contiguous()
    out = inputs.new_empty((*inputs.shape[:-1], outputs))
    stripes = torch.get_num_threads()
    addresses = (inputs.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())
    sizes = (FORMATS[weight.dtype], inputs.numel() // width, outputs, width, stripes)
    pool.run(pool.task(multiply_stripe), stripes, addresses + sizes)
    return out


def multiply_stripe(arguments: int, stripe: int, scratch: Scratch) -> int:
    inputs, weights, bias, out, kind, tokens, outputs, width, stripes = carray(pointer(arguments), 9, np.int64)
    first, end = outputs // BLOCK * stripe // stripes * BLOCK, outputs // BLOCK * (stripe + 1) // stripes * BLOCK
    size, count = 4 if kind == FLOAT32 else 2, end - first
    wide, sums, offsets = empty(scratch, tokens, width), empty(scratch, tokens, count), zeros(scratch, 1, count)
    fetch(Vectors(inputs, 0, kind), 0, wide)
    mine = pointer(weights + first * width * size)
    if kind == FLOAT32:
        _multiply(sums, wide, carray(mine, count * width, np.float32))
    elif kind == BFLOAT16:
        _multiply(sums, wide, carray(mine, count * width, np.uint16))
    else:
        _multiply(sums, wide, carray(mine, count * width, np.int16))
    if bias:
        fetch(Vectors(bias, size, kind), first, offsets)
    for token in range(tokens):
        for i in range(count):
            sums[token, i] += offsets[0, i]
        put(Vectors(out + first * size, outputs * size, kind), token, sums[token])
    return 1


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
