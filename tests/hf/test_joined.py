import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model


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
