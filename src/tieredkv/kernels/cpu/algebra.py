"""Small dense operations on float32 workspace arrays."""

from typing import Any

import numpy as np

from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import LANES, Lanes, broadcast, load, store
from tieredkv.kernels.cpu.workspace import Floats, Integers, Workspace, integers


@inner
def padded(count: int) -> int:
    return -(-count // LANES) * LANES


@inner
def add_product(out: Floats, left: Floats, row_step: int, inner_step: int, right: Floats) -> None:
    """out += L @ right, where L[i, k] is left.flat[i * row_step + k * inner_step]. Columns are whole vectors."""
    last, columns = len(out) - 1, out.shape[1]
    wide = columns - columns % (3 * LANES)
    # Blocks of 4 rows by 3 vectors need the fewest loads that 16 registers allow. What is left goes 8 by 1.
    for i0 in range(0, len(out) if wide else 0, 4):
        # Past the end the last row is repeated, which writes the same sums again.
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        for j in range(0, wide, 3 * LANES):
            a, b = _three(out, i0 * columns + j), _three(out, i1 * columns + j)
            c, d = _three(out, i2 * columns + j), _three(out, i3 * columns + j)
            for k in range(len(right)):
                factors, at = _three(right, k * columns + j), k * inner_step
                a = _added(a, broadcast(left, i0 * row_step + at), factors)
                b = _added(b, broadcast(left, i1 * row_step + at), factors)
                c = _added(c, broadcast(left, i2 * row_step + at), factors)
                d = _added(d, broadcast(left, i3 * row_step + at), factors)
            for i, three in ((i0, a), (i1, b), (i2, c), (i3, d)):
                store(out, i * columns + j, three[0])
                store(out, i * columns + j + LANES, three[1])
                store(out, i * columns + j + 2 * LANES, three[2])
    for i0 in range(0, len(out) if wide < columns else 0, 8):
        i1, i2, i3, i4 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last), min(i0 + 4, last)
        i5, i6, i7 = min(i0 + 5, last), min(i0 + 6, last), min(i0 + 7, last)
        for j in range(wide, columns, LANES):
            s0, s1 = load(out, i0 * columns + j), load(out, i1 * columns + j)
            s2, s3 = load(out, i2 * columns + j), load(out, i3 * columns + j)
            s4, s5 = load(out, i4 * columns + j), load(out, i5 * columns + j)
            s6, s7 = load(out, i6 * columns + j), load(out, i7 * columns + j)
            for k in range(len(right)):
                factor, at = load(right, k * columns + j), k * inner_step
                s0 = s0 + broadcast(left, i0 * row_step + at) * factor
                s1 = s1 + broadcast(left, i1 * row_step + at) * factor
                s2 = s2 + broadcast(left, i2 * row_step + at) * factor
                s3 = s3 + broadcast(left, i3 * row_step + at) * factor
                s4 = s4 + broadcast(left, i4 * row_step + at) * factor
                s5 = s5 + broadcast(left, i5 * row_step + at) * factor
                s6 = s6 + broadcast(left, i6 * row_step + at) * factor
                s7 = s7 + broadcast(left, i7 * row_step + at) * factor
            for i, sums in ((i0, s0), (i1, s1), (i2, s2), (i3, s3), (i4, s4), (i5, s5), (i6, s6), (i7, s7)):
                store(out, i * columns + j, sums)


@inner
def _three(numbers: Floats, at: int) -> tuple[Lanes, Lanes, Lanes]:
    return load(numbers, at), load(numbers, at + LANES), load(numbers, at + 2 * LANES)


@inner
def _added(sums: Any, weight: Any, factors: Any) -> tuple[Lanes, Lanes, Lanes]:
    return sums[0] + weight * factors[0], sums[1] + weight * factors[1], sums[2] + weight * factors[2]


@inner
def squared_distance(left: Floats, right: Floats) -> np.float32:
    result = np.float32(0)
    for d in range(len(left)):
        result += (left[d] - right[d]) * (left[d] - right[d])
    return result


@inner
def smallest(workspace: Workspace, values: Floats, count: int) -> Integers:
    """The indices of the `count` smallest values, in rising order. They are distinct even if values are NaN."""
    found = integers(workspace, count + 1)
    for index in range(len(values)):
        place = min(index, count)
        while place > 0 and values[index] < values[found[place - 1]]:
            found[place] = found[place - 1]
            place -= 1
        found[place] = index
    return found[:count]
