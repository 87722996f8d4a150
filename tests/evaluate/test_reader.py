import time

import numba
import torch

from tieredkv.evaluate.reader import Stopwatch


def test_the_stopwatch_adds_up():
    watch = Stopwatch(torch.device("cpu"))
    for tokens in (3, 4):
        with watch.timing(tokens):
            time.sleep(0.01)
    assert watch.tokens == 7 and watch.seconds >= 0.02


def test_the_stopwatch_leaves_out_compilation():
    watch, kernel = Stopwatch(torch.device("cpu")), numba.njit(lambda x: sum([i * i for i in range(x)]))
    start = time.perf_counter()
    with watch.timing(1):
        kernel(3)
    assert 0 < watch.seconds < (time.perf_counter() - start) / 2
