import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tests.stream.vocabularies import letters
from tieredkv.runtimes.base import runtime_of


def test_caches_of_any_age_and_layout_advance_together_as_they_would_alone():
    model, caches = tiny_model(), []
    for pins, age in ((4, 0), (4, 60), (20, 200), (4, 5)):
        caches.append(cache := tieredkv.attach(model, "adaptive:budget=80,bits=16"))
        cache.pin(pins)
        if age:
            logits_of(model, random_ids(age), cache, [age - 1, 1])
    ids, twins = random_ids(42, rows=4, seed=1), [cache.fork() for cache in caches]
    alone = torch.cat([logits_of(model, row[None], twin, 1) for row, twin in zip(ids, twins, strict=True)])
    together = logits_of(model, ids[:, :40], tieredkv.TieredCache.joined(caches), 1)
    after = torch.cat([logits_of(model, row[None, 40:], cache, 1) for row, cache in zip(ids, caches, strict=True)])
    torch.testing.assert_close(torch.cat([together, after], 1), alone, atol=2e-4, rtol=0)
    assert [cache.tokens_seen for cache in caches] == [42, 102, 242, 47] and caches[1].counts["merges"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_one_step_prefills_some_rows_and_decodes_others(model_type):
    tokenizer = letters()
    runtime = runtime_of(model := tiny_model(model_type), tokenizer)
    caches = [runtime.new_cache(spec) for spec in ("adaptive:budget=80,bits=16", "sink:2,20", "exact", "kmeans:m=8")]
    twins, passes = [cache.fork() for cache in caches], []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape))
    for seed, lengths in enumerate([(100, 1, 3, 1), (1, 300, 600, 1), (1, 1, 1, 2), (40, 1, 1, 1)]):
        ids = [random_ids(length, seed=seed + row) for row, length in enumerate(lengths)]
        alone = torch.cat([logits_of(model, row, twin)[:, -1] for row, twin in zip(ids, twins, strict=True)])
        passes.clear()
        together = torch.from_numpy(
            runtime.step([(cache, row[0].tolist()) for cache, row in zip(caches, ids, strict=True)])
        )
        torch.testing.assert_close(together, alone, atol=5e-4, rtol=0)
        assert passes == [(1, sum(lengths))]
    assert [cache.memory.rows[0].history for cache in caches] == [twin.memory.rows[0].history for twin in twins]
