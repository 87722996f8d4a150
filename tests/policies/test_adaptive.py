import pytest
import torch

from tests.layers import Layer, rotary
from tieredkv.memory.layout import Layout
from tieredkv.memory.rules import FoldRule
from tieredkv.torch.fold import pool, select
from tieredkv.torch.slots import Slots


def random_slots(count, width=8):
    torch.manual_seed(0)
    ones = torch.ones(1, count)
    return Slots(torch.randn(1, count, width), torch.randn(1, count, width), torch.randn(1, count), *[ones] * 4)


def test_a_merged_slot_never_outscores_its_members_together():
    slots, probe = random_slots(6), torch.randn(8)
    merged = pool(slots, torch.zeros(1, 6, dtype=torch.long), slots.bias + slots.keys @ probe, "bound")
    queries = torch.cat([probe[None], 3 * torch.randn(500, 8)])
    together = (slots.bias + queries @ slots.keys[0].T).logsumexp(1)
    alone = merged.bias[0, 0] + queries @ merged.keys[0, 0]
    assert (alone <= together + 1e-5).all()
    assert alone[0].item() == pytest.approx(together[0].item(), abs=1e-5)
    assert merged.occupied.tolist() == [[True] + 5 * [False]]
    assert merged.count[0, 0] == 6


def test_keys_that_differ_where_no_query_looks_merge_first():
    slots = random_slots(12)
    slots.keys[0, 3], slots.keys[0, 7] = slots.keys[0, 5], slots.keys[0, 9]
    slots.values[0, 3] = slots.values[0, 7] = 0
    slots.values[0, 5] = slots.values[0, 9] = 0.1
    slots.keys[0, 3, 0] += 1
    slots.keys[0, 7, 1] += 2
    for looked_at, expected in ((0, (7, 9)), (1, (3, 5))):
        probes = torch.zeros(1, 2, 8)
        probes[0, 1, looked_at] = 1
        sources, targets = select(FoldRule(True, 0, 0, 0), Layout(0, 16, 16), slots, 1, probes)
        assert (sources.item(), targets.item()) == expected


def test_evict_drops_the_least_attended():
    slots = random_slots(5)
    slots.attention[0] = torch.tensor([3.0, 0.5, 2.0, 0.1, 9.0])
    sources, targets = select(FoldRule(False, 0, 0, 0), Layout(0, 16, 16), slots, 2, torch.empty(0))
    assert (sources.tolist(), targets) == ([[3, 1]], None)


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("policy", ["adaptive:heads=uniform,bits=8,", "adaptive:heads=uniform,bits=16,", "evict:"])
def test_a_token_that_keeps_being_attended_survives(policy, use_kernels):
    layer = Layer(f"{policy}budget=100", use_kernels, rotary=rotary(0))
    queries, keys, values = layer.random(800)
    queries[..., 0], keys[:, :, 50, 0], values[:, :, 50] = 4, 16, 7
    assert layer.feed(queries, keys, values)[:, -1].min() > 6.9
    assert layer.counts["merges"] + layer.counts["deaths"] > 1000
