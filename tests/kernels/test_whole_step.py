"""The core scores and repacks by itself, and is held to the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.layers import Layer, rotary, stored
from tieredkv import native
from tieredkv.memory.formats import FLOAT32
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.head_budgets import LEARNED, MERGES, MERGING, POOLING, RETRIEVES, HeadBudgets
from tieredkv.memory.policies.scorer import LEVELS, Scorer
from tieredkv.memory.step import Step
from tieredkv.native.library import core
from tieredkv.torch import cpu
from tieredkv.torch.repack import repack_layer
from tieredkv.torch.tiers import Tiers

RULES = [LEARNED, RETRIEVES, MERGING[LEARNED], MERGING[RETRIEVES], POOLING[LEARNED], POOLING[RETRIEVES]]


def scored_layer(spec, width, hidden, dtype=torch.float32):
    layer, generator = (
        Layer(spec, dtype=dtype, heads=len(RULES), width=width, rotary=rotary(width // 2)),
        torch.Generator().manual_seed(0),
    )
    sizes = (2 * width, 1 + hidden), (1 + hidden,), (hidden,), (LEVELS,)
    scorer = Scorer(*(torch.randn(3, *size, generator=generator).numpy() / 4 for size in sizes)).serialised()
    budgets = HeadBudgets((tuple(zip(RULES, (70, 50, 90, 40, 150, 30), strict=True)),), scorer)
    layer.memory = Memory(layer.memory.policy, (layer.shape,), budgets)
    return layer


def feed(layer, inputs, neighbours=0):
    """One row's [heads, tokens, width], in as few steps as its repack allows."""
    outputs, left = [], [each[0].transpose(0, 1) for each in inputs]
    while len(left[0]):
        count = min(len(left[0]), layer.memory.only_row().tokens_to_repack)
        step, out = Step(layer.memory.rows, [np.zeros(count)]), torch.empty(count, *left[0].shape[1:])
        spans = step.spans_for_core(native.Threads())
        tensors = [(x.data_ptr(), FLOAT32, 4 * x.stride(0), 4 * x.stride(1)) for x in (*left, out)]
        record = np.array([(spans.ctypes.data, 1, *tensors, 0, layer.shape.width**-0.5, 0.0, neighbours)], native.STEP)
        assert core.tkv_attend(record.ctypes.data, *native.Threads())
        step.finish()
        outputs.append(out)
        left = [each[count:] for each in left]
    return torch.cat(outputs)[None]


@pytest.mark.parametrize(("pins", "width", "hidden"), [(4, 32, 16), (0, 22, 3), (21, 16, 50), (4, 32, 0)])
def test_the_kernels_score_as_the_policies_do(pins, width, hidden):
    fast, plain = (scored_layer(f"adaptive:budget=128,bits=16,pins={pins}", width, hidden) for _ in range(2))
    inputs, plain.memory.use_kernels = plain.random(700), False
    inputs[1] += 1  # keys have a mean
    torch.testing.assert_close(feed(fast, inputs), plain.feed(*inputs), atol=1e-4, rtol=0)
    assert fast.counts == plain.counts and min(fast.counts["merges"], fast.counts["deaths"]) > 1000
    for mine, its in zip(stored(fast.memory), stored(plain.memory), strict=True):
        for name in ("score", "registers"):
            assert its[name].any()
            torch.testing.assert_close(mine[name], its[name], atol=1e-3, rtol=1e-4)


def test_pairs_that_arrive_side_by_side_are_taken_as_halves():
    halves, side_by_side = (Layer("sink:4,28", width=16, rotary=rotary(6)) for _ in range(2))
    queries, keys, values = halves.random(50)
    order = [*(pair + half for pair in range(6) for half in (0, 6)), *range(12, 16)]
    got = feed(side_by_side, [queries[..., order].contiguous(), keys[..., order].contiguous(), values], neighbours=6)
    assert torch.equal(got, halves.feed(queries, keys, values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", ["8/4", "4/16", "16"])
@pytest.mark.parametrize("budget", [256, 1600])  # the larger one shrinks in several stretches
def test_the_core_repacks_as_the_reference_does(budget, bits, dtype):
    layer = scored_layer(f"adaptive:budget={budget},bits={bits}", 32, 4, dtype)
    (rules,) = layer.memory.budgets.layers  # one head is left with free slots, and one goes by attention
    budgets = replace(layer.memory.budgets, layers=((rules[0], (RETRIEVES, 2000), rules[2], (MERGES, 45), *rules[4:]),))
    layer.memory = Memory(layer.memory.policy, (layer.shape,), budgets)
    layer.feed(*layer.random(layer.memory.only_row().tokens_to_repack))
    parts = []
    for repacker in (cpu.repack, repack_layer):
        row = layer.memory.rows[0].copy()
        row.repack(0, repacker)
        program, arena = row.shards[0]
        parts.append([Tiers.unpack(arena, index, plan.shape) for index, plan in program.groups[0].items()])

    for mine, its in zip(*parts, strict=True):
        assert torch.equal(mine.events, its.events) and torch.equal(mine.bank.occupied, its.bank.occupied)
        for name in ("keys", "values", "ring_attention", "probes", "registers"):
            assert torch.equal(getattr(mine, name), getattr(its, name)), name
        torch.testing.assert_close(mine.ranges, its.ranges, atol=1e-4, rtol=1e-4 if dtype == torch.float32 else 1e-2)
        for name, expected in vars(its.bank).items():
            got, expected = getattr(mine.bank, name)[its.bank.occupied], expected[its.bank.occupied]
            assert (got - expected).norm() <= 0.02 * expected.norm() + 1e-4, name  # a code may round either way
    assert [bool(part.bank.occupied.all()) for part in parts[0]] == [True, False, True, True, True, True]
