"""The Triton kernels are held to the reference: on a GPU if there is one, else in Triton's interpreter.

Triton chooses its mode when it is imported, so they run in a process of their own. The interpreter is slow, so each
case reads most of its text on the reference. TIEREDKV_GPU_SWEEP=1 adds every memory at more shapes.
"""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import patch

import gpu_common
import numpy as np
import pytest
import torch

from tests.layers import Layer, pooling, rotary, stored
from tests.policies.outside import register_policies
from tieredkv.memory.layout import Rotary
from tieredkv.torch import reference, trial
from tieredkv.torch.codecs import CODECS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
scales = CODECS["8"].scales


def start_worker():
    torch.set_num_threads(1)
    register_policies()
    os.environ["TRITON_INTERPRET"] = "0"
    if DEVICE == "cpu":
        gpu_common.use_interpreter()
    trial.DEVICE_TYPES = set()  # a kernel that is wrong must fail a test, and not fall back


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, get_context("spawn"), start_worker) as worker:
        yield lambda function, *args, **kwargs: worker.submit(function, *args, **kwargs).result()


class Watch:
    """Finds what the interpreter would hide and a GPU would not: races, and stray or misaligned accesses.

    No place may be written twice, or written and read, by two programs of a launch, or by one between two barriers.
    """

    def __init__(self, tensors, fields):
        storages = [tensor.untyped_storage() for tensor in tensors]
        bounds = {(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages}
        bounds |= {(field.data_ptr(), field.data_ptr() + field.nbytes) for field in fields if field.numel()}
        self.starts, self.ends = np.array(sorted(bounds)).T
        self.since_barrier, self.program, self.launch = (([], []) for _ in range(3))

    def access(self, pointers, mask, writes):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        places = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if places.size:
            tensor = np.searchsorted(self.starts, places.min(), "right") - 1
            assert tensor >= 0 and places.max() + size <= self.ends[tensor], "out of bounds"
            assert not (places % size).any(), "misaligned"
            self.since_barrier[writes].append(places)

    def barrier(self):
        read, written = map(joined, self.since_barrier)
        assert len(np.unique(written)) == len(written), "two threads may write to one place"
        assert not np.isin(read, written).any(), "a barrier is missing"
        for kept, places in zip(self.program, (read, written), strict=True):
            kept.append(places)
        self.since_barrier = [], []

    def end_program(self):
        self.barrier()
        read, written = (np.unique(joined(places)) for places in self.program)
        self.launch[0].append(np.setdiff1d(read, written, assume_unique=True))
        self.launch[1].append(written)
        self.program = [], []

    def end_launch(self):
        self.end_program()
        read, written = map(joined, self.launch)
        assert len(np.unique(written)) == len(written) and not np.isin(read, written).any(), "two programs race"


def joined(arrays):
    return np.concatenate([np.zeros(0, np.int64), *arrays])


@contextmanager
def watching(tensors, fields):
    from triton.runtime.interpreter import interpreter_builder as builder

    def preceded(method, note):
        return lambda *args, **kwargs: (note(*args), method(*args, **kwargs))[1]

    watch = Watch(tensors, fields)
    notes = {
        "create_masked_load": lambda pointers, mask, *_: watch.access(pointers, mask, False),
        "create_masked_store": lambda pointers, _, mask, *__: watch.access(pointers, mask, True),
        "create_atomic_rmw": lambda _, pointers, __, mask, *___: watch.access(pointers, mask, True),
        "create_barrier": watch.barrier,
        "set_grid_idx": lambda *_: watch.end_program(),
    }
    with ExitStack() as patches:
        for name, note in notes.items():
            patches.enter_context(patch.object(builder, name, preceded(getattr(builder, name), note)))
        yield
    watch.end_launch()


@contextmanager
def checked(memory, **limits):
    """Only the kernels may run, on scratch full of NaN, and under watch."""
    from tieredkv.torch.triton import launch
    from tieredkv.torch.triton.tables import Shared

    scratch, launches = Shared.scratch, launch.launches

    def poisoned(self, name, size, dtype=torch.float32):
        return scratch(self, name, size, dtype).fill_(torch.nan)

    def watched(spans, *args):
        fields = [field for state in stored(memory) for field in state.values()]  # no access may stray into another
        for each in launches(spans, *args):
            tensors = [argument for argument in each.arguments if isinstance(argument, torch.Tensor)]
            with watching(tensors, fields) if DEVICE == "cpu" else ExitStack():
                yield each

    with (
        patch.object(Shared, "scratch", poisoned),
        patch.multiple(launch, launches=watched, **limits),
        patch.object(reference, "step", None),
    ):
        yield


def prepared(spec, starts, **shape):
    """A layer whose rows have read these many tokens on the reference."""
    layer = Layer(spec, use_kernels=False, **shape)
    if max(starts):
        real = torch.arange(max(starts)) < torch.tensor(starts)[:, None]
        layer.feed(*drawn(layer, max(starts), len(starts), 0), real=real)
    return layer


def drawn(layer, tokens, rows, seed):
    """As a model hands them over: columns before heads in memory. Keys are off centre, and of uneven spread."""
    queries, keys, values = layer.random(tokens, rows, seed)
    slope = torch.linspace(0.5, 1.5, layer.shape.width).to(keys.dtype)
    tensors = queries, (keys + 0.5) * slope, values * slope + 0.25
    return [tensor.transpose(1, 2).contiguous().transpose(1, 2).to(DEVICE) for tensor in tensors]


def compare(spec, starts, calls, expect=(), limits=None, **shape):
    """Each of `calls` is a number of tokens, or one for each row, which is then padded on the left."""
    plain = prepared(spec, starts, **shape)
    before = plain.counts
    compare_from(plain, calls, limits)
    assert all(plain.counts[event] > before[event] for event in expect), "the case misses what it is for"


def compare_from(plain, calls, limits=None, atol=3e-5):
    """Each call starts from the reference's state, so that a choice between near equals cannot compound."""
    rows, rough = len(plain.memory.rows) or 1, plain.dtype != torch.float32  # then products are in 16 bits
    for seed, counts in enumerate(calls, 1):
        counts = torch.tensor(counts).expand(rows)
        real = torch.arange(counts.max()).flip(0) < counts[:, None]
        inputs, fast = drawn(plain, real.shape[1], rows, seed), copy(plain)
        fast.memory = plain.memory.fork()
        fast.memory.use_kernels = True
        with checked(fast.memory, **limits or {}):
            got = fast.feed(*inputs, real=real)
        torch.testing.assert_close(got, plain.feed(*inputs, real=real), atol=2e-2 if rough else atol, rtol=0)
        for states in zip(stored(fast.memory), stored(plain.memory), strict=True):
            assert_same_state(*states, rough)


def assert_same_state(mine, theirs, rough):
    tolerance = 1e-2 if rough else 1e-4
    for name, got in mine.items():
        expected = theirs[name]
        if got.dtype == torch.uint8:
            assert (got != expected).float().mean() < tolerance * 10, name
            torch.testing.assert_close(scales(got), scales(expected), atol=0, rtol=2e-2)
        else:
            torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, msg=f"{name}: {{}}".format)


def case(spec, starts, calls, expect=(), **rest):
    return {"spec": spec, "starts": starts, "calls": calls, "expect": expect} | rest


SMALL, PLAIN = "adaptive:budget=80", "adaptive:budget=112,bits=16,heads=uniform"
FINE = SMALL + ",bits=8/4"
BOTH = ("merges", "deaths")
ODD = {"width": 37, "rotary": rotary(5)}
INTERLEAVED = {"rotary": rotary(3, interleaved=True)}
TIGHT = {"SCRATCH": 1, "STATS": 16, "LEAST_SPLIT": 1}  # many waves, tiles and splits
CASES = {
    "a memory that grows, with a soft cap": case("exact", [250], [7, 1], heads=1, group=5, softcap=2.0),
    "a prompt that laps its window": case("sink:3,6", [0], [20, 1], heads=1, dtype=torch.float16, **INTERLEAVED),
    "the first tokens of a bank": case(FINE + ",pins=10", [9], [23], ["births"], group=1),
    "rotated keys at the age cap": case(PLAIN, [222], [3], ["merges"], heads=1, trained_length=128, **INTERLEAVED),
    "eviction in a sliding window": case("evict:budget=100,pins=0", [190], [2], ["deaths"], heads=1, window=110),
    "quantised, past the trained length": case(FINE, [398], [2], BOTH, trained_length=160, limits=TIGHT),
    "four bits at an odd width": case(SMALL + ",bits=4", [335], [1], BOTH, window=300, softcap=2.0, **ODD),
    "bfloat16": case(SMALL + ",bits=8", [175], [1], ["merges"], heads=1, retrieval=(), dtype=torch.bfloat16),
    "rows that pad, rest and repack": case(FINE, [62, 5, 127], [[2, 0, 1]], ["merges"], retrieval=(1,), group=3),
    "two rows of three fold, in waves": case(FINE, [255, 250, 271], [1], BOTH, group=1, limits={"SCRATCH": 16_000}),
    "a rule that scores and merges": case("longest:budget=80", [126], [35], ["merges"], heads=1, group=1),
    "pools, past the trained length": case(
        SMALL, [398], [2], ["merges"], budgets=pooling(150, 2), trained_length=160, limits=TIGHT
    ),
    "pools, and slots that a window has freed": case(
        FINE, [335], [1], BOTH, budgets=pooling(130, 60), window=170, **ODD
    ),
    "pools in a row that repacks": case(
        SMALL + ",bits=16", [47, 20], [[33, 1]], ["merges"], budgets=pooling(9, 1), group=1
    ),
    "sink logits": case(FINE, [398], [3], BOTH, group=3, sink_logits=True),
    "a size and a format for each head": case("uneven", [126], [2], BOTH, heads=3, group=1),
}
if os.environ.get("TIEREDKV_GPU_SWEEP"):
    SPECS = ["exact", "sink:3,20", "sink:40,2", PLAIN, "evict:budget=100", FINE, SMALL + ",bits=4"]
    SPECS += ["adaptive:budget=160,pins=37,bits=16", SMALL + ",bits=8,heads=uniform"]
    SHAPES = {
        "no rotation": {"rotary": Rotary(), "heads": 3, "group": 1},
        "odd": {"group": 7, "window": 270, "sink_logits": True} | ODD,
        "interleaved": {"trained_length": 160, "softcap": 2.0} | INTERLEAVED,
        "wide": {"width": 128, "group": 4, "rotary": rotary(64), "trained_length": 160},
        "widest": {"width": 256, "group": 1, "rotary": rotary(32)},
    }
    CASES |= {
        f"{spec}, {name}": case(spec, [30, 445], [[35, 19], 1], **SHAPES[name]) for spec in SPECS for name in SHAPES
    }


@pytest.mark.parametrize("name", CASES)
def test_kernels_read_and_fold_as_the_reference_does(run, name):
    run(compare, **CASES[name])


def read_far_on():
    plain = prepared(FINE, [127], heads=1, retrieval=(), trained_length=1 << 17)
    (row,) = plain.memory.rows
    row.history = replace(row.history, length=row.history.length + (5 << 32))  # whole laps of the ring
    stored(plain.memory)[0]["age"] *= 500
    compare_from(plain, [1], atol=1e-4)


def test_positions_past_32_bits_and_great_ages_are_read_accurately(run):
    run(read_far_on)


def fold_nan():
    layer = prepared(FINE, [127], heads=1, retrieval=())
    layer.memory.use_kernels, state = True, stored(layer.memory)[0]
    state["keys"][:, 4:, 0] = torch.nan
    with checked(layer.memory), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        assert layer.feed(*drawn(layer, 1, 1, 1)).isnan().all()
    assert scales(state["bank_keys"]).isnan().any()


def test_nan_is_kept_and_leads_no_access_astray(run):
    run(fold_nan)
