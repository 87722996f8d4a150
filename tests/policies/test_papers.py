"""K-Means Memory and Tiered Memory on constructed inputs, on both paths."""

import math
from functools import partial

import pytest
import torch

from tests.layers import Layer, rotary
from tieredkv.torch.papers import slot_bias
from tieredkv.torch.rotary import rotate_by


@pytest.fixture(params=[True, False], ids=["kernels", "reference"])
def plain(request):
    """Makes a layer of one head with no rotation, so that keys are stored as they are given."""
    return partial(Layer, use_kernels=request.param, heads=1, group=1, width=4, rotary=rotary(0))


def feed(layer, keys, values=None, query=(1.0, 1.0, 0.0, 0.0)):
    keys = torch.tensor(keys, dtype=torch.float32)[None, None]
    values = torch.ones_like(keys) if values is None else torch.tensor(values, dtype=torch.float32)[None, None]
    return layer.feed(torch.tensor(query).expand_as(keys), keys, values)


def along(*coordinates):
    return [[x, 0, 0, 0] for x in coordinates]


def masses(layer):
    position = layer.memory.rows[0].history.length
    return slot_bias(layer.memory.policy, layer.tiers.bank, position).exp()[0].tolist()


def test_a_full_bank_merges_into_the_nearest_centroid_by_mass(plain):
    layer = plain("kmeans:m=2,leak=0")
    feed(layer, along(0, 10, 1, 2), along(3, 0, 6, 0))
    bank = layer.tiers.bank
    assert bank.keys[0, :, 0].tolist() == pytest.approx([1, 10])
    assert bank.values[0, :, 0].tolist() == pytest.approx([3, 0])
    assert bank.age[0].tolist() == pytest.approx([(4 + 2 + 1) / 3, 3])
    assert masses(layer) == pytest.approx([3, 1])
    assert (layer.counts["births"], layer.counts["merges"]) == (2, 2)


def test_the_score_gains_beta_times_log_mass(plain):
    layer = plain("kmeans:m=1,leak=0,beta=0.5")
    out = feed(layer, along(0, 0, 0, 0, 0), along(1, 1, 1, 1, 0))
    assert out[0, -1, 0, 0] == pytest.approx(2 / 3)


def test_mass_leaks_by_a_share_with_each_token_across_epochs(plain):
    layer = plain("kmeans:m=2,leak=0.002,floor=0")
    feed(layer, along(100, *[0] * 1099))
    assert masses(layer) == pytest.approx([0.998**1099, (1 - 0.998**1099) / 0.002], rel=1e-3)


def test_a_centroid_below_the_floor_frees_its_slot_for_the_next_token(plain):
    layer = plain("kmeans:m=2,leak=0.1,floor=0.5")
    feed(layer, along(100, 0, 0, 0, 0, 0, 0))
    assert layer.counts["deaths"] == 0
    feed(layer, along(1))
    assert (layer.counts["deaths"], layer.counts["births"]) == (1, 3)
    assert layer.tiers.bank.keys[0, :, 0].tolist() == [1, 0]


def test_keys_far_apart_where_no_probe_looks_merge_and_their_slot_is_reused(plain):
    layer = plain("tiered:e=1,m=3,nerode=3,leak=0")
    feed(layer, [[1, 0, 50, 0], [3, 0, 50, 0], [1, 0, -50, 0]])
    assert layer.counts["nerode_merges"] == 1
    assert masses(layer) == pytest.approx([2, 1, 0])
    assert layer.tiers.bank.keys[0, 0].tolist() == [1, 0, 0, 0]
    feed(layer, along(9))
    assert layer.tiers.bank.keys[0, 2].tolist() == [9, 0, 0, 0]
    assert layer.counts["merges"] == 0


def test_one_probe_that_tells_keys_apart_blocks_the_merge_until_it_leaves_the_buffer(plain):
    for probes, merges in ((2, 0), (1, 1)):
        layer = plain(f"tiered:e=1,m=3,nerode=2,probes={probes}")
        feed(layer, [[1, 0, 50, 0]], query=(0.0, 0.0, 1.0, 0.0))
        feed(layer, [[1, 0, -50, 0]])
        assert layer.counts["nerode_merges"] == merges


@pytest.mark.parametrize(("key_gap", "value_gap", "merges"), [(0.39, 0.09, 1), (0.41, 0, 0), (0, 0.11, 0)])
def test_scores_must_agree_within_tau_and_values_within_tv(plain, key_gap, value_gap, merges):
    layer = plain("tiered:e=1,m=3,nerode=2,tau=0.2,tv=0.05")
    feed(layer, along(0, key_gap), along(0, value_gap))
    assert layer.counts["nerode_merges"] == merges


@pytest.mark.parametrize(("rule", "mass"), [("sum", 4), ("max", 1)])
def test_the_merge_rule_sets_the_merged_mass(plain, rule, mass):
    layer = plain(f"tiered:e=1,m=4,nerode=4,leak=0,merge={rule}")
    feed(layer, along(0, 0, 0, 0))
    assert masses(layer) == pytest.approx([mass, 0, 0, 0])


def test_mass_is_conserved_under_sum_with_no_leak(plain):
    layer = plain("tiered:e=8,m=16,nerode=8,tau=1.5,tv=1,leak=0")
    layer.feed(*layer.random(300))
    assert layer.counts["merges"] and layer.counts["nerode_merges"]
    assert sum(masses(layer)) == pytest.approx(300 - 7, rel=1e-4)


def test_the_gate_refuses_a_familiar_token_and_hears_only_demoted_ones(plain):
    layer = plain("tiered:e=3,m=8,nerode=0,g=1")
    feed(layer, along(0, 4, 5, 20, 1000, -1000))
    assert (layer.counts["births"], layer.counts["refusals"]) == (3, 1)
    first_mean = 4 + 0.05 * (1 - 4)
    assert layer.tiers.registers.item() == pytest.approx(first_mean + 0.05 * (15.5 - first_mean), abs=1e-3)


def test_the_ring_holds_the_last_e_tokens_exactly(plain):
    layer = plain("tiered:e=3,m=1,nerode=0,leak=0")
    out = feed(layer, along(0, 0, 0, 0, 1, 2), along(0, 0, 6, 1, 2, 3))
    weights = [3, 1, math.exp(0.5), math.exp(1)]
    assert out[0, -1, 0, 0] == pytest.approx((3 * 2 + weights[1] + 2 * weights[2] + 3 * weights[3]) / sum(weights))


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize(("rope", "turns"), [("none", 0), ("reindex", 1)])
def test_unturned_keys_are_pooled_and_reindex_turns_them_by_their_clamped_age(rope, turns, use_kernels):
    layer = Layer(f"kmeans:m=2,leak=0,rope={rope}", use_kernels, heads=1, group=1, trained_length=20)
    queries, keys, values = layer.random(31)
    keys[:, :, 0] += 4
    out = layer.feed(queries * 0.2, keys, values)[0, -1, 0]
    pooled = [torch.stack([x[0, 0, 0], x[0, 0, 1:30].mean(0), x[0, 0, 30]]) for x in (keys, values)]
    turned = rotate_by(layer.shape.rotary, pooled[0], -turns * torch.tensor([19, 15, 0]))
    weights = (turned @ queries[0, 0, -1] * 0.2 / 4 + torch.tensor([1, 29, 1]).log()).softmax(0)
    torch.testing.assert_close(out, weights @ pooled[1], atol=1e-5, rtol=0)


BASE = {"e": 4, "m": 16, "nerode": 8, "tau": 2, "tv": 1.1, "leak": 0.02}
CHANGES = ["m=17", "leak=0.03", "floor=0.2", "beta=0.5", "birth=dpmeans", "rope=none", "rope=reindex", "pins=2"]
TIERED_CHANGES = ["e=5", "nerode=9", "nerode=0", "tau=2.5", "tv=1.3", "g=1.1", "merge=max", "probes=4"]


@pytest.mark.parametrize(
    ("policy", "change"), [("kmeans", each) for each in CHANGES] + [("tiered", x) for x in CHANGES + TIERED_CHANGES]
)
def test_every_option_changes_the_result(policy, change):
    base = BASE if policy == "tiered" else {"m": 16, "leak": 0.02}
    outputs = []
    for options in (base, base | dict([change.split("=")])):
        layer = Layer(f"{policy}:" + ",".join(f"{name}={value}" for name, value in options.items()))
        outputs.append(layer.feed(*layer.random(400)))
    assert (outputs[0] - outputs[1]).abs().max() > 0.01
