"""A tile of vectors, held as two halves so that a rotation or a byte of 4-bit codes pairs lane with lane."""

from typing import NamedTuple

import triton
import triton.language as tl

from tieredkv.torch.triton.arithmetic import narrow


class Halves(NamedTuple):
    """The dimension that each lane holds, and whether it holds any: all [1, lanes]."""

    x: tl.tensor
    y: tl.tensor
    has_x: tl.tensor
    has_y: tl.tensor


@triton.jit
def halves(f: tl.constexpr, paired: tl.constexpr) -> Halves:
    """The first half and the second, or if `paired`, the two dimensions of each rotation and then the rest."""
    lane = tl.arange(0, f.half)[None, :]
    middle: tl.constexpr = (f.width + 1) // 2
    if paired and f.interleaved:
        x, y = 2 * lane, 2 * lane + 1
    elif paired and f.pairs > 0 and 2 * f.pairs < f.width:
        x, y = tl.where(lane < f.pairs, lane, lane + f.pairs), tl.where(lane < f.pairs, lane + f.pairs, lane + middle)
    else:
        x, y = lane, lane + middle
    return Halves(x, y, lane < middle, lane < f.width - middle)


@triton.jit
def load(starts: tl.tensor, present: tl.tensor, dims: Halves) -> tuple:
    """The halves of the vectors at `starts` [count], in their own type. What is absent is zero."""
    starts, present = starts[:, None], present[:, None]
    return tl.load(starts + dims.x, present & dims.has_x, 0.0), tl.load(starts + dims.y, present & dims.has_y, 0.0)


@triton.jit
def store(starts: tl.tensor, present: tl.tensor, dims: Halves, x: tl.tensor, y: tl.tensor) -> None:
    starts, present = starts[:, None], present[:, None]
    tl.store(starts + dims.x, narrow(x, starts.dtype.element_ty), present & dims.has_x)
    tl.store(starts + dims.y, narrow(y, starts.dtype.element_ty), present & dims.has_y)
