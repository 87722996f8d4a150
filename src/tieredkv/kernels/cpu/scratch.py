"""Working memory for the kernels, so that a steady step allocates nothing.

A `Scratch` is the address of one thread's arena, which starts with its size, the bytes in use, and the most that was
ever wanted. What does not fit is allocated, and pool.py then gives the next launch a larger arena.
"""

import numpy as np
from numba import carray
from numpy.typing import NDArray

from tieredkv.kernels.cpu.jit import inner, pointer

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Scratch = int

SIZE, USED, WANTED = range(3)
LINE = 64  # bytes in a cache line, which no vector load should straddle


@inner
def release(scratch: Scratch) -> None:
    """Everything that was taken from the arena may now be given out again."""
    carray(pointer(scratch), 3, np.int64)[USED] = LINE


@inner
def empty(scratch: Scratch, rows: int, columns: int) -> Floats:
    header = carray(pointer(scratch), 3, np.int64)
    start = header[USED]
    header[USED] += -(-4 * rows * columns // LINE) * LINE
    header[WANTED] = max(header[WANTED], header[USED])
    if header[USED] <= header[SIZE]:
        return carray(pointer(scratch + start), (rows, columns), np.float32)
    flat = np.empty(rows * columns + LINE // 4, np.float32)
    skip = (-np.int64(flat.ctypes.data) % LINE) // 4
    return flat[skip : skip + rows * columns].reshape(rows, columns)


@inner
def zeros(scratch: Scratch, rows: int, columns: int) -> Floats:
    matrix = empty(scratch, rows, columns)
    flat = carray(pointer(matrix.ctypes.data), rows * columns, np.float32)
    for i in range(len(flat)):
        flat[i] = 0
    return matrix


@inner
def integers(scratch: Scratch, count: int) -> Integers:
    """They start at zero."""
    return zeros(scratch, 1, 2 * count)[0].view(np.int64)
