"""The Triton kernels compile for an H100 with no device at hand, and a step asks little of the host.

Layers run on tensors that have no data, so reading one on the host is an error. TIEREDKV_GPU_SWEEP=1 adds more shapes.
"""

import gc
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.layers import Layer, rotary
from tieredkv.memory import program
from tieredkv.memory.history import History
from tieredkv.memory.memory import Memory
from tieredkv.memory.row import Row
from tieredkv.memory.step import Projections
from tieredkv.torch import kernels
from tieredkv.torch.arena import torch_dtype
from tieredkv.torch.batch import Batch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
SHARED_MEMORY = 99 * 1024  # the least that a GPU of compute capability 8 or more gives a program
MOST_SPILT = 256  # bytes a thread


def start_worker():
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    h100 = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(h100)
    launch = kernels.kernels_for("cuda")
    kernels.kernels_for = lambda device: launch


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, get_context("spawn"), start_worker) as worker:
        yield lambda function, *args, **kwargs: worker.submit(function, *args, **kwargs).result()


def memory_at(spec, starts, layers=1, width=128, group=4, dtype=torch.bfloat16, **shape):
    one = Layer(spec, width=width, group=group, dtype=dtype, **{"rotary": rotary(width // 2)} | shape).memory
    memory = Memory(one.policy, one.shapes * layers, one.budgets if layers == 1 else None)
    for start in starts:
        memory.rows.append(Row(memory.plans, History(start), start))
    return memory


def launches(memory, tokens, sink_logits=None):
    """Those of one pass."""
    from tieredkv.torch.triton.launch import Launch

    rows, shape, seen = len(memory.rows), memory.shapes[0], []
    sizes = [(rows * tokens, heads, shape.width) for heads in (shape.heads * shape.group, shape.heads, shape.heads)]
    inputs = Projections(
        *(torch.empty(size, dtype=torch_dtype(shape.dtype), device="meta") for size in sizes), 0.1, 0.0, sink_logits
    )
    step = Batch.of(memory, torch.zeros(rows, tokens, dtype=torch.long))
    with patch.object(Launch, "run", lambda self: seen.append(self)), torch.no_grad():
        for index in range(len(memory.shapes)):
            step.attend(index, inputs)
    step.finish()
    return seen


def compiled(memory, tokens, sink_logits=None):
    """By Triton's own way from a launch's arguments to a binary, specialisation included."""
    return {
        each.kernel.warmup(*each.arguments, grid=each.grid, num_warps=each.warps, num_stages=each.stages)
        for each in launches(memory, tokens, sink_logits)
    }


def build(spec, tokens, **shape):
    import triton

    kernels = compiled(memory_at(spec, [4095], **shape), tokens)
    for kernel in kernels:
        with NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= MOST_SPILT, (kernel.name, usage)
    return {kernel.name for kernel in kernels}


PACKED = "adaptive:budget=1024"  # the default memory, small enough to have been repacked at position 4,095


def build_and_go_on():
    assert build(PACKED, 1) == {"stage", "attend_split", "finish", "admit", "merge", "settle"}
    known = compiled(memory_at(PACKED, [4095]), 1)
    for spec, starts in [(PACKED, [1 << 33]), ("adaptive:budget=99,pins=1,bits=8/4", range(200, 216))]:
        memory = memory_at(spec, starts)
        for tokens in [1] * 16 + [2, 3, 4]:
            assert compiled(memory, tokens) <= known
    (other,) = compiled(memory_at(PACKED, [4095]), 1, torch.empty(8, device="meta")) - known
    assert other.name == "finish"  # the only kernel that sink logits change


def test_the_default_memory_compiles_for_sm_90_once_for_all_positions_budgets_and_batches(run):
    run(build_and_go_on)


PLAIN = "adaptive:bits=16,heads=uniform"
BUILDS = [("sink", 1, {"width": 64, "group": 3, "dtype": torch.float32}), ("adaptive:budget=256", 1, {})]
if os.environ.get("TIEREDKV_GPU_SWEEP"):
    SHAPES = [{"width": 64, "group": 3}, {"group": 8, "dtype": torch.float16}, {"width": 256, "group": 2}]
    SHAPES += [{"width": 256, "dtype": torch.float32}, {"width": 81, "rotary": rotary(16, interleaved=True)}]
    SPECS = ["adaptive", "adaptive:bits=4", "adaptive:bits=16", PLAIN, "exact"]
    BUILDS += [(spec, tokens, shape) for shape in SHAPES for spec in SPECS for tokens in (1, 64)]


@pytest.mark.parametrize(("spec", "tokens", "shape"), BUILDS)
def test_other_kernels_compile_for_sm_90(run, spec, tokens, shape):
    assert "attend_split" in run(build, spec, tokens, **shape)


def decode():
    from tieredkv.torch.triton.tables import Place

    memory, upload = memory_at("adaptive", range(4000, 4016, 2), layers=3), Place.upload
    assert len(launches(memory, 1)) == 3 * 3  # no block ends
    with patch.object(Place, "upload", autospec=True, side_effect=upload) as uploads:
        seen = launches(memory, 1)
    assert len(seen) == 3 * 6 and uploads.call_count == 2  # spans and chunks
    reads = [each for each in seen if each.kernel.__name__ == "attend_split"]
    assert all(first is last for first, last in zip(reads[0].arguments[1:7], reads[-1].arguments[1:7], strict=True))


def test_a_decode_step_uploads_once_reuses_its_scratch_and_folds_only_when_a_block_ends(run):
    run(decode)


def decode_in_waves():
    from tieredkv.torch.triton import launch

    memory = memory_at("adaptive", range(32768, 32768 + 32))
    with patch.object(launch, "SCRATCH", 1 << 21):
        folds = [each for each in launches(memory, 1) if each.kernel.__name__ == "admit"]
        assert sum(each.grid[0] for each in folds) == 2 * memory.shapes[0].heads  # of the two rows whose block ends
        folds = [each for each in launches(memory_at("adaptive", [32767] * 32), 1) if each.kernel.__name__ == "admit"]
    assert sum(each.grid[0] for each in folds) == 32 * memory.shapes[0].heads
    assert all(each.arguments[2].numel() <= 1 << 21 for each in folds)
    assert folds[-1].arguments[3] < folds[0].arguments[3]  # the slots of a workspace


def test_a_fold_in_waves_leaves_out_the_other_rows_and_gives_small_banks_small_workspaces(run):
    run(decode_in_waves)


def tables_kept():
    memory = memory_at("adaptive", [4000] * 2)
    first, again = (launches(memory, 1)[0].arguments[0] for _ in range(2))
    assert first is again
    gone = weakref.ref(first)
    memory.select([0, 1, 1])
    assert len(launches(memory, 1)[0].arguments[0]) == 3 * memory.shapes[0].heads
    del first, again
    gc.collect()
    assert gone() is None


def test_a_table_of_jobs_is_kept_until_the_rows_change_and_no_longer(run):
    run(tables_kept)


def served(spec, **shape):
    return kernels.runs_on(program.Program(0, Layer(spec, **shape).memory.plans), "cuda")


def test_what_is_left_to_the_reference(run):
    assert run(served, "evict") and run(served, "sink", width=256)
    assert not any([run(served, "kmeans"), run(served, "tiered"), run(served, "sink", width=258)])


def fall_back():
    import triton

    launch = kernels.kernels_for("cuda")

    def serves_on(capability, hip=None):
        launch._runs_here.cache_clear()
        gpu = {"is_available": lambda: True, "device_count": lambda: 1, "get_device_capability": lambda _: capability}
        with patch.multiple(torch.cuda, **gpu), patch.object(torch.version, "hip", hip):
            return served("sink")

    assert not serves_on((7, 5)) and not serves_on((9, 4), hip="7.0")
    broken = patch.object(triton.runtime.driver.active, "get_current_target", side_effect=RuntimeError("no C compiler"))
    with broken, pytest.warns(UserWarning, match="no C compiler"):
        assert not serves_on((9, 0))
    assert serves_on((8, 0))


def test_a_gpu_that_triton_cannot_use_is_left_to_the_reference(run):
    run(fall_back)
