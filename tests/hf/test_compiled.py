"""The step under torch.compile. Only one test pays for inductor; the others run the graph that it would be given."""

import copy
import operator
import pickle

import pytest
import torch
from torch._dynamo.utils import counters

import tieredkv
from tests.hf.test_families import MIXED
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.runtimes.transformers import cache_argument, linear

SPEC = "adaptive:budget=80,bits=16"  # it repacks, and no number lies between two codes


def stepped(step, ids, cache):
    return torch.stack([step(column, cache) for column in ids.split(1, 1)], 1)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"max_position_embeddings": 96}),
        ("gpt2", {"num_hidden_layers": 1}),
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 1.0, **MIXED}),
    ],
)
def test_one_graph_serves_every_position_fold_and_cache(graphs, model_type, options):
    model, ids = tiny_model(model_type, **options), random_ids(130)
    step = tieredkv.CompiledStep(model)
    for spec, tokens in ((SPEC, 130), ("tiered:e=4,m=8", 20), ("exact", 3)):
        plain, compiled = (tieredkv.attach(model, spec) for _ in range(2))
        expected = logits_of(model, ids[:, :tokens], plain)
        with torch.inference_mode(spec == "exact"):
            torch.testing.assert_close(stepped(step, ids[:, :tokens], compiled), expected, atol=5e-4, rtol=0)
        assert compiled.counts == plain.counts and (spec == "exact" or plain.counts["merges"])
        assert compiled.memory.rows[0].history == plain.memory.rows[0].history
    tieredkv.CompiledStep(model)(ids[:, :1], compiled)
    assert len(graphs) == 1
    targets = [node.target for node in graphs[0].graph.nodes]
    assert (torch.nn.functional.linear in targets) != linear.is_x86() and operator.neg not in targets


def test_one_more_graph_serves_every_batch(graphs):
    model = tiny_model("gpt_neox", num_hidden_layers=1)
    step = tieredkv.CompiledStep(model)
    for rows in (2, 3, 40):
        ids = random_ids(4, rows)
        got = stepped(step, ids, tieredkv.attach(model, "sink"))
        torch.testing.assert_close(got, logits_of(model, ids), atol=2e-4, rtol=0)
    assert len(graphs) == 1


def test_inductor_gives_the_same_logits_and_keeps_its_work():
    model, ids = tiny_model("qwen2", num_hidden_layers=1), random_ids(100)
    for name, parameter in model.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter)
    expected = logits_of(model, ids, tieredkv.attach(model, SPEC))
    for each in (model, copy.deepcopy(model)):
        counters.clear()
        got = stepped(tieredkv.CompiledStep(each), ids, tieredkv.attach(each, SPEC))
        torch.testing.assert_close(got, expected, atol=5e-4, rtol=0)
        assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


def test_a_caller_can_compile_the_model_with_padding():
    model, ids = tiny_model("gpt2", num_hidden_layers=1), random_ids(120, rows=2)
    mask = (torch.arange(120) >= torch.tensor([[0], [25]])).long()
    expected = logits_of(model, ids, tieredkv.attach(model, SPEC), attention_mask=mask)
    compiled, cache = torch.compile(model, fullgraph=True, backend="aot_eager"), tieredkv.attach(model, SPEC)
    counters.clear()
    with torch.no_grad():
        pieces = zip(ids.split(10, 1), mask.split(10, 1), strict=True)
        outputs = [compiled(part, attention_mask=real, **cache_argument(model, cache)) for part, real in pieces]
    got = torch.cat([output.logits for output in outputs], 1)
    torch.testing.assert_close(got[mask.bool()], expected[mask.bool()], atol=5e-4, rtol=0)
    assert counters["stats"]["unique_graphs"] == 1 and outputs[-1][1] is cache and cache.tokens_seen == 120
    assert model.config._attn_implementation == "sdpa"


def test_a_refusal_names_its_cause_and_changes_nothing(graphs):
    model = tiny_model("gpt2", num_hidden_layers=1, max_position_embeddings=8)
    cache, step, token = tieredkv.attach(model, "exact"), tieredkv.CompiledStep(model), random_ids(1)
    logits_of(model, random_ids(8), cache)
    for ids, given, message in [
        (token, cache, "stops at 8 tokens"),
        (random_ids(2), cache, r"ids \[rows, 1\]"),
        (token.float(), cache, "whole numbers"),
        (token + 211, cache, "ids from 0 to 210"),
        (token, None, "a cache from tieredkv.attach"),
        (token, tieredkv.attach(tiny_model(), "exact"), "another model"),
    ]:
        with pytest.raises(tieredkv.TieredKVError, match=message):
            step(ids, given)
    tieredkv.detach(model)
    with pytest.raises(tieredkv.StateError, match="attached"):
        step(token, cache)
    assert cache.tokens_seen == 8 and cache.fork()


def test_a_missing_compiler_is_named(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch._inductor, "compile", fail)
    model = tiny_model(num_hidden_layers=1)
    cache = tieredkv.attach(model, "exact")
    with pytest.raises(tieredkv.UnsupportedError, match=r"cannot be compiled.*No working C\+\+ compiler"):
        tieredkv.CompiledStep(model)(random_ids(1), cache)
    assert logits_of(model, random_ids(3), cache).isfinite().all()


def test_each_copy_of_a_cache_has_its_own_handle():
    cache = tieredkv.attach(model := tiny_model(), "sink")
    logits_of(model, random_ids(3), cache, 1)
    for twin in (cache, cache.fork(), cache.emptied(), pickle.loads(pickle.dumps(cache))):
        assert tieredkv.TieredCache.of(twin.handle) is twin


def test_what_cannot_be_compiled_is_refused_by_name():
    with pytest.raises(tieredkv.UnsupportedError, match="language-model head"):
        tieredkv.CompiledStep(tiny_model().model)
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(tieredkv.UnsupportedError, match="dynamic RoPE"):
        tieredkv.CompiledStep(model)(random_ids(1), tieredkv.attach(model, "exact"))


def test_a_copy_of_a_step_runs_a_16_bit_model(graphs):
    model, ids = tiny_model(dtype=torch.bfloat16, num_hidden_layers=1), random_ids(6)
    cache = tieredkv.attach(model, "exact")
    step = copy.deepcopy(tieredkv.CompiledStep(model))
    assert divergence(logits_of(model, ids), stepped(step, ids, cache).float()) < 1e-3
