"""Threads for a caller that has none. They are torch's own where both use OpenMP, so the two never compete."""

import threading
from array import array
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numba
import numpy as np
import torch
from numba import carray, prange

from tieredkv.kernels.cpu.jit import call, inner, pointer, threaded
from tieredkv.kernels.cpu.workspace import Workspaces

# Without OpenMP, Numba has threads of its own, which end the process if two launches meet.
_OWN_THREADS = threading.Lock()


class Task(Protocol):
    """Every thread calls `function(arguments, workspaces, thread, threads)`. It returns when all its work is done."""

    function: int
    arguments: array
    workspace_bytes: int  # for each thread


@inner
def _run_in_order(tasks: int, count: int, workspaces: int, thread: int, threads: int) -> int:
    failures = 0
    for function, arguments in carray(pointer(tasks), (count, 2), np.int64):
        failures += not call(function, arguments, workspaces, thread, threads)
    return failures


@threaded
def _run(tasks: int, count: int, workspaces: int, threads: int) -> int:
    if threads == 1:  # GNU OpenMP would end a forked process, such as a data loader's worker
        return _run_in_order(tasks, count, workspaces, np.int64(0), threads)
    failures = 0
    for thread in prange(threads):
        failures += _run_in_order(tasks, count, workspaces, np.int64(thread), threads)
    return failures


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
    """Each thread that launches kernels has its own workspaces."""

    def __init__(self) -> None:
        self.torch_threads, self.workspaces = 0, Workspaces(0, 0)
        self.turn: AbstractContextManager = nullcontext()

    def run(self, tasks: Iterable[Task]) -> None:
        """One after another, on as many threads as `torch.set_num_threads` gives."""
        table, nbytes = array("q"), 0
        for task in tasks:
            table.extend((task.function, task.arguments.buffer_info()[0]))
            nbytes = max(nbytes, task.workspace_bytes)
        if torch.get_num_threads() != self.torch_threads or nbytes > self.workspaces.nbytes:
            self._follow_torch(max(nbytes, self.workspaces.nbytes))
        with self.turn:
            if _run(table.buffer_info()[0], len(table) // 2, self.workspaces.address, self.workspaces.threads):
                raise MemoryError("a kernel ran out of its workspace")

    def _follow_torch(self, nbytes: int) -> None:
        wanted = torch.get_num_threads()
        _start_threads(threads := min(wanted, numba.config.NUMBA_NUM_THREADS))
        self.turn = _OWN_THREADS if threads > 1 and numba.threading_layer() == "workqueue" else nullcontext()
        if torch.get_num_threads() != wanted:  # Numba's start resets the OpenMP pool that the two share
            torch.set_num_threads(wanted)
        self.workspaces, self.torch_threads = Workspaces(threads, nbytes), wanted


run = _Pool().run
