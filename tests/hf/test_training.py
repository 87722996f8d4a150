"""A model in training mode, with a cache of ours."""

import pytest
import torch

import tieredkv
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.runtimes.transformers import cache_argument

SPECS = ["adaptive:budget=80,heads=retrieval", "tiered:e=4,m=12"]


def train_on(model, ids, spec):
    """Two chunks, each with a backward pass of its own."""
    cache, outputs = tieredkv.attach(model, spec), []
    model.zero_grad()
    for chunk in ids.chunk(2, 1):
        outputs.append(model(chunk, labels=chunk, **cache_argument(model, cache)))
        outputs[-1].loss.backward()
    assert cache.tokens_seen == ids.shape[1] and (cache.counts["merges"] or spec.startswith(("sink", "evict")))
    return outputs, [each.grad for each in model.parameters()], cache


@pytest.mark.parametrize(
    "spec", [*SPECS, "adaptive:budget=80,bits=4", "sink:2,20", "evict:budget=80", "kmeans:m=16,rope=reindex"]
)
def test_training_gives_the_logits_of_inference(spec):
    model, ids = tiny_model(), random_ids(160)
    expected = logits_of(model, ids, tieredkv.attach(model, spec))
    got = torch.cat([each.logits for each in train_on(model.train(), ids, spec)[0]], 1)
    assert divergence(expected, got) < 1e-5 < 1e-2 < divergence(logits_of(model, ids), got)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("model_type", "reentrant"), [("llama", False), ("gpt_neox", True)])
@pytest.mark.parametrize("spec", SPECS)
def test_gradient_checkpointing_changes_nothing(spec, model_type, reentrant):
    model, ids = tiny_model(model_type).train(), random_ids(160, rows=2)
    plain, gradients, cache = train_on(model, ids, spec)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    runs = []
    model.base_model.layers[1].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    checkpointed, again, same_cache = train_on(model, ids, spec)
    assert len(runs) == 4 and same_cache.counts == cache.counts and model.config._attn_implementation == "sdpa"
    torch.testing.assert_close([each.loss for each in checkpointed], [each.loss for each in plain])
    torch.testing.assert_close(again, gradients)
