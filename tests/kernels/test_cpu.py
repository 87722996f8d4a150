"""The kernels are held to the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.layers import Layer, pooling, rotary, stored
from tests.state.fuzzing import fuzzed
from tieredkv.errors import UnsupportedError
from tieredkv.memory.layout import Rotary
from tieredkv.torch import reference

SPECS = [
    "exact",
    "sink:3,20",
    "sink:40,2",
    "adaptive:budget=112,bits=16,heads=uniform",
    "adaptive:budget=112,bits=16",
    "adaptive:budget=160,pins=37,bits=16",
    "evict:budget=100,pins=0",
    "kmeans:m=20,leak=0.02,pins=2,beta=0.5",
    "kmeans:m=20,birth=dpmeans,rope=none",
    "tiered:e=5,m=24,tau=2.5,tv=1,nerode=7,probes=3,rope=reindex",
    "tiered:e=5,m=24,tau=3,tv=1.1,merge=max,g=0.9,leak=0.01",
]
SHAPES = {
    "plain": {},
    "one query a head": {"heads": 3, "group": 1},
    "many queries, odd width": {"heads": 1, "group": 7, "width": 22},
    "partial interleaved rope": {"rotary": rotary(3, interleaved=True)},
    "whole vectors and a remainder": {"width": 70, "rotary": rotary(19)},
    "soft cap": {"softcap": 2.0},
    "sink logits": {"sink_logits": True, "group": 3},
    "past the trained length": {"trained_length": 160},
    "sliding window": {"window": 270},
}


def both(spec, tokens, pieces=None, **shape):
    layers = [Layer(spec, use_kernels, **shape) for use_kernels in (True, False)]
    inputs = layers[0].random(tokens)
    return layers, [layer.feed(*inputs, pieces) for layer in layers]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spec", SPECS)
def test_kernels_read_and_choose_as_the_reference_does(spec, shape):
    (fast, plain), (got, expected) = both(spec, 330, [1, 2, 30, 1, 96, 200], **SHAPES[shape])
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert fast.counts == plain.counts
    assert not fast.layout.bank or fast.counts["merges"] + fast.counts["deaths"] > 0


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bits", ["8/4", "8", "4", "4/16"])
def test_kernels_quantise_as_the_reference_does(bits, shape):
    """A number that lies between two codes may go either way, so a few outputs differ by one step of a code."""
    spec = f"adaptive:budget=80,bits={bits}"
    (fast, plain), (got, expected) = both(spec, 560, [1, 2, 30, 1, 96, 430], **SHAPES[shape])
    assert (got - expected).abs().mean() < 1e-5 and (got - expected).abs().max() < 5e-3
    assert fast.counts == plain.counts and fast.counts["merges"] + fast.counts["deaths"] > 0
    for mine, theirs in zip(*(stored(layer.memory) for layer in (fast, plain)), strict=True):
        assert mine["bank_keys"].dtype == torch.uint8
        assert (mine["bank_keys"] != theirs["bank_keys"]).float().mean() < 0.01
        assert bits == "4/16" or (mine["bank_values"] != theirs["bank_values"]).float().mean() < 0.01


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sizes", [(200, 45, 17), (1, 2, 5)])
def test_kernels_pool_as_the_reference_does(sizes, shape):
    budgets = pooling(*sizes[: SHAPES[shape].get("heads", 2)])
    spec, pieces = "adaptive:budget=112,bits=16", [1, 2, 30, 1, 96, 430]
    (fast, plain), (got, expected) = both(spec, 560, pieces, budgets=budgets, **SHAPES[shape])
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert fast.counts == plain.counts and fast.counts["merges"] > 200
    assert shape != "sliding window" or sizes[0] == 1 or fast.counts["deaths"]  # so some slots were free


@pytest.mark.parametrize("spec", SPECS)
def test_either_path_continues_the_state_of_the_other(spec):
    mixed, plain = Layer(spec), Layer(spec, use_kernels=False)
    for turn in range(4):
        inputs = mixed.random(83, seed=turn)
        mixed.memory.use_kernels = turn % 2 == 0
        torch.testing.assert_close(mixed.feed(*inputs), plain.feed(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spec", ["adaptive:budget=128", "sink:4,60", "tiered"])
def test_half_precision_is_stored_as_torch_rounds_it(spec, dtype):
    (fast, plain), (got, expected) = both(spec, 200, dtype=dtype, rotary=Rotary())
    assert torch.equal(fast.tiers.keys, plain.tiers.keys)
    assert (got - expected).abs().mean() < 1e-3


@pytest.mark.parametrize("pieces", [[1199, 1], [1170, 30]])
def test_a_sink_logit_counts_once_however_many_splits_there_are(pieces):
    _, (got, expected) = both("exact", 1200, pieces, sink_logits=True)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("use_kernels", [True, False])
def test_extreme_sink_logits_take_everything_or_nothing(use_kernels):
    layer, plain = Layer("exact", use_kernels), Layer("exact", use_kernels)
    layer.sink_logits, inputs = torch.tensor([1e4, -1e4, -torch.inf, 200]).bfloat16(), layer.random(9)
    expected = plain.feed(*inputs) * torch.tensor([0, 1, 1, 0])[:, None]
    torch.testing.assert_close(layer.feed(*inputs, [8, 1]), expected, atol=1e-6, rtol=0)


def test_sink_logits_that_the_kernels_would_read_past_are_refused():
    layer = Layer("exact")
    layer.sink_logits = torch.zeros(2)
    with pytest.raises(UnsupportedError, match="one sink logit for each query head"):
        layer.feed(*layer.random(1))


def test_a_deferred_leak_is_paid_alike_at_the_end_of_an_epoch():
    _, (got, expected) = both("kmeans:m=8,leak=0.01", 1100, heads=1)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@fuzzed(25)
@given(
    st.sampled_from([*SPECS, "adaptive:budget=100"]),
    st.lists(st.integers(1, 90), min_size=1, max_size=8),
    st.booleans(),
)
def test_the_kernels_give_the_same_however_a_text_is_cut(spec, pieces, half):
    whole, cut = (Layer(spec, dtype=torch.bfloat16 if half else torch.float32, trained_length=160) for _ in range(2))
    inputs = whole.random(sum(pieces))
    torch.testing.assert_close(cut.feed(*inputs, pieces), whole.feed(*inputs), atol=1e-2 if half else 1e-5, rtol=0)
    assert cut.counts == whole.counts


@pytest.mark.parametrize("spec", SPECS)
def test_the_kernels_are_what_runs_by_default(spec, monkeypatch):
    monkeypatch.delattr(reference, "step")
    layer = Layer(spec)
    assert layer.feed(*layer.random(40)).abs().sum() > 0


def test_threads_change_no_result():
    usual, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            layer = Layer("adaptive:budget=80", heads=5, retrieval=(1, 3))
            results.append(layer.feed(*layer.random(500, rows=3), 70))
    finally:
        torch.set_num_threads(usual)
    assert results[0].all() and torch.equal(*results)
