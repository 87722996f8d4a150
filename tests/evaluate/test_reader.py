import time

import torch

from tieredkv.evaluate.reader import Stopwatch


def test_the_stopwatch_adds_up():
    watch = Stopwatch(torch.device("cpu"))
    for tokens in (3, 4):
        with watch.timing(tokens):
            time.sleep(0.01)
    assert watch.tokens == 7 and watch.seconds >= 0.02
