"""The few operations that Triton's interpreter lacks or gets wrong, and so spells differently from a GPU."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 rounded to the nearest `dtype`, ties to even, as torch does."""
    if INTERPRETED and dtype == tl.bfloat16:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` + a @ b in float32. Plain tf32, the default, would keep only 10 bits of float32 operands."""
    if INTERPRETED or a.dtype == tl.float32:  # it would multiply bfloat16 as integers
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    else:
        result = tl.dot(a, b, total)
    return result


@triton.jit
def cos_sin(angle: tl.tensor) -> tuple:
    """For angles within ±π, where the GPU's own instructions are good to 1e-6."""
    if INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    return cos, sin
