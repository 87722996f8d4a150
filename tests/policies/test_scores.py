"""A selection rule is one class with one method in PyTorch, and the kernels select by it."""

import re
from dataclasses import dataclass

import pytest
import torch

import tieredkv
from tests.layers import Layer, rotary, stored
from tests.models import divergence, logits_of, random_ids, tiny_model
from tests.policies.outside import Longest, register_policies
from tests.policies.test_registry import MANUAL
from tieredkv.memory.policies import registry
from tieredkv.torch import reference


@pytest.fixture(autouse=True)
def _policies(monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", dict(registry._POLICIES))
    register_policies()
    example = next(code for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "score_tokens" in code)
    exec(example, names := {"__name__": __name__})
    tieredkv.register_policy(names["KeyNorm"])


@pytest.mark.parametrize("pieces", [1, [5, 90, 1, 304]])
@pytest.mark.parametrize(
    ("spec", "event"), [("key-norm:budget=100,pins=7", "deaths"), ("longest:budget=100", "merges")]
)
def test_a_new_rule_runs_on_the_kernels_as_on_the_reference(spec, event, pieces, monkeypatch):
    fast, plain = (Layer(spec, use_kernels, trained_length=160) for use_kernels in (True, False))
    inputs = plain.random(400, rows=2)
    expected = plain.feed(*inputs)
    monkeypatch.delattr(reference, "step")
    torch.testing.assert_close(fast.feed(*inputs, pieces), expected, atol=1e-4, rtol=0)
    assert fast.counts == plain.counts and fast.counts[event] > 1000
    torch.testing.assert_close(*([each["registers"] for each in stored(x.memory)] for x in (fast, plain)))


def test_the_bank_holds_the_tokens_with_the_highest_scores():
    layer = Layer("key-norm:budget=100", rotary=rotary(0))
    queries, keys, values = layer.random(640)
    layer.feed(queries, keys, values, 50)
    bank = layer.tiers.bank
    shortest = keys[0, :, 4:608].norm(dim=-1).topk(len(bank), largest=False).values
    torch.testing.assert_close(bank.keys.norm(dim=-1).sort().values, shortest)


def test_each_token_is_scored_once_in_each_layer_and_all_layers_together_while_decoding():
    calls = []

    @tieredkv.register_policy
    @dataclass(frozen=True)
    class Watched(Longest):
        name = "watched"

        def score_tokens(self, tokens):
            calls.append((tokens.positions, tokens.layers.tolist(), tokens.heads.tolist()))
            return super().score_tokens(tokens)

    model, ids = tiny_model(), random_ids(130)
    cache = tieredkv.attach(model, "watched:budget=80")
    got = logits_of(model, ids, cache, [100] + [1] * 30)
    assert calls == [
        (range(4, 64), [0, 0], [0, 1]),
        (range(4, 64), [1, 1], [0, 1]),
        (range(64, 96), [0, 0, 1, 1], [0, 1] * 2),
    ]
    assert all(each["registers"].tolist() == [[92], [92]] for each in stored(cache.memory))
    assert divergence(logits_of(model, ids, tieredkv.attach(model, "longest:budget=80")), got) < 1e-6


def test_scores_of_the_wrong_size_are_refused(monkeypatch):
    monkeypatch.setattr(Longest, "score_tokens", lambda self, tokens: tokens.keys[0, :, 0])
    with pytest.raises(tieredkv.SpecError, match=r"longest must give scores of size \[2, 28\], not \[28\]"):
        (layer := Layer("longest")).feed(*layer.random(70))


def test_a_state_names_its_rule_and_no_other_version_continues_it(tmp_path, monkeypatch):
    model = tiny_model()
    cache = tieredkv.attach(model, "longest:budget=80")
    logits_of(model, random_ids(200), cache)
    cache.save(tmp_path / "state")
    assert torch.equal(
        *(logits_of(model, random_ids(70), each) for each in (tieredkv.load(model, tmp_path / "state"), cache))
    )
    monkeypatch.setattr(Longest, "rule_version", 2)
    with pytest.raises(tieredkv.StateError, match="filled by the rule 'longest/1', and its memory now has 'longest/2'"):
        tieredkv.load(model, tmp_path / "state")
