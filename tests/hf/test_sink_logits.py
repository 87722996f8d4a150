"""gpt-oss, in which each query head has a learned logit that takes a share of every softmax."""

import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.fit.attention import Attention
from tieredkv.runtimes.transformers import cache_argument

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "truncate": False}


def gpt_oss(length=1024, layers=("sliding_attention", "full_attention"), dtype=torch.float32):
    model = tiny_model(
        "gpt_oss",
        dtype,
        head_dim=16,
        num_local_experts=2,
        num_experts_per_tok=2,  # all, so that no choice between near equals can part two paths
        sliding_window=24,
        num_hidden_layers=len(layers),
        layer_types=list(layers),
        max_position_embeddings=length,
        rope_parameters=YARN | {"original_max_position_embeddings": length // 4},
    )
    for index, each in enumerate(sinks_of(model)):
        each.data.copy_(torch.tensor([6.0, 2.0, 4.0, 8.0]).roll(index))
    return model


def sinks_of(model):
    return [layer.self_attn.sinks for layer in model.model.layers]


@pytest.mark.parametrize("use_kernels", [True, False])
def test_exact_before_folding_and_flat_after(use_kernels):
    model, ids = gpt_oss(), random_ids(150, rows=2)
    stock, cache = logits_of(model, ids), tieredkv.attach(model, "adaptive:budget=256")
    cache.memory.use_kernels = use_kernels
    torch.testing.assert_close(logits_of(model, ids, cache, [1, 60, 1, 88]), stock, atol=2e-4, rtol=0)
    logits_of(model, ids, cache)
    early = cache.nbytes
    assert logits_of(model, random_ids(600, rows=2), cache).isfinite().all()
    assert cache.nbytes == early and cache.counts["merges"]

    for each in sinks_of(model):
        each.data.fill_(-100)
    assert (logits_of(model, ids) - stock).abs().mean() > 0.1, "the sink logits are too small to matter"


def test_padded_rows_generate_as_the_stock_model_does():
    model, ids = gpt_oss(), random_ids(60, rows=2)
    options = {"attention_mask": (torch.arange(60) >= torch.tensor([[0], [30]])).long(), "max_new_tokens": 8}
    ours = cache_argument(model, tieredkv.attach(model, "exact"))
    assert torch.equal(model.generate(ids, **options, **ours), model.generate(ids, **options))


def test_bfloat16_is_about_as_near_to_float32_as_the_stock_model_is():
    model, ids = gpt_oss(dtype=torch.bfloat16), random_ids(80)
    stock, ours = logits_of(model, ids), logits_of(model, ids, tieredkv.attach(model, "exact"), [79, 1])
    precise = logits_of(model.float(), ids)
    assert (ours - precise).abs().mean() < 1.5 * (stock - precise).abs().mean()


@pytest.mark.parametrize(("spec", "pins_at"), [("evict:budget=256", 68), ("adaptive:budget=256,heads=uniform", 49)])
def test_past_the_age_cap_a_token_is_read_as_the_stock_model_reads_one_at_the_cap(spec, pins_at):
    """With one layer a key depends on its token alone, so the stock model can be given the positions and the leak."""
    model, ids, age = gpt_oss(128, ["full_attention"]), random_ids(129), torch.arange(128.0, -1, -1)
    held, leak = age.clamp(max=64), (age - 64).clamp(min=0) / 64
    held[:4], leak[:4] = pins_at - torch.arange(4), 0
    inputs = {"position_ids": (128 - held).long()[None], "attention_mask": -leak.expand(1, 1, 129, 129)}
    expected, got = logits_of(model, ids, **inputs)[0, -1], logits_of(model, ids, tieredkv.attach(model, spec))[0, -1]
    assert (got - expected).abs().max() < 2e-4 < (logits_of(model, ids)[0, -1] - expected).abs().max() / 20


def test_the_same_after_save_and_load(tmp_path):
    model, ids = gpt_oss(), random_ids(340)
    logits_of(model, ids[:, :300], cache := tieredkv.attach(model, "adaptive:budget=96"))
    cache.save(tmp_path / "state")
    loaded = tieredkv.load(twin := gpt_oss(), tmp_path / "state")
    assert cache.counts["merges"]
    assert torch.equal(logits_of(twin, ids[:, 300:], loaded), logits_of(model, ids[:, 300:], cache))


@pytest.mark.parametrize("spec", ["exact", "tiered:e=64,m=4"])  # the second takes the unrolled step
def test_sink_logits_get_the_stock_models_gradient(spec):
    model, ids = gpt_oss().train(), random_ids(40)
    weights = [*sinks_of(model), model.model.embed_tokens.weight]
    got, expected = (
        torch.autograd.grad(model(ids, labels=ids, **options).loss, weights)
        for options in (cache_argument(model, tieredkv.attach(model, spec)), {})
    )
    assert all(each.abs().max() > 1e-3 for each in expected)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)


def test_a_compiled_step_takes_them(graphs):
    model, ids = gpt_oss(), random_ids(30)
    step, cache = tieredkv.CompiledStep(model), tieredkv.attach(model, "exact")
    got = torch.stack([step(column, cache) for column in ids.split(1, 1)], 1)
    torch.testing.assert_close(got, logits_of(model, ids), atol=2e-4, rtol=0)
    assert len(graphs) == 1


def test_calibration_watches_the_stock_models_attention():
    model, ids = gpt_oss(), random_ids(40)
    cache = tieredkv.attach(model, "exact")
    attention, seen = Attention(cache.architecture.shapes), []

    def watch(layer, inputs):
        attention.add(layer, inputs)
        seen.append(torch.from_numpy(attention.of(layer, inputs)).flatten(0, 1)[None])

    cache.memory.watcher = watch
    logits_of(model, ids, cache)
    with torch.no_grad():
        torch.testing.assert_close(seen, model(ids, output_attentions=True).attentions, atol=1e-5, rtol=0)
