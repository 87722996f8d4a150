"""A SIMD vector of float32 for Numba, whose own vectoriser cannot keep a block of a product in registers.

Loads and stores take a flat index into a C-contiguous array, and check no bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from tieredkv.kernels.cpu.halves import widened

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = Lanes()


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _constant(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * LANES)


def _spread(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(_INTEGERS, None))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == _LANES else _spread(builder, context.cast(builder, value, kind, types.float32))


def _element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), args)


@intrinsic
def fill(typing: Any, value: Any) -> Any:
    return _LANES(value), lambda context, builder, _, args: _as_lanes(context, builder, args[0], value)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """An array of uint16 holds bfloat16, and one of int16 holds float16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def stored(element: Any) -> Any:
            kind = ir.VectorType(element, LANES).as_pointer()
            return builder.load(builder.bitcast(_element(context, builder, signature, args), kind), align=2)

        if array.dtype == types.uint16:
            words = builder.zext(stored(ir.IntType(16)), _INTEGERS)
            return builder.bitcast(builder.shl(words, ir.Constant(_INTEGERS, [16] * LANES)), _FLOATS)
        if array.dtype == types.int16:
            return widened(context, builder, stored(ir.IntType(16)))
        return stored(ir.FloatType())

    return _LANES(array, types.intp), generate


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, array: Any, index: Any, vectors: Any) -> Any:
    """Start to bring a constant number of `vectors` into the cache. An address past the array does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, word = builder.bitcast(_element(context, builder, signature, args), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [start.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, vectors.literal_value * LANES * array.dtype.bitwidth // 8, 64):
            builder.call(function, [builder.gep(start, [word(offset)]), word(0), word(2), word(1)])

    return types.none(array, types.intp, vectors), generate


@intrinsic
def codes(typing: Any, address: Any, shift: Any, mask: Any) -> Any:
    """`byte >> shift & mask` for each of the bytes at `address`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.inttoptr(args[0], ir.VectorType(ir.IntType(8), LANES).as_pointer())
        shifts, masks = (_spread(builder, builder.trunc(arg, ir.IntType(32))) for arg in args[1:])
        words = builder.zext(builder.load(stored, align=1), _INTEGERS)
        return builder.sitofp(builder.and_(builder.lshr(words, shifts), masks), _FLOATS)

    return _LANES(types.int64, types.int64, types.int64), generate


@intrinsic
def nibbles(typing: Any, address: Any) -> Any:
    """The low and the high halves of the bytes at `address`, each less 7.5."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.inttoptr(args[0], ir.VectorType(ir.IntType(8), LANES).as_pointer())
        low = builder.zext(builder.load(stored, align=1), _INTEGERS)
        high = builder.lshr(low, ir.Constant(_INTEGERS, [4] * LANES))
        if (
            LANES == 16 and "+avx512f" in context.codegen().magic_tuple()[2]
        ):  # one instruction, which looks at four bits of each lane
            levels, kind = (
                ir.Constant(_FLOATS, [code - 7.5 for code in range(16)]),
                ir.FunctionType(_FLOATS, [_FLOATS, _INTEGERS]),
            )
            look_up = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.permvar.sf.512")
            halves = [builder.call(look_up, [levels, each]) for each in (low, high)]
        else:
            low = builder.and_(low, ir.Constant(_INTEGERS, [15] * LANES))
            halves = [builder.fsub(builder.sitofp(each, _FLOATS), _constant(7.5)) for each in (low, high)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_LANES, 2)(types.int64), generate


@intrinsic
def scale_at(typing: Any, address: Any) -> Any:
    """The bfloat16 at `address`, in every lane. It reads the next two bytes too, which saves an instruction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.load(builder.inttoptr(args[0], ir.IntType(32).as_pointer()), align=1)
        return builder.bitcast(builder.shl(_spread(builder, word), ir.Constant(_INTEGERS, [16] * LANES)), _FLOATS)

    return _LANES(types.int64), generate


@intrinsic
def broadcast(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(builder, builder.load(_element(context, builder, signature, args)))

    return _LANES(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = builder.bitcast(_element(context, builder, signature, args), _FLOATS.as_pointer())
        builder.store(args[2], target, align=4)

    return types.none(array, types.intp, _LANES), generate


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = _call(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0.0), args[0])
        result.fastmath.add("reassoc")
        return result

    return types.float32(_LANES), generate


@intrinsic
def store_totals(typing: Any, array: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Store the totals of four vectors side by side, in about half the time of four calls of `total`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def add_halves(left: Any, right: Any, run: int) -> Any:
            """Of each run of this many lanes, in the two vectors end to end."""
            low = [lane for lane in range(left.type.count * (1 if left is right else 2)) if lane % run < run // 2]
            kind = ir.VectorType(ir.IntType(32), len(low))
            masks = (ir.Constant(kind, [lane + shift for lane in low]) for shift in (0, run // 2))
            return builder.fadd(*(builder.shuffle_vector(left, right, mask) for mask in masks))

        sums = add_halves(add_halves(args[2], args[3], LANES), add_halves(args[4], args[5], LANES), LANES // 2)
        while sums.type.count > 4:
            sums = add_halves(sums, sums, sums.type.count // 4)
        target = builder.bitcast(_element(context, builder, signature, args), sums.type.as_pointer())
        builder.store(sums, target, align=4)

    return types.none(array, types.intp, *[_LANES] * 4), generate


@intrinsic
def greatest(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "vector.reduce.fmax", ir.FloatType(), args[0])

    return types.float32(_LANES), generate


@intrinsic
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, x, y = (_as_lanes(context, builder, arg, kind) for arg, kind in zip(args, signature.args, strict=True))
        return builder.select(builder.fcmp_ordered("<", a, b), x, y)

    return _LANES(left, right, then, otherwise), generate


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """Good to float32 rounding up to 80. Below -60 it is zero, since subnormal numbers are slow."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        power = builder.fmul(args[0], _constant(1 / math.log(2)))
        whole = _call(builder, "rint", _FLOATS, power)
        fraction, series = builder.fsub(power, whole), _constant(0.0)
        for degree in range(6, -1, -1):
            term = _constant(math.log(2) ** degree / math.factorial(degree))
            series = _call(builder, "fmuladd", _FLOATS, series, fraction, term)
        # Adding 2**23 leaves the biased exponent in the low bits.
        bits = builder.bitcast(builder.fadd(whole, _constant(2.0**23 + 127)), _INTEGERS)
        scale = builder.bitcast(builder.shl(bits, ir.Constant(_INTEGERS, [23] * LANES)), _FLOATS)
        negligible = builder.fcmp_ordered("<", args[0], _constant(-60.0))
        return builder.select(negligible, _constant(0.0), builder.fmul(series, scale))

    return _LANES(_LANES), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = _as_lanes(context, builder, args[0], left), _as_lanes(context, builder, args[1], right)
            return getattr(builder, instruction)(*operands, flags=["contract"])

        return _LANES(left, right), generate

    @overload(operation)
    def on_lanes(left, right):  # type: ignore[no-untyped-def]  # Numba wants the two signatures alike
        return (lambda left, right: apply(left, right)) if _LANES in (left, right) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
