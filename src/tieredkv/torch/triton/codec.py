"""Bank vectors, in the formats of torch/codecs.py. A `codec` is a format's id, or 0 for the model's own type."""

import triton
import triton.language as tl

from tieredkv.memory import formats
from tieredkv.torch.triton.arithmetic import narrow
from tieredkv.torch.triton.vectors import Halves, halves, load, store

FORMATS = {0, formats.INT8, formats.INT4}  # any other runs on the reference
INT8, INT4 = tl.constexpr(formats.INT8), tl.constexpr(formats.INT4)
SCALE_BYTES, LEAST_SCALE = tl.constexpr(formats.SCALE_BYTES), tl.constexpr(formats.LEAST_SCALE)


@triton.jit
def load_one(start: tl.tensor, dims: Halves) -> tuple:
    x, y = tl.load(start + dims.x, dims.has_x, 0.0), tl.load(start + dims.y, dims.has_y, 0.0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def load_ranges(ranges: tl.tensor, dims: Halves, codec: tl.constexpr, f: tl.constexpr) -> tuple:
    """The halves of the centre, then those of the spread. A bank that is not quantised has none to use."""
    if codec:
        centre_x, centre_y = load_one(ranges, dims)
        spread_x, spread_y = load_one(ranges + f.width, dims)
    else:
        centre_x, centre_y, spread_x, spread_y = 0.0, 0.0, 1.0, 1.0
    return centre_x, centre_y, spread_x, spread_y


@triton.jit
def load_standard(
    starts: tl.tensor, present: tl.tensor, dims: Halves, codec: tl.constexpr, paired: tl.constexpr, f: tl.constexpr
) -> tuple:
    """A bank's vectors in float32, still standardised if they are quantised."""
    if codec:
        # The scale is read in bytes: at an odd stride it is not aligned.
        low, high = tl.load(starts, present, 0).to(tl.uint32), tl.load(starts + 1, present, 0).to(tl.uint32)
        scale = (low << 16 | high << 24).to(tl.float32, bitcast=True)[:, None]
        codes, present = starts[:, None] + SCALE_BYTES, present[:, None]
        middle: tl.constexpr = (f.width + 1) // 2
        if codec == INT8:
            x, y = tl.load(codes + dims.x, present & dims.has_x, 0), tl.load(codes + dims.y, present & dims.has_y, 0)
        elif paired and (f.interleaved or 2 * f.pairs < f.width):
            x = tl.load(codes + dims.x % middle, present & dims.has_x, 0) >> (dims.x // middle % 2 * 4).to(tl.uint8)
            y = tl.load(codes + dims.y % middle, present & dims.has_y, 0) >> (dims.y // middle % 2 * 4).to(tl.uint8)
            x, y = x & 15, y & 15
        else:
            both = tl.load(codes + dims.x, present & dims.has_x, 0).to(tl.uint32)
            x, y = both & 15, both >> 4
        # A scale has 8 significant bits, so neither product is rounded.
        shift = scale * (-256 - (255 if codec == INT8 else 15) / 2)
        x, y = _plus_256(x) * scale + shift, _plus_256(y) * scale + shift
    else:
        x, y = load(starts, present, dims)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def _plus_256(codes: tl.tensor) -> tl.tensor:
    """Codes laid into the mantissa of 256.0. A conversion would queue for the unit that also takes sines."""
    return ((codes.to(tl.uint32) << 15) + 0x43800000).to(tl.float32, bitcast=True)


@triton.jit
def restore(x: tl.tensor, y: tl.tensor, ranges: tl.tuple, codec: tl.constexpr) -> tuple:
    """From standardised vectors to real ones. Lanes that hold no dimension come out zero."""
    if codec:
        x, y = ranges[0] + ranges[2] * x, ranges[1] + ranges[3] * y
    return x, y


@triton.jit
def encode(
    starts: tl.tensor, present: tl.tensor, sources: tl.tensor, ranges: tl.tensor, codec: tl.constexpr, f: tl.constexpr
) -> None:
    """Store the float32 vectors at `sources` in a bank."""
    dims = halves(f, False)
    x, y = load(sources, present, dims)
    if codec:
        top: tl.constexpr = 255 if codec == INT8 else 15
        centre_x, centre_y, spread_x, spread_y = load_ranges(ranges, dims, codec, f)
        x = tl.div_rn(x - centre_x, tl.where(dims.has_x, spread_x, 1.0))
        y = tl.div_rn(y - centre_y, tl.where(dims.has_y, spread_y, 1.0))
        largest = tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1)
        # A maximum drops a NaN. The sum brings it back, so that a spoilt state can be told.
        scale = tl.maximum(tl.div_rn(largest, top / 2), LEAST_SCALE) + tl.sum((x + y) * 0.0, 1)
        scale = narrow(scale, tl.bfloat16)
        word = scale.to(tl.uint16, bitcast=True)
        tl.store(starts, word.to(tl.uint8), present)
        tl.store(starts + 1, (word >> 8).to(tl.uint8), present)
        scale, codes, present = scale.to(tl.float32)[:, None], starts[:, None] + SCALE_BYTES, present[:, None]
        of_x, of_y = _code(x, scale, top), _code(y, scale, top)
        if codec == INT8:
            tl.store(codes + dims.x, of_x, present & dims.has_x)
            tl.store(codes + dims.y, of_y, present & dims.has_y)
        else:
            tl.store(codes + dims.x, of_x | tl.where(dims.has_y, of_y << 4, 0), present & dims.has_x)
    else:
        store(starts, present, dims, x, y)


@triton.jit
def _code(standard: tl.tensor, scale: tl.tensor, top: tl.constexpr) -> tl.tensor:
    level = tl.div_rn(standard, scale) + top / 2
    level = tl.where(level > 0, tl.minimum(level, top), 0.0)
    return (level + 8388608.0).to(tl.uint32, bitcast=True).to(tl.uint8)  # adding 2**23 rounds, ties to even
