"""One token at a time: decoding."""

import multiprocessing
import os
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from tests.kernels.test_cpu import SHAPES
from tests.layers import Layer, rotary
from tests.models import logits_of, random_ids, tiny_model
from tieredkv import attach, native

ONE_TOKEN_SHAPES = SHAPES | {"wide": {"width": 64, "group": 5, "rotary": rotary(32)}}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("shape", ONE_TOKEN_SHAPES)
@pytest.mark.parametrize("spec", ["adaptive:budget=80", "evict:budget=80", "sink:3,20", "exact"])
def test_token_by_token_is_as_all_at_once(spec, shape):
    whole, single = (Layer(spec, **ONE_TOKEN_SHAPES[shape]) for _ in range(2))
    inputs = whole.random(300)
    difference = (single.feed(*inputs, 1) - whole.feed(*inputs)).abs()
    assert difference.mean() < 1e-5 and difference.max() < 5e-3
    assert single.counts == whole.counts


def test_decoding_follows_every_change_of_rows_strides_and_options():
    fast, plain = (Layer("adaptive:budget=80,bits=16", use_kernels) for use_kernels in (True, False))

    def agree(rows, tokens=3, change=lambda inputs: inputs, real=None):
        inputs = change(fast.random(tokens, rows, seed=fast.memory.columns_seen))
        torch.testing.assert_close(fast.feed(*inputs, 1, real), plain.feed(*inputs, 1, real), atol=1e-4, rtol=0)

    agree(2, 20, real=torch.arange(20) >= torch.tensor([[0], [9]]))
    agree(2, 80)  # the rows repack at different steps
    agree(2, change=lambda inputs: [each.transpose(0, 1).contiguous().transpose(0, 1) for each in inputs])
    agree(2, change=lambda inputs: [each.mT.contiguous().mT for each in inputs])
    for order in ([1, 0], [0, 0, 1], [2]):
        agree(len(fast.memory.rows))
        for layer in (fast, plain):
            layer.memory.select(order)
        agree(len(order))
    originals = fast.memory, plain.memory
    fast.memory, plain.memory = (memory.fork() for memory in originals)
    agree(1, 20)
    fast.memory, plain.memory = originals
    agree(1)
    fast.softcap = plain.softcap = 0.5
    agree(1)


@pytest.mark.parametrize("spec", ["adaptive:budget=80", "tiered:nerode=7"])
def test_a_steady_step_prepares_nothing_anew_and_is_steered_by_no_tensor(spec, monkeypatch):
    model = tiny_model(max_position_embeddings=128)
    cache = attach(model, spec)
    logits_of(model, random_ids(400), cache)
    merges, arenas = cache.counts["merges"], cache.memory.rows[0].arenas
    with monkeypatch.context() as patch:
        patch.delattr(native, "Layer")
        for name in ("item", "tolist", "__bool__", "__int__", "__float__", "__index__"):
            patch.setattr(torch.Tensor, name, None)
        logits_of(model, random_ids(40), cache, 1)
    assert cache.counts["merges"] > merges
    assert arenas == cache.memory.rows[0].arenas


def test_a_cache_goes_on_after_it_was_shared_with_another_process():
    model, ids = tiny_model(), random_ids(8)
    cache = attach(model, "sink")
    logits_of(model, ids[:, :4], cache, 1)
    ForkingPickler.dumps(cache)  # moves each tensor to shared memory, as a queue does
    logits_of(model, ids[:, 4:7], cache, 1)
    torch.testing.assert_close(
        logits_of(model, ids[:, 7:], cache.fork()), logits_of(model, ids)[:, 7:], atol=2e-4, rtol=0
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_process_with_one_thread_can_run_the_kernels():
    model = tiny_model()

    def read():
        torch.set_num_threads(1)
        logits_of(model, random_ids(5), attach(model, "sink"))

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        logits_of(model, random_ids(5), attach(model, "sink"))
    finally:
        torch.set_num_threads(threads)
    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(60)
    assert child.exitcode == 0
