"""Passes of a few tokens through llama.cpp: their products with quantised weights, and taking them back."""

import pytest
import torch

from tests.gguf import files
from tests.gguf.runs import logits_of, random_ids
from tests.layers import stored
from tieredkv.runtimes.loading import load_runtime

SPEC = "adaptive:budget=128,bits=16"


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M", "Q6_K"])
def test_a_few_tokens_at_once_give_what_llama_cpp_gives_for_one_at_a_time(tiny, monkeypatch, quant):
    kind, vocabulary, settings = files.ROTARY["llama"]
    wide = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    monkeypatch.setitem(files.ROTARY, "wide", (kind, vocabulary, settings | wide))  # K-quants have blocks of 256
    runtime, ids = load_runtime(str(files.quantised(tiny("wide").path, quant))), random_ids(48)
    expected = logits_of(runtime, runtime.new_cache("exact"), ids, 1)
    got = logits_of(runtime, runtime.new_cache("exact"), ids, [2, 3, 4, 8, 31])
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.1  # rounding inputs to 8 bits gives a few hundredths


def test_rows_of_a_batch_take_back_different_numbers_across_a_fold(opened):
    runtime, kept = opened("llama"), (1, 9, 16)
    runtime.step([(cache := runtime.new_cache(SPEC), random_ids(250))], logits=False)
    drafted, ids = [cache.fork() for _ in kept], random_ids(16, seed=1)
    for each in drafted:
        each.memory.only_row().set_mark(16)
    runtime.predict([(each, ids) for each in drafted], [])
    for each, count in zip(drafted, kept, strict=True):
        each.memory.only_row().take_back(16 - count)
        runtime.step([(plain := cache.fork(), ids[:count])], logits=False)
        assert (each.memory.rows[0].history, each.counts) == (plain.memory.rows[0].history, plain.counts)
        torch.testing.assert_close(stored(each.memory), stored(plain.memory), atol=5e-3, rtol=5e-3)  # of float16
    assert drafted[0].counts == cache.counts != drafted[1].counts
