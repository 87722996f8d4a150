"""A step that is laid out beforehand scores its own tokens, and is held to the reference and the policies' scores."""

import ctypes

import pytest
import torch

from tests.layers import Layer, rotary, stored
from tieredkv.kernels.cpu.jit import address_of
from tieredkv.kernels.cpu.job import STEP
from tieredkv.kernels.cpu.step import step_layer
from tieredkv.kernels.cpu.workspace import Workspaces
from tieredkv.memory.codecs import FLOAT32
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.head_budgets import LEARNED, MERGING, RETRIEVES, HeadBudgets
from tieredkv.memory.policies.scorer import LEVELS, Scorer
from tieredkv.memory.step import Arrival, whole_step

RULES = [LEARNED, RETRIEVES, MERGING[LEARNED], MERGING[RETRIEVES]]


def scored_layer(spec, width, hidden):
    layer, generator = Layer(spec, heads=4, width=width, rotary=rotary(width // 2)), torch.Generator().manual_seed(0)
    sizes = (2 * width, 1 + hidden), (1 + hidden,), (hidden,), (LEVELS,)
    scorer = Scorer(*(torch.randn(2, *size, generator=generator) / 4 for size in sizes)).serialised()
    budgets = HeadBudgets((tuple(zip(RULES, (70, 50, 90, 40), strict=True)),), scorer)
    layer.memory = Memory(layer.memory.policy, (layer.shape,), budgets)
    return layer


def feed(layer, inputs, neighbours=0):
    """One row's [heads, tokens, width], in as few steps as its repack allows."""
    outputs, left = [], [each[0].transpose(0, 1) for each in inputs]
    while len(left[0]):
        count = min(len(left[0]), layer.memory.only_row().tokens_to_repack)
        batch, out = layer.memory.begin([torch.zeros(count)]), torch.empty(count, *left[0].shape[1:])
        step = whole_step(batch, (Arrival(layer.shape.heads, layer.shape.width**-0.5, 0.0, neighbours),))
        places = [(x.data_ptr(), FLOAT32, 4 * x.stride(0), 4 * x.stride(1)) for x in (*left, out)]
        step.words[0, STEP.names.index("q") :][:16] = [word for each in places for word in each]
        spaces = Workspaces(1, step.workspace_bytes)
        assert not step.is_done
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(address_of(step_layer))(step.words.ctypes.data, spaces.address, 0, 1)
        assert step.is_done
        batch.finish(natively=True)
        outputs.append(out)
        left = [each[count:] for each in left]
    return torch.cat(outputs)[None]


@pytest.mark.parametrize(("pins", "width", "hidden"), [(4, 32, 16), (0, 22, 3), (21, 16, 50)])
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
