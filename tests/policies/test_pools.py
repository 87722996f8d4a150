"""A head that keeps its highest scores whole, and pools the rest."""

import pytest
import torch

from tests.layers import Layer, one_layer, rotary, stored
from tests.policies.test_sharing import scorer
from tieredkv.memory import rules
from tieredkv.memory.policies.head_budgets import LEARNED, MERGING, POOLING, RETRIEVES

SPEC = "adaptive:budget=128,bits=16"
both_paths = pytest.mark.parametrize("use_kernels", [True, False])


def by_first_number(use_kernels, slots, rule=POOLING[LEARNED], **shape):
    """One head, in which a token scores the first number of its value, less 8."""
    budgets = one_layer((rule, slots), scorer=scorer([-8.0]))
    return Layer(SPEC, use_kernels, budgets=budgets, heads=1, group=1, rotary=rotary(0), **shape)


@both_paths
def test_high_scores_stay_whole_and_the_mass_of_the_rest_is_kept(use_kernels, monkeypatch):
    monkeypatch.setattr(rules, "POOL_GAIN", 1.0)  # the reference's pools then keep all of it
    layer, facts = by_first_number(use_kernels, 120), slice(10, 1500, 50)
    queries, keys, values = layer.random(1600)
    values[..., facts, 0] = 9
    layer.feed(0 * queries, keys, values)  # with no query to favour a key, a pool's mass is the sum of its members'
    bank = layer.tiers.bank
    is_fact = (bank.values[0, :, None] == values[0, 0, facts]).all(-1)
    assert (is_fact.sum(0) == 1).all() and not bank.bias[0, is_fact.any(1)].any()
    assert torch.equal(bank.keys[0, is_fact.int().argmax(0)], keys[0, 0, facts])

    demoted, mass = layer.layout.demoted(0, 1600), bank.bias[0].exp()
    assert layer.counts["merges"] == len(demoted) - 120 and not layer.counts["deaths"]
    assert mass.min() == 1 and 121 < mass.sum() < 1.001 * len(demoted)
    if not use_kernels:
        assert mass.sum().item() == pytest.approx(len(demoted), rel=1e-4)
        torch.testing.assert_close(mass @ bank.values[0], values[0, 0, demoted].sum(0), atol=1e-2, rtol=1e-4)


@both_paths
@pytest.mark.parametrize("rule", [POOLING, MERGING])
def test_a_slot_that_a_window_freed_gives_no_score_to_the_one_that_it_joins(rule, use_kernels):
    layer = by_first_number(use_kernels, 100, rule[LEARNED], window=200)
    queries, keys, values = layer.random(600)
    values[..., 0] = values[..., 0].clamp(max=2)
    values[..., ::10, 0] = 4  # these stay until they leave the window
    layer.feed(queries, keys, values)
    bank = layer.tiers.bank
    assert layer.counts["deaths"] > 30 and bank.score[bank.occupied].max() < -2


@pytest.mark.parametrize("rule", [POOLING, MERGING])
def test_mass_stays_bounded_far_past_the_trained_length_and_a_single_token_keeps_its_own(rule):
    layer, masses = by_first_number(True, 120, rule[LEARNED], trained_length=256), []
    for seed in range(10):
        queries, keys, values = layer.random(6400, seed=seed)
        values[..., -1000, 0] = 9
        layer.feed(0 * queries, keys, values)
        masses.append(layer.tiers.bank.bias.exp().sum().item())
    assert min(masses) > 120 and max(masses) < 4 * 256  # of 64,000 tokens
    bank = layer.tiers.bank
    assert bank.bias.min() == 0
    assert rule is MERGING or bank.bias[(bank.values == values[0, 0, -1000]).all(-1)].tolist() == [0]


def test_a_pooling_head_stores_no_weights():
    layer = Layer(SPEC, budgets=one_layer((POOLING[RETRIEVES], 50), (MERGING[RETRIEVES], 50)))
    layer.feed(*layer.random(300))
    for name in ("attention", "ring_attention", "count"):
        assert [bool(head[name].numel()) for head in stored(layer.memory)] == [False, True]
