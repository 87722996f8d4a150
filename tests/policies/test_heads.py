"""A budget for each head, the quantised bank, and what retrieval heads keep."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.layers import Layer, attention, rotary
from tests.state.fuzzing import fuzzed
from tieredkv.memory.policies.head_budgets import MERGES, RETRIEVES
from tieredkv.memory.policies.sharing import best_heads
from tieredkv.torch.repack import STRETCH, repack

both_paths = pytest.mark.parametrize("use_kernels", [True, False], ids=["kernels", "reference"])


@pytest.mark.parametrize(("width", "least"), [(16, 256), (32, 256), (64, 80)])
def test_at_every_budget_the_opening_holds_three_quarters_of_it(width, least):
    """In 16 bits, where bookkeeping weighs most."""
    for budget in range(least, least + 100):
        plans = Layer(f"adaptive:budget={budget}", width=width, dtype=torch.bfloat16).memory.plans[0]
        assert min(plan.repack_at for plan in plans) + 1 >= 3 * budget / 4


@fuzzed(30)
@given(
    budget=st.integers(100, 700),
    pins=st.integers(0, 20),
    options=st.sampled_from(["", "bits=4", "bits=8", "bits=16", "heads=uniform"]),
    width=st.sampled_from([48, 64]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_three_quarters_of_the_budget_stay_exact_and_it_is_never_exceeded(budget, pins, options, width, dtype):
    layer = Layer(f"adaptive:budget={budget},pins={pins},{options}", heads=3, group=1, width=width, dtype=dtype)
    whole = Layer(f"adaptive:budget={2 * budget},pins={pins}", heads=3, group=1, width=width, dtype=dtype)
    inputs, allowed = layer.random(3 * budget // 4), budget * layer.shape.token_bytes
    assert torch.equal(layer.feed(*inputs), whole.feed(*inputs))
    assert layer.memory.nbytes <= allowed
    layer.feed(*inputs)
    assert layer.layout.bank != layer.memory.plans[0][-1].layout.bank or options == "bits=16"
    assert 0.98 * allowed < layer.memory.nbytes <= allowed


def test_a_smaller_head_takes_fewer_bytes_and_fewer_bits_give_more_slots():
    slots = []
    for bits in ("16", "8", "8/4", "4"):
        layer = Layer(f"adaptive:budget=256,bits={bits}", heads=4, width=64, dtype=torch.bfloat16, retrieval=(2,))
        layer.feed(*layer.random(300))
        retrieving, others = layer.parts
        assert (len(retrieving.keys), len(others.keys)) == (1, 3)
        assert retrieving.layout.nbytes(retrieving.shape) > 2 * others.layout.nbytes(others.shape)
        slots.append(len(retrieving.bank))
    assert slots == sorted(set(slots)) and slots[-1] > 3 * slots[0]


def test_a_large_opening_is_repacked_stretch_by_stretch_and_no_token_is_dropped():
    layer = Layer("adaptive:budget=2000", group=1)
    position = layer.memory.plans[0][0].repack_at
    layer.feed(*layer.random(position))
    before = layer.tiers.bank.count.sum()
    packed = repack(layer.memory.plans[0][1], layer.tiers)
    assert position > 3 * STRETCH > len(packed.bank) and packed.bank.occupied.all()
    assert packed.bank.count.sum().item() == pytest.approx(before.item(), rel=1e-4)


def test_the_best_heads_come_from_layers_that_fold():
    scores = [[9, 9, 9], [0, 2, 0], [0, 0, 0], [3, 0.5, 1]]
    assert best_heads(scores, [False, True, True, True]) == ((), (1,), (), (0, 1, 2))
    assert best_heads([[0.01, 0.5, 0, 0, 0]], [True]) == ((1,),)


@both_paths
def test_a_retrieval_head_that_has_room_loses_only_by_rounding(use_kernels):
    layer = Layer("adaptive:budget=128,bits=8", use_kernels, heads=3, retrieval=(1,))
    inputs = layer.random(400)
    error = (layer.feed(*inputs, 90) - attention(layer.shape, *inputs))[0, 300:].abs().mean((0, 2))
    assert error[2:4].max() < 1e-3 and error[[0, 1, 4, 5]].min() > 1e-2


@both_paths
def test_pinned_tokens_and_the_ring_are_not_quantised(use_kernels):
    layer = Layer("adaptive:budget=100,bits=4", use_kernels)
    queries, keys, values = layer.random(292)
    layer.feed(queries, keys, values)
    for head, part in enumerate(layer.parts):
        assert part.layout.quantised
        for stored, given_ in ((part.keys, keys), (part.values, values)):
            assert torch.equal(stored[0], torch.cat([given_[0, head, :4], given_[0, head, -32:]]))


@both_paths
def test_a_bias_takes_back_what_a_key_of_four_bits_loses_for_the_mean_query(use_kernels):
    layer = Layer("adaptive:budget=200,bits=4,heads=uniform", use_kernels, rotary=rotary(0))
    queries, keys, values = layer.random(400)
    layer.feed(queries + 3, keys, values)
    assert layer.counts["merges"] == 0
    bank, given_ = layer.tiers.bank.first(380), keys[0, :, 4:384]
    lost = 3 * layer.shape.width**-0.5 * (given_ - bank.keys).sum(-1)
    assert (lost - bank.bias).std() < 0.3 * lost.std()


@both_paths
def test_a_novel_run_that_nothing_attends_to_outlives_the_bank_only_in_a_retrieval_head(use_kernels):
    layer = Layer("adaptive:budget=100", use_kernels, group=1, rotary=rotary(0))
    queries, keys, values = layer.random(2000)
    keys[..., 0] += 4
    fact = slice(300, 305)
    keys[:, :, fact, 0] -= 4
    queries[:, :, -5:] = 30 * keys[:, :, fact]
    queries[:, :, -5:, 0] -= 60
    out = layer.feed(queries, keys, values)[0, -5:].transpose(0, 1)
    assert layer.parts[0].layout.bank < 500 and layer.counts["deaths"] > 1400
    retrieving, merging = (out - values[0, :, fact]).abs().mean((1, 2))
    assert retrieving < 0.15 and merging > 0.3


@both_paths
def test_a_retrieval_head_keeps_its_newest_tokens_and_lets_old_novelty_fade(use_kernels):
    layer = Layer("adaptive:budget=100", use_kernels, rotary=rotary(0), trained_length=100_000)
    layer.feed(*layer.random(6400))
    bank = layer.parts[0].bank
    assert set(range(17, len(bank) // 8)) <= set(bank.age[0].tolist()) != set()
    assert len(bank) > 8 * 20 and (bank.age < 1600).sum() > 3 * (bank.age > 4800).sum() > 0


def test_a_lone_retrieval_head_leaves_the_slots_past_the_trained_length_to_the_rest():
    short, long = (Layer("budget=256", heads=16, trained_length=n).memory.budgets for n in (2048, 65536))
    assert short.most_slots(RETRIEVES) == 2048 < long.most_slots(RETRIEVES)
    assert short.most_slots(MERGES) > 2 * long.most_slots(MERGES)
