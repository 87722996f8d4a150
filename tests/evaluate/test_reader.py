import time

import numpy as np
import pytest

from tieredkv.evaluate.reader import Stopwatch, divergence
from tieredkv.session.sampling import log_softmax


def test_the_stopwatch_adds_up():
    watch = Stopwatch()
    for tokens in (3, 4):
        with watch.timing(tokens):
            time.sleep(0.01)
    assert watch.tokens == 7 and watch.seconds >= 0.02


def test_logits_are_compared_as_distributions():
    logits = np.log([[0.5, 0.5], [0.9, 0.1]])
    assert divergence(log_softmax(logits), log_softmax(logits[:1] + 3)) == pytest.approx([0, 0.36806], abs=1e-5)
