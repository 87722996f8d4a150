"""The threads that run kernels. They are torch's own where both use OpenMP, so the two never compete for cores."""

import threading
from array import array
from collections.abc import Sequence

import numba
import numpy as np
import torch
from numba import carray, int64, prange

from tieredkv.kernels.cpu.jit import Entry, inner, pointer, take_turn, threaded
from tieredkv.kernels.cpu.scratch import LINE, SIZE, WANTED, release

MOST_KEPT = 64 << 20  # bytes of scratch for each thread; a launch that wants more allocates it
TAKEN, FINISHED, ARGUMENTS = 0, 8, 16  # places in a launch's table, a cache line apart
MOST_ARGUMENTS = 16
FAILED = -1

TASK = Entry(int64, int64, int64)  # takes the address of its arguments, the number of a job, and scratch
_call_task = TASK.call

# Without OpenMP, Numba has threads of its own, which end the process if two launches meet.
_OWN_THREADS = threading.Lock()


@inner
def _take_jobs(kernel: int, jobs: int, table: int, scratch: int) -> None:
    """Jobs differ in size, so a thread takes the next when it is free."""
    job = take_turn(table + 8 * TAKEN)
    while job < jobs:
        release(scratch)
        if _call_task(kernel, (table + 8 * ARGUMENTS, job, scratch)):
            take_turn(table + 8 * FINISHED)
        job = take_turn(table + 8 * TAKEN)


@threaded
def _run_jobs(kernel: int, jobs: int, table: int, threads: int, arenas: int, arena_bytes: int) -> int:
    """Returns the most scratch that a job wanted."""
    if threads == 1:  # GNU OpenMP would end a forked process, such as a data loader's worker
        _take_jobs(kernel, jobs, table, arenas)
    else:
        for thread in prange(threads):
            _take_jobs(kernel, jobs, table, arenas + np.int64(thread) * arena_bytes)
    wanted, counts = 0, carray(pointer(table), ARGUMENTS, np.int64)
    for thread in range(threads):
        wanted = max(wanted, carray(pointer(arenas + thread * arena_bytes), 3, np.int64)[WANTED])
    finished, counts[TAKEN], counts[FINISHED] = counts[FINISHED], 0, 0
    return wanted if finished == jobs else FAILED


def _start_threads(count: int) -> None:
    config = vars(numba.config)
    usual = {name: config[name] for name in ("THREADING_LAYER", "THREADING_LAYER_PRIORITY")}
    config["THREADING_LAYER_PRIORITY"] = ["omp", "tbb", "workqueue"]
    try:
        numba.set_num_threads(count)
    except ValueError:  # the environment names a layer that this system lacks
        config["THREADING_LAYER"] = "default"
        numba.set_num_threads(count)
    finally:
        config.update(usual)


class _Pool(threading.local):
    """Each thread that launches kernels has its own table and arenas."""

    def __init__(self) -> None:
        self.torch_threads = self.threads = self.arena_bytes = 0
        self.takes_turns = False

    def run(self, task: int, jobs: int, arguments: Sequence[int]) -> None:
        """Run a task for each job, on as many threads as `torch.set_num_threads` gives."""
        if torch.get_num_threads() != self.torch_threads:
            self._follow_torch()
        table, _, *addresses = self.prepared
        table[ARGUMENTS : ARGUMENTS + len(arguments)] = array("q", arguments)
        if self.takes_turns:
            with _OWN_THREADS:
                wanted = _run_jobs(task, jobs, *addresses)
        else:
            wanted = _run_jobs(task, jobs, *addresses)
        if wanted == FAILED:
            raise MemoryError("the kernels could not allocate their scratch memory")
        if wanted > self.arena_bytes < MOST_KEPT:
            self._make_arenas(min(2 * wanted, MOST_KEPT))

    def _follow_torch(self) -> None:
        wanted = torch.get_num_threads()
        self.threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        _start_threads(self.threads)
        self.takes_turns = self.threads > 1 and numba.threading_layer() == "workqueue"
        if torch.get_num_threads() != wanted:  # Numba's start resets the OpenMP pool that the two share
            torch.set_num_threads(wanted)
        self._make_arenas(max(self.arena_bytes, LINE))
        self.torch_threads = wanted

    def _make_arenas(self, size: int) -> None:
        arenas = torch.empty((self.threads, size // 8), dtype=torch.int64, device="cpu").numpy()  # it is aligned
        arenas[:, SIZE], arenas[:, WANTED] = size, 0
        table = array("q", [0] * (ARGUMENTS + MOST_ARGUMENTS))
        # In one assignment, so that Ctrl-C cannot part the addresses from what they lead to.
        self.prepared = (table, arenas, table.buffer_info()[0], self.threads, arenas.ctypes.data, size)
        self.arena_bytes = size


run, task = _Pool().run, TASK.address
