"""Stored vectors, reached by address, so that one compiled kernel serves every dtype."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

from tieredkv.kernels.cpu.halves import narrowed, widened
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.workspace import Floats
from tieredkv.memory.codecs import BFLOAT16, FLOAT32


class Vectors(NamedTuple):
    address: int | np.int64
    stride: int  # bytes from one vector to the next
    format: int


@intrinsic
def _from_float16(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widened(context, builder, args[0])

    return types.float32(types.uint16), generate


@intrinsic
def _to_float16(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return narrowed(context, builder, args[0])

    return types.uint16(types.float32), generate


@intrinsic
def from_bfloat16(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(args[0], word), word(16)), ir.FloatType())

    return types.float32(types.uint16), generate


@intrinsic
def to_bfloat16(typing: Any, value: Any) -> Any:
    """Rounds to nearest, ties to even, as torch does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        bits = builder.bitcast(args[0], word)
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, word(0x7FFF))), word(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, word(0x7FC0), rounded), ir.IntType(16))

    return types.uint16(types.float32), generate


@inner
def fetch(vectors: Vectors, first: int, out: Floats) -> None:
    """Fill `out` [count, width] from the vectors that start at `first`, which must lie side by side."""
    source = pointer(vectors.address + first * vectors.stride)
    flat = carray(pointer(out.ctypes.data), out.size, np.float32)
    floats, halves = carray(source, out.size, np.float32), carray(source, out.size, np.uint16)
    if vectors.format == FLOAT32:
        for i in range(len(flat)):
            flat[i] = floats[i]
    elif vectors.format == BFLOAT16:
        for i in range(len(flat)):
            flat[i] = from_bfloat16(halves[i])
    else:
        for i in range(len(flat)):
            flat[i] = _from_float16(halves[i])


@inner
def put(vectors: Vectors, index: int, vector: Floats) -> None:
    target = pointer(vectors.address + index * vectors.stride)
    floats, halves = carray(target, len(vector), np.float32), carray(target, len(vector), np.uint16)
    if vectors.format == FLOAT32:
        for i in range(len(vector)):
            floats[i] = vector[i]
    elif vectors.format == BFLOAT16:
        for i in range(len(vector)):
            halves[i] = to_bfloat16(vector[i])
    else:
        for i in range(len(vector)):
            halves[i] = _to_float16(vector[i])
