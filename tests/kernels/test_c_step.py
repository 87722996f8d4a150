"""The layer step as another runtime takes it: by its C address, on threads of the caller's own."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.layers import Layer, stored
from tieredkv.kernels.cpu import workspace
from tieredkv.kernels.cpu.job import STEP
from tieredkv.torch.convention import Projections

Function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


def prepared(layer, inputs, counts):
    """A step in which each row takes its count of the tokens of `inputs`, and the tensor that it will fill."""
    batch = layer.memory.begin([torch.zeros(count, dtype=torch.long) for count in counts])
    ragged = [torch.cat([row[:, :n] for row, n in zip(x, counts, strict=True)], 1).transpose(0, 1) for x in inputs]
    out = torch.full(ragged[0].shape, torch.nan)
    assert batch.is_native()
    step = batch.native_step(0, Projections(*ragged, layer.shape.width**-0.5), out)
    batch.finish()
    return step, out


def run(step, threads, workers=None, nbytes=None):
    spaces = workspace.Workspaces(threads, nbytes or step.workspace_bytes)
    arguments = step.arguments.buffer_info()[0], spaces.address
    with ThreadPoolExecutor(workers or threads) as pool:
        return list(pool.map(lambda thread: Function(step.function)(*arguments, thread, threads), range(threads)))


@pytest.mark.parametrize(("threads", "workers"), [(1, 1), (3, 3), (4, 1)], ids=["alone", "together", "in turn"])
@pytest.mark.parametrize("spec", ["adaptive:budget=640,bits=16", "sink:4,700", "tiered:m=600,leak=0"])
def test_ragged_rows_match_the_reference(spec, threads, workers):
    fast = Layer(spec)
    fast.feed(*fast.random(900, rows=3), real=torch.arange(900) < torch.tensor([[900], [5], [777]]))
    plain = Layer(spec)
    plain.memory = fast.memory.fork()
    plain.memory.use_kernels = False
    for seed, counts in enumerate([(1, 16, 9), (16, 1, 0), (3, 1, 16)], 1):
        inputs, real = fast.random(16, 3, seed), torch.arange(16) < torch.tensor(counts)[:, None]
        step, out = prepared(fast, inputs, counts)
        assert run(step, threads, workers) == [1] * threads
        torch.testing.assert_close(out, plain.feed(*inputs, real=real)[real], atol=1e-4, rtol=0)
    torch.testing.assert_close(stored(fast.memory), stored(plain.memory), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tokens", [1, 8])
def test_one_large_head_is_split_among_the_threads(tokens):
    layer = Layer("evict:budget=1200", heads=1)
    layer.feed(*layer.random(1024))
    twin, inputs = Layer("evict"), layer.random(tokens, seed=1)
    twin.memory, twin.shape = layer.memory.fork(), layer.shape
    step, out = prepared(layer, inputs, [tokens])
    place, helpers, all_here = STEP.names.index("run_split"), set(), threading.Barrier(3, timeout=60)
    run_split = Function(step.arguments[place])

    @Function
    def watched(job, own_workspace, split, _):
        if own_workspace not in helpers:
            helpers.add(own_workspace)
            all_here.wait()
        return run_split(job, own_workspace, split, 0)

    step.arguments[place] = ctypes.cast(watched, ctypes.c_void_p).value
    assert run(step, 3) == [1] * 3 and len(helpers) == 3
    assert torch.equal(out, twin.feed(*inputs)[0])
    assert torch.equal(*(each.memory.rows[0].arenas[0].data for each in (layer, twin)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_workspace_that_is_too_small_fails_the_step_on_every_thread():
    layer = Layer("sink")
    assert run(prepared(layer, layer.random(9), [9])[0], 2, nbytes=2048) == [0, 0]


def test_a_step_that_needs_python_says_so():
    def is_native(start, tokens, spec="adaptive:budget=80"):
        layer = Layer(spec)
        layer.feed(*layer.random(start))
        return layer.memory.begin([torch.zeros(tokens)]).is_native()

    repack_at = Layer("adaptive:budget=80").memory.plans[0][0].repack_at
    assert is_native(repack_at - 1, 1) and not is_native(repack_at, 1)
    assert is_native(160, 31) and not is_native(160, 32) and is_native(160, 500, "evict:budget=80")
