"""A few tokens through all layers in one launch."""

from functools import wraps

import pytest
import torch
from torch.nn.utils import prune
from transformers.models.llama import modeling_llama

import tieredkv
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.kernels.cpu import pool
from tieredkv.runtimes.transformers.families import FUSED
from tieredkv.runtimes.transformers.linear import is_x86

pytestmark = pytest.mark.skipif(not is_x86(), reason="other processors keep the model's own code")
OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 20},
    "qwen3": {"head_dim": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
}


@pytest.fixture
def launches(monkeypatch):
    sizes, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda tasks: sizes.append(len(tasks)) or run(tasks))
    return sizes


@torch.no_grad()
def varied(model_type="llama", dtype=torch.float32, **options):
    """A new model's biases are 0 and its gains 1, which would hide their misuse."""
    model = tiny_model(model_type, dtype, **options)
    for weight in model.parameters():
        weight += (weight.dim() == 1) * 0.3 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", FUSED)
def test_it_is_one_launch_and_gives_what_the_models_own_code_does(model_type, dtype, launches):
    model, ids = varied(model_type, dtype, **OPTIONS.get(model_type, {})), random_ids(36, rows=2)
    fused, plain = (tieredkv.attach(model, "sink:2,28") for _ in range(2))
    got = logits_of(model, ids, fused, [4] + [1] * 32)
    assert len(launches) == 33
    model.model.forward.fuses = False
    expected = logits_of(model, ids, plain, [4] + [1] * 32)
    assert len(launches) > 33 * 10 and divergence(expected, got) < (1e-6 if dtype == torch.float32 else 1e-4)


def test_it_goes_on_across_folds_and_the_repack():
    model, ids = varied(), random_ids(200)
    fused, whole = (tieredkv.attach(model, "adaptive:budget=80,bits=16,heads=retrieval") for _ in range(2))
    torch.testing.assert_close(logits_of(model, ids, fused, 3), logits_of(model, ids, whole), atol=5e-4, rtol=0)
    assert fused.counts == whole.counts and fused.counts["deaths"]


def doubled(forward):
    return wraps(forward)(lambda *args: 2 * forward(*args))


class DoubledLinear(torch.nn.Linear):
    forward = doubled(torch.nn.Linear.forward)


CHANGES = {
    "hook": lambda mlp, _: mlp.act_fn.register_forward_hook(lambda _, __, out: 2 * out),
    "forward": lambda mlp, _: setattr(mlp.up_proj, "forward", doubled(mlp.up_proj.forward)),
    "class": lambda mlp, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", doubled(type(mlp).forward)),
    "module": lambda mlp, _: setattr(mlp, "act_fn", torch.nn.GELU()),
    "subclass": lambda mlp, _: setattr(mlp.up_proj, "__class__", DoubledLinear),
    "pruning": lambda mlp, _: prune.l1_unstructured(mlp.up_proj, "weight", 0.5),
    "weights": lambda mlp, _: setattr(mlp.up_proj, "weight", torch.nn.Parameter(torch.randn(64, 96).T)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_is_changed_between_two_tokens_keeps_its_meaning(change, monkeypatch):
    model, ids = varied(), random_ids(2)
    cache, before = tieredkv.attach(model, "exact"), logits_of(model, ids)[:, 1:]
    logits_of(model, ids[:, :1], cache)
    CHANGES[change](model.model.layers[1].mlp, monkeypatch)
    if change == "class":  # the first layer has changed too
        logits_of(model, ids[:, :1], cache := cache.emptied())
    got = logits_of(model, ids[:, 1:], cache)
    torch.testing.assert_close(got, logits_of(model, ids)[:, 1:], atol=2e-4, rtol=0)
    assert (got - before).abs().max() > 0.01


def test_an_id_that_the_model_lacks_leaves_the_cache_whole():
    model = varied()
    cache = tieredkv.attach(model, "exact")
    with pytest.raises(IndexError):
        logits_of(model, torch.tensor([[999]]), cache)
    torch.testing.assert_close(
        logits_of(model, random_ids(3), cache), logits_of(model, random_ids(3)), atol=2e-4, rtol=0
    )


def test_a_patched_decoder_and_another_kind_of_norm_run_their_own_code(monkeypatch):
    def same(model):
        got = logits_of(model, random_ids(3), tieredkv.attach(model, "exact"))
        torch.testing.assert_close(got, logits_of(model, random_ids(3)), atol=2e-4, rtol=0)

    (model := varied()).model.layers[0].input_layernorm = torch.nn.RMSNorm(64)
    same(model)
    stock = modeling_llama.LlamaModel.forward
    shifted = wraps(stock)(lambda self, input_ids, **options: stock(self, input_ids + 1, **options))
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", shifted)
    same(varied())


def test_a_refused_step_does_not_grow_a_state_past_what_its_file_can_say(tmp_path):
    model = varied()
    logits_of(model, random_ids(256), cache := tieredkv.attach(model, "exact"))
    with pytest.raises(IndexError):
        logits_of(model, torch.tensor([[999]]), cache)
    cache.save(tmp_path / "state")
    assert tieredkv.load(model, tmp_path / "state").tokens_seen == 256
