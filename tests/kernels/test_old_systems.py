"""Processors with no float16 instructions, and systems with no OpenMP. Each needs a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

HALVES = """
import numba, numpy as np
from tieredkv.kernels.cpu import lanes, storage

@numba.njit
def convert(bits, floats):
    one, many, back = np.empty(len(bits), np.float32), np.empty(len(bits), np.float32), np.empty(len(floats), np.uint16)
    for i in range(len(bits)):
        one[i] = storage._from_float16(np.uint16(bits[i]))
    for i in range(0, len(bits), lanes.LANES):
        lanes.store(many, i, lanes.load(bits, i))
    for i in range(len(floats)):
        back[i] = storage._to_float16(floats[i])
    return one, many, back

bits = np.arange(1 << 16).astype(np.int16)
every = bits.view(np.float16).astype(np.float32)
ties = (every[:-1] + every[1:]) / 2
anything = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(np.float32)
edges = np.float32([65519.996, 65520, -65520, 1e30])
floats = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), anything, edges])
one, many, back = convert(bits, floats)
for got, expected in ((one, every), (many, every), (back.view(np.float16), floats.astype(np.float16))):
    assert np.array_equal(got, expected, equal_nan=True) and np.array_equal(np.signbit(got), np.signbit(expected))
"""

TWO_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
sys.modules["numba.np.ufunc.omppool"] = sys.modules["numba.np.ufunc.tbbpool"] = None  # their import now fails
import numba, torch
from tieredkv.kernels.cpu.linear import linear

def work(_):
    torch.set_num_threads(2)
    inputs, weight = torch.randn(2, 512), torch.randn(512, 512)
    results = [linear(inputs, weight, None) for _ in range(100)]
    torch.testing.assert_close(results, [inputs @ weight.T] * 100, atol=1e-3, rtol=0)

work(0)
list(ThreadPoolExecutor(2).map(work, range(2)))
assert numba.threading_layer() == "workqueue"
"""


def run(script, **environment):
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="F16C is x86's")
def test_without_f16c_every_float16_converts_as_in_numpy():
    run(HALVES, NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="")


@pytest.mark.parametrize("layer", ["default", "omp"])
def test_without_openmp_two_threads_can_run_kernels(layer):
    run(TWO_THREADS, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="2")
