import copy
import subprocess
import sys

import pytest
import torch
from transformers.models.llama import modeling_llama

import tieredkv
from tests.models import logits_of, random_ids, tiny_model


def test_importing_patches_nothing():
    script = """
from transformers import AttentionInterface
before = set(AttentionInterface().keys())
from tieredkv import attach
from tieredkv import Stream
assert set(AttentionInterface().keys()) == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_an_attached_model_without_our_cache_is_the_stock_model(model_type):
    model, ids = tiny_model(model_type), random_ids(50, rows=2)
    mask = (torch.arange(50) >= torch.tensor([[0], [20]])).long()

    def results():
        return logits_of(model, ids, attention_mask=mask), model.generate(ids, attention_mask=mask, max_new_tokens=5)

    before = results()
    logits_of(model, ids, tieredkv.attach(model, "sink:2,8"))
    torch.testing.assert_close(results(), before, atol=0, rtol=0)


def test_detach_leaves_the_model_as_it_was():
    model = tiny_model()
    before = [set(vars(module)) for module in model.modules()], model.config.to_dict()
    tieredkv.attach(model)
    cache = tieredkv.attach(model)
    logits_of(model, random_ids(5), cache)
    tieredkv.detach(model)
    tieredkv.detach(model)
    assert ([set(vars(module)) for module in model.modules()], model.config.to_dict()) == before
    with pytest.raises(tieredkv.StateError, match="not attached"):
        logits_of(model, random_ids(5), cache)
    tieredkv.attach(model)
    logits_of(model, random_ids(5), cache)
    assert cache.tokens_seen == 10


def test_a_copy_of_an_attached_model_runs_its_own_weights():
    model, ids = tiny_model(), random_ids(20)
    tieredkv.attach(model)
    twin = copy.deepcopy(model)
    twin.load_state_dict(tiny_model(seed=1).state_dict())
    expected = logits_of(tiny_model(seed=1), ids)
    torch.testing.assert_close(logits_of(twin, ids, tieredkv.attach(twin)), expected, atol=1e-4, rtol=0)


def test_a_cache_of_another_model_is_refused():
    first, second = tiny_model(seed=0), tiny_model(seed=1)
    tieredkv.attach(second)
    with pytest.raises(tieredkv.StateError, match="another model"):
        logits_of(second, random_ids(5), tieredkv.attach(first))


@pytest.mark.parametrize("version", ["4.57.1", "5.16.1"])
def test_a_version_below_the_range_gets_a_message(version, monkeypatch):
    model = tiny_model()
    monkeypatch.setattr("tieredkv.runtimes.transformers.versions.transformers.__version__", version)
    with pytest.raises(tieredkv.UnsupportedError, match=f"transformers 5.17 to 5.27, not {version}"):
        tieredkv.attach(model)


@pytest.mark.parametrize(("version", "dtype"), [("5.28.0.dev0", torch.float32), ("6.0.0", torch.bfloat16)])
def test_a_newer_version_is_tried_once_and_warned_of(version, dtype, monkeypatch, recwarn):
    model = tiny_model(dtype=dtype, attention_dropout=0.5).train()
    monkeypatch.setattr("tieredkv.runtimes.transformers.versions.transformers.__version__", version)
    random_state = torch.get_rng_state()
    caches = [tieredkv.attach(model, "exact") for _ in range(2)]
    assert [f"transformers {version} is newer" in str(each.message) for each in recwarn] == [True]
    assert model.training and not caches[0].tokens_seen and torch.equal(torch.get_rng_state(), random_state)


def turn_the_other_way(model, monkeypatch):
    stock = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: -stock(x))


def rename_the_frequencies(model, monkeypatch):
    rotary = model.model.rotary_emb
    vars(rotary)["inv_freq"] = rotary._buffers.pop("inv_freq")  # by which buffer the frequencies are found


def go_round_our_attention(model, monkeypatch):
    for layer in model.model.layers:
        del layer.self_attn.is_causal  # by which an attention module is known


def read_the_prompt_again(model, monkeypatch):
    monkeypatch.setattr(tieredkv.TieredCache, "get_seq_length", lambda *_: 0)


@pytest.mark.parametrize(
    "change", [turn_the_other_way, rename_the_frequencies, go_round_our_attention, read_the_prompt_again]
)
def test_a_newer_version_that_fails_the_check_is_refused(change, monkeypatch):
    model = tiny_model()
    monkeypatch.setattr("tieredkv.runtimes.transformers.versions.transformers.__version__", "5.29.0")
    change(model, monkeypatch)
    with pytest.raises(tieredkv.UnsupportedError, match=r"does not work with transformers 5.29.0 \(.+\): install"):
        tieredkv.attach(model, "exact")
    assert "forward" not in vars(model.model)


def test_a_budget_beyond_main_memory_is_refused_before_it_is_taken(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr("os.sysconf", lambda name: 4096)
    with pytest.raises(tieredkv.SpecError, match="this machine has"):
        tieredkv.attach(model, "adaptive:budget=64MiB")
