"""The differentiable step."""

import pytest
import torch

from tests.layers import Layer, pooling, rotary

FOLDING = {
    "exact": None,
    "sink:2,10": None,
    "evict:budget=80": "deaths",
    "adaptive:budget=80,bits=16,heads=uniform": "merges",
    "adaptive:budget=80,bits=16": "merges",
    "kmeans:m=6": "merges",
    "kmeans:m=6,rope=reindex,pins=1": "merges",
    "tiered:e=4,m=6,nerode=8,tau=9,tv=1.2": "nerode_merges",
    "tiered:e=4,m=6,nerode=8,tau=9,tv=1.2,merge=max,g=1,rope=none": "nerode_merges",
}


@pytest.mark.parametrize("spec", FOLDING)
def test_gradcheck_while_folding(spec):
    layers, tokens = [], 150 if "budget" in spec else 26

    def read(*inputs):
        layers.append(Layer(spec, dtype=torch.float64, trained_length=96 if "budget" in spec else 16))
        return layers[-1].feed(*inputs, differentiable=True)

    inputs = [each.requires_grad_() for each in Layer(spec, dtype=torch.float64).random(tokens)]
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(read, inputs, fast_mode=True, atol=1e-7, rtol=1e-5)
    assert not FOLDING[spec] or layers[0].counts[FOLDING[spec]]


def test_gradcheck_while_pooling_and_every_pooled_token_gets_a_gradient():
    def read(*inputs):
        layer = Layer("adaptive:budget=80,bits=16", dtype=torch.float64, budgets=pooling(20, 2), trained_length=96)
        return layer.feed(*inputs, differentiable=True)

    inputs = [each.requires_grad_() for each in Layer("exact", dtype=torch.float64).random(150)]
    assert torch.autograd.gradcheck(read, inputs, fast_mode=True, atol=1e-7, rtol=1e-5)
    for gradient in torch.autograd.grad(read(*inputs)[:, -1].sum(), inputs[1:]):
        assert gradient.abs().sum(-1).min() > 0


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("spec", ["adaptive:budget=90,bits=16,heads=uniform", "tiered:e=2,m=4"])
def test_a_gradient_reaches_a_token_that_lives_only_in_a_centroid(spec, use_kernels):
    layer = Layer(spec, use_kernels)
    queries, keys, values = (each.requires_grad_() for each in layer.random(161))
    layer.feed(queries, keys, values, differentiable=True)[:, -1].sum().backward()
    assert layer.layout.pins + layer.layout.bank < 40  # so most of the first 96 have no slot of their own
    assert values.grad[:, :, :96].abs().sum(-1).min() > 0 and keys.grad[:, :, :96].abs().sum(-1).min() > 0


def test_gradients_pass_through_a_repack_and_quantisation():
    layer = Layer("adaptive:budget=80,heads=uniform")
    queries, keys, values = (each.requires_grad_() for each in layer.random(300))
    layer.feed(queries, keys, values, differentiable=True)[:, -1].sum().backward()
    assert layer.counts["merges"] and layer.layout.quantised
    assert keys.grad.abs().sum(-1).min() > 0 and values.grad.abs().sum(-1).min() > 0


@pytest.mark.parametrize("spec", ["adaptive:budget=80", "tiered:e=2,m=4"])
def test_gradients_stop_where_a_call_begins(spec):
    layer = Layer(spec)
    queries, keys, values = (each.requires_grad_() for each in layer.random(160))
    layer.feed(queries, keys, values, 100, differentiable=True)[:, -1].sum().backward()
    assert not values.grad[:, :, :100].any() and values.grad[:, :, -2:].all()


@pytest.mark.parametrize(
    ("spec", "options", "event"),
    [
        ("kmeans:m=8,leak=0.1,floor=0.9,beta=0.5", {"softcap": 2.0}, "deaths"),
        ("kmeans:m=8,pins=2", {"sink_logits": True}, "merges"),
        ("kmeans:m=8,rope=reindex,pins=3,birth=dpmeans", {"trained_length": 40, "rotary": rotary(4, True)}, "refusals"),
        ("tiered:e=5,m=12,nerode=7,tau=9,tv=1.0,pins=2", {"window": 60}, "nerode_merges"),
        ("tiered:e=5,m=12,nerode=7,tau=9,tv=1.0,merge=max,rope=none,beta=0", {}, "nerode_merges"),
        ("tiered:e=5,m=12,nerode=7,tau=9,tv=1.0,merge=max,rope=reindex", {}, "nerode_merges"),
    ],
)
def test_the_unrolled_step_is_the_reference(spec, options, event):
    real = torch.arange(190) >= torch.tensor([[0], [175]])
    results = []
    for use_kernels in (True, False):
        layer = Layer(spec, use_kernels, **options)
        inputs = [each.requires_grad_() for each in layer.random(190, rows=2)]
        out = layer.feed(*inputs, [20, 170], real, differentiable=True)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)))
        results.append([out, *(each.grad for each in inputs), layer.counts])
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)
    assert layer.counts[event]


@pytest.mark.parametrize("spec", ["exact", "adaptive:budget=80,bits=16", "tiered:e=4,m=6"])
def test_gradcheck_of_sink_logits(spec):
    def read(queries, sink_logits):
        layer = Layer(spec, dtype=torch.float64)
        layer.sink_logits = sink_logits
        return layer.feed(queries, keys, values, differentiable=True)

    queries, keys, values = Layer(spec, dtype=torch.float64).random(100)
    inputs = queries.requires_grad_(), torch.arange(1.0, 5.0).double().requires_grad_()
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(read, inputs, fast_mode=True, atol=1e-7, rtol=1e-5)


def test_the_unrolled_step_follows_the_leak_across_an_epoch():
    results = []
    for use_kernels in (True, False):
        layer = Layer("tiered:e=3,m=8,leak=0.01")
        with torch.no_grad():
            layer.feed(*layer.random(1010))
        layer.memory.use_kernels = use_kernels
        inputs = [each.requires_grad_() for each in layer.random(30, seed=1)]
        results.append(torch.autograd.grad(layer.feed(*inputs, differentiable=True).square().sum(), inputs))
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)
