"""float16 to float32 and back, as LLVM instructions for one number or a vector.

Where the processor has no instruction for it, LLVM calls a library function that Numba does not link, and the process
ends. There it is done in integers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

_SHIFT = 13  # between the two mantissas
_REBIAS = (127 - 15) << 23
_INFINITY, _NAN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400  # of float16
_WIDE_INFINITY, _WIDE_HALF = 0x7F800000, 0x3F000000


def widened(context: Any, builder: Any, bits: Any) -> Any:
    """The float32 value of a float16's `bits`."""
    words, floats = _like(bits, ir.IntType(32)), _like(bits, ir.FloatType())
    if _is_native(context):
        return builder.fpext(builder.bitcast(bits, _like(bits, ir.HalfType())), floats)
    word, wide = _constants(words), builder.zext(bits, words)
    size, sign = builder.and_(wide, word(0x7FFF)), builder.shl(builder.and_(wide, word(0x8000)), word(16))
    moved = builder.shl(size, word(_SHIFT))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, floats), _constants(floats)(2.0**-24)), words)
    is_tiny, is_finite = (builder.icmp_unsigned("<", size, word(edge)) for edge in (_LEAST_NORMAL, _INFINITY))
    finite = builder.select(is_tiny, tiny, builder.add(moved, word(_REBIAS)))
    result = builder.select(is_finite, finite, builder.or_(moved, word(_WIDE_INFINITY)))
    return builder.bitcast(builder.or_(result, sign), floats)


def narrowed(context: Any, builder: Any, value: Any) -> Any:
    """The bits of the float16 nearest to one float32, ties to even."""
    if _is_native(context):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
    word = ir.IntType(32)
    bits = builder.bitcast(value, word)
    size, sign = builder.and_(bits, word(0x7FFFFFFF)), builder.and_(builder.lshr(bits, word(16)), word(0x8000))
    odd = builder.and_(builder.lshr(size, word(_SHIFT)), word(1))
    normal = builder.lshr(builder.add(builder.add(size, odd), word(0xFFF - _REBIAS)), word(_SHIFT))
    normal = builder.select(builder.icmp_unsigned("<", normal, word(_INFINITY)), normal, word(_INFINITY))
    # The last bit of 0.5 is worth the least float16, so adding it does the rounding.
    lifted = builder.fadd(builder.bitcast(size, ir.FloatType()), ir.FloatType()(0.5))
    tiny = builder.sub(builder.bitcast(lifted, word), word(_WIDE_HALF))
    result = builder.select(builder.icmp_unsigned("<", size, word(_REBIAS + (_LEAST_NORMAL << _SHIFT))), tiny, normal)
    result = builder.select(builder.icmp_unsigned(">", size, word(_WIDE_INFINITY)), word(_NAN), result)
    return builder.trunc(builder.or_(result, sign), ir.IntType(16))


def _is_native(context: Any) -> bool:
    """Of the processor that Numba compiles for, which its settings can make an older one than this."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _constants(kind: Any) -> Callable[[float], Any]:
    return lambda number: ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)
