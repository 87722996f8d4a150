"""Each thread's working memory, so that a step allocates nothing, and how threads wait for each other."""

import ctypes
import sys

import numpy as np
from numba import carray
from numpy.typing import NDArray

from tieredkv.kernels.cpu.jit import atomic_load, call, inner, pointer

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Workspace = int  # the address of one thread's

LINE = 64  # bytes in a cache line, which no vector load should straddle
SIZE, USED, YIELD = range(3)  # the words that a workspace begins with
BOARD, HEADER = LINE, 2 * LINE  # where it keeps the words that other threads look at; where the rest begins
# Before a thread gives way, to one that it may be waiting for. On a busy machine that costs it a whole time slice.
SPINS = 200_000
_YIELD = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield


class Workspaces:
    """One for each thread. `address` is that of an array of theirs. Pages that no step reaches cost nothing."""

    def __init__(self, threads: int, nbytes: int) -> None:
        # One allocation for them all could be more than the system will promise.
        spaces = [np.empty((HEADER + nbytes + 2 * LINE) // 8, np.int64) for _ in range(threads)]
        spaces = [space[-space.ctypes.data % LINE // 8 :] for space in spaces]
        for space in spaces:
            space[: HEADER // 8] = 0
            space[SIZE], space[YIELD] = space.nbytes, ctypes.cast(_YIELD, ctypes.c_void_p).value or 0
        self._kept = spaces, (addresses := np.array([space.ctypes.data for space in spaces], np.uint64))
        self.address, self.threads, self.nbytes = addresses.ctypes.data, threads, nbytes


@inner
def of_thread(workspaces: int, thread: int) -> Workspace:
    return carray(pointer(workspaces), thread + 1, np.int64)[thread]


@inner
def header(workspace: Workspace) -> Integers:
    return carray(pointer(workspace), 3, np.int64)


@inner
def claim(workspaces: int, thread: int) -> Workspace:
    """A thread's own, emptied."""
    workspace = of_thread(workspaces, thread)
    header(workspace)[USED] = HEADER
    return workspace


@inner
def reserve(workspace: Workspace, numbers: int) -> int:
    """The address of so many float32. They are given back by setting USED to what it was."""
    words = header(workspace)
    start = words[USED]
    words[USED] += -(-4 * numbers // LINE) * LINE
    if words[USED] > words[SIZE]:
        raise MemoryError
    return workspace + start


@inner
def matrix(address: int, rows: int, columns: int) -> Floats:
    return carray(pointer(address), (rows, columns), np.float32)


@inner
def empty(workspace: Workspace, rows: int, columns: int) -> Floats:
    return matrix(reserve(workspace, rows * columns), rows, columns)


@inner
def zeros(workspace: Workspace, rows: int, columns: int) -> Floats:
    return clear(empty(workspace, rows, columns))


@inner
def clear(numbers: Floats) -> Floats:
    flat = carray(pointer(numbers.ctypes.data), numbers.size, np.float32)
    for i in range(len(flat)):
        flat[i] = 0
    return numbers


@inner
def integers(workspace: Workspace, count: int) -> Integers:
    """They start at zero."""
    return zeros(workspace, 1, 2 * count)[0].view(np.int64)


@inner
def pause(workspace: Workspace, spins: int) -> int:
    if spins > SPINS:
        call(header(workspace)[YIELD], 0, 0, 0, 0)
    return spins + 1


@inner
def wait_for(workspace: Workspace, counter: int, value: int) -> None:
    """Only ever for work that a running thread has claimed, so threads need not start together."""
    spins = 0
    while atomic_load(counter) < value:
        spins = pause(workspace, spins)
