"""Choosing the smallest. The order is one of integers, so even among NaNs the choices are distinct slots that exist."""

import triton
import triton.language as tl

LAST = tl.constexpr(2**63 - 1)  # after every key


@triton.jit
def order_key(number: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Sorts as `number` does, and among equals as `index`, which is its low half."""
    bits = number.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 32 | index.to(tl.int64)


@triton.jit
def smallest(
    numbers: tl.tensor, count: tl.tensor, wanted: tl.tensor, MOST: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The indices [MOST] of the `wanted` smallest of `count` numbers, in order, and then -1."""
    chosen, last = tl.full((MOST,), -1, tl.int32), tl.full((), -LAST, tl.int64)
    near = tl.arange(0, TILE)
    # Most banks fit one tile, which then stays in registers.
    first_keys = tl.where(near < count, order_key(tl.load(numbers + near, near < count, 0.0), near), LAST)
    for rank in range(wanted):
        least = tl.where(first_keys > last, first_keys, LAST)
        for start in range(TILE, count, TILE):
            index = start + near
            key = order_key(tl.load(numbers + index, index < count, 0.0), index)
            least = tl.where((index < count) & (key > last), tl.minimum(key, least), least)
        last = tl.min(least, 0)
        chosen = tl.where(tl.arange(0, MOST) == rank, last.to(tl.int32), chosen)
    return chosen


@triton.jit
def among(items: tl.tensor, others: tl.tensor) -> tl.tensor:
    """Which of `items` are in `others`."""
    return tl.max((items[:, None] == others[None, :]).to(tl.int32), 1) > 0
