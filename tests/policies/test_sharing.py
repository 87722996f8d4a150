"""A size for every head, and a score that lets new text in."""

import pytest
import torch

from tests.layers import Layer, rotary
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.adaptive import MOST_SENSITIVITY, SMALL_BUDGET
from tieredkv.memory.policies.head_budgets import LEARNED, MERGES, POOLING, RETRIEVES, Calibration
from tieredkv.memory.policies.scorer import HIGHEST, LEVELS, LOWEST, Scorer


def scorer(means, width=16, sensitivity=None):
    """A token's score is its head's mean plus the first number of its value."""
    weights = torch.zeros(len(means), 2 * width, 2)
    weights[:, width, 0], means = 1, torch.tensor(means)[:, None]
    shares = 1 - torch.distributions.Normal(means, 1).cdf(torch.linspace(LOWEST, HIGHEST, LEVELS))
    arrays = (each.numpy() for each in (weights, means.expand(-1, 2), torch.zeros(len(means), 1), shares))
    return Scorer(*arrays, sensitivity and torch.full((len(means),), sensitivity).numpy()).serialised()


def calibrated(spec, calibration, **shape):
    layer = Layer(spec, **shape)
    policy, shapes = layer.memory.policy, layer.memory.shapes
    layer.memory = Memory(policy, shapes, policy.head_budgets(shapes, calibration))
    return layer


@pytest.mark.parametrize(
    ("spec", "sensitivity", "key_bits"),
    [
        (f"budget={SMALL_BUDGET - 1}", MOST_SENSITIVITY, "4"),
        (f"budget={SMALL_BUDGET}", MOST_SENSITIVITY, "8"),
        ("budget=128", 1.1 * MOST_SENSITIVITY, "8"),
        ("budget=128", None, "8"),
        ("budget=128,heads=uniform", 1.0, "8"),
        ("budget=128,bits=8/4", 1.0, "8"),
        ("budget=128,bits=4", 50.0, "4"),
    ],
)
def test_keys_get_four_bits_only_in_a_small_budget_of_a_model_that_bears_them(spec, sensitivity, key_bits):
    memory = calibrated(spec, Calibration(list, scorer([-1.0, -9.0], sensitivity=sensitivity)), heads=2).memory
    assert {plan.packed.layout.key_codec for plan in memory.plans[0]} == {key_bits}
    budget = memory.policy.budget * memory.shapes[0].token_bytes
    assert 0.95 * budget < sum(plan.packed.layout.nbytes(plan.shape) for plan in memory.plans[0]) <= budget


@pytest.mark.parametrize("budget", [80, 128, 1000, 20_000])
@pytest.mark.parametrize("rule", [LEARNED, RETRIEVES])
def test_heads_that_want_more_get_more_and_the_budget_is_filled(rule, budget):
    offered = Calibration(
        lambda: [[3, 1.2, 0.5, 0.01, 0, 0]], scorer([-4.0, -4.5, -5.5, -9, -12, -12]) * (rule == LEARNED)
    )
    memory = calibrated(f"budget={budget}", offered, heads=6, width=16, trained_length=1 << 20).memory
    rules, slots = zip(*memory.budgets.layers[0], strict=True)
    assert rules[:2] == (POOLING[rule],) * 2 and rules[3:] == (MERGES,) * 3
    assert slots[0] > slots[1] > slots[2] >= slots[3] == slots[5] > 0
    assert 0.98 < memory.row_bytes / (budget * memory.shapes[0].token_bytes) <= 1


def test_the_released_sizes_are_kept_for_those_who_ask_and_for_models_tuned_with_them():
    offered = Calibration(lambda: [[3, 1, 0.5, 0.01, 0]], scorer([-4.0] * 5))
    asked = calibrated("budget=128,heads=retrieval", offered, heads=5).memory.budgets
    assert asked == calibrated("budget=128", offered._replace(has_two_sizes=True), heads=5).memory.budgets
    assert len(set(asked.layers[0])) == 2 and asked.retrieval_heads == ((0, 1),)


def test_a_head_keeps_what_scores_highest_and_after_a_million_tokens_new_text_still_gets_in():
    layer = calibrated(
        "budget=80", Calibration(list, scorer([-6.0, -15, -15, -15, -15])), heads=5, group=1, rotary=rotary(0)
    )
    queries, keys, values = layer.random(3200)
    values[0, 0, 100:3000:40, 0] = 6
    layer.feed(queries, keys, values)
    assert (layer.parts[0].bank.values[..., 0] > 5).sum() == 73

    values[..., 0] = 1e3  # the highest score that there is, in every slot
    layer.feed(queries, keys, values)
    filler = layer.random(25_000, seed=1)
    for _ in range(40):
        layer.feed(*filler)
    queries, keys, values = layer.random(3200, seed=2)
    values[0, 0, 100:3000:40, 0] = 6
    layer.feed(queries, keys, values)
    first = layer.parts[0].bank.values[..., 0]
    assert (first > 5).sum() == 73 and first.max() < 100


@pytest.mark.parametrize(("width", "least"), [(16, 256), (64, 80)])
def test_the_opening_of_heads_that_pool_is_within_the_budget_and_holds_three_quarters_of_it(width, least):
    for budget in range(least, least + 50):
        offered = Calibration(list, scorer([-4.0, -4.1], width))
        memory = calibrated(f"budget={budget}", offered, width=width, dtype=torch.bfloat16).memory
        assert budget > least or memory.budgets.layers[0][0][0] == POOLING[LEARNED]
        assert memory.row_bytes <= budget * memory.shapes[0].token_bytes and memory.exact_tokens + 1 >= 3 * budget / 4
