"""A model is prepared once, and no pass waits for another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.runtimes.transformers import cache_argument

SPEC = "adaptive:budget=80"


@pytest.mark.parametrize("second", ["another model", "the same model", "the stock model"])
def test_two_passes_are_between_their_layers_at_once(second):
    models = [tiny_model()] * 2 if second != "another model" else [tiny_model(), tiny_model("gpt_neox")]
    specs, ids = [SPEC, None if second == "the stock model" else SPEC], random_ids(130)
    caches = [spec and tieredkv.attach(model, spec) for model, spec in zip(models, specs, strict=True)]
    both_here = threading.Barrier(1, timeout=60)

    def meet(*_):
        both_here.wait()

    for model in set(models):
        model.base_model.layers[1].register_forward_pre_hook(meet)

    def read(model, cache):
        return logits_of(model, ids, cache and cache.fork(), [120, 1, 9])

    expected, both_here = list(map(read, models, caches)), threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(read, models, caches)), expected, atol=1e-5, rtol=0)


def test_a_pass_changes_nothing_on_the_model():
    model, seen = tiny_model(), []
    cache = tieredkv.attach(model, SPEC)

    def look(*_):
        seen.append([dict(vars(each)) for each in (model.config, *model.modules())])

    model.model.layers[1].register_forward_pre_hook(look)
    look()
    logits_of(model, random_ids(41), cache, [40, 1])
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_stock_pass_inside_ours_is_the_stock_model_also_when_checkpointing_runs_it_again():
    outer, inner, ids, losses = tiny_model().train(), tiny_model(seed=1).train(), random_ids(9), []
    for model in (outer, inner):
        model.gradient_checkpointing_enable()
    expected = inner(ids, labels=ids).loss
    inner(ids, **cache_argument(inner, tieredkv.attach(inner, "exact")))
    cache = tieredkv.attach(outer, "exact")  # before the hook, which would see the probe's passes
    outer.model.norm.register_forward_hook(lambda *_: losses.append(inner(ids, labels=ids).loss))
    outer(ids, **cache_argument(outer, cache))
    losses[0].backward()
    assert torch.equal(losses[0], expected)
