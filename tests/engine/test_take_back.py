"""A row that takes tokens back is as if it had never read them."""

import random

import pytest
import torch

from tests.layers import Layer, pooling, stored
from tieredkv import StateError
from tieredkv.memory.memory import Memory
from tieredkv.torch.replay import Replay

CASES = {
    "repack": ("adaptive:budget=128", {}),
    "ages capped": ("adaptive:budget=96,bits=16,heads=uniform", {"trained_length": 128}),
    "model's window": ("adaptive:budget=128", {"window": 200, "softcap": 5.0, "sink_logits": True}),
    "pools": ("adaptive:budget=128", {"budgets": pooling(150, 3), "trained_length": 256}),
    "pools in a window": ("adaptive:budget=128", {"budgets": pooling(150, 40), "window": 200}),
    "bfloat16": ("adaptive:budget=128", {"dtype": torch.bfloat16}),
    "evict": ("evict:budget=96", {}),
    "ring shorter than a draft": ("sink:4,12", {}),
    "growth": ("exact", {}),
    "clusters": ("tiered:e=8,m=32", {}),
}


def assert_same(memory, other, tolerance=0):
    for row, twin in zip(memory.rows, other.rows, strict=True):
        assert (row.history, row.columns_seen, row.nbytes) == (twin.history, twin.columns_seen, twin.nbytes)
    torch.testing.assert_close(stored(memory), stored(other), atol=tolerance, rtol=0)


def draft_through(layer, plain, tokens):
    """`plain` reads only the tokens that `layer` keeps. Returns how many passes were copied, and how many taped."""
    chance, copied = random.Random(0), []
    while plain.memory.columns_seen < tokens:
        inputs, row = layer.random(count := chance.randint(2, 30), seed=len(copied)), layer.memory.only_row()
        kept = chance.choice([0, 1, count, chance.randrange(count)])
        row.set_mark(count)
        layer.feed(*inputs)
        copied.append(isinstance(row.mark.tape, Replay))
        row.take_back(count - kept)
        if kept:
            plain.feed(*(each[:, :, :kept] for each in inputs))
        if plain.memory.columns_seen:
            assert_same(layer.memory, plain.memory)
    return sum(copied), len(copied) - sum(copied)


@pytest.mark.parametrize("case", CASES)
def test_the_core_leaves_no_trace_of_them_and_copies_a_row_only_when_it_moves(case):
    spec, options = CASES[case]
    layer = Layer(spec, **options)
    copied, taped = draft_through(layer, Layer(spec, **options), 600)
    assert taped > 3 * copied > 0
    assert any(layer.counts.values()) == bool(layer.layout.bank)


def test_nor_does_the_reference():
    layer = Layer("adaptive:budget=128", use_kernels=False)
    assert draft_through(layer, Layer("adaptive:budget=128", use_kernels=False), 200)[1] == 0 < layer.counts["merges"]


def test_a_row_that_grows_in_stages_has_the_size_that_its_length_implies():
    layers = [Layer("adaptive:budget=1024"), Layer("adaptive:budget=1024")]
    for each in layers:
        each.memory = Memory(each.memory.policy, (each.shape,), each.memory.budgets, auto=True)
    assert draft_through(*layers, 600)[0] >= 3


@pytest.mark.parametrize("use_kernels", [True, False])
def test_padded_rows_take_back_different_numbers_over_two_steps(use_kernels):
    layer, counts = Layer("adaptive:budget=128", use_kernels), [0, 7, 33]
    layer.feed(*layer.random(210, rows=3))
    before, inputs, real = layer.memory.fork(), layer.random(40, rows=3, seed=1), torch.ones(3, 40, dtype=torch.bool)
    real[1, 30:36] = False
    for row in layer.memory.rows:
        row.set_mark(40)
    layer.feed(*inputs, 20, real)
    drafted = layer.memory
    for at, (row, count) in enumerate(zip(drafted.rows, counts, strict=True)):
        row.take_back(count)
        layer.memory = before.with_rows([before.rows[at]])
        layer.feed(*(each[at, None, :, : 40 - count] for each in inputs), 20, real[at, None, : 40 - count])
    assert_same(drafted, before, 0 if use_kernels else 1e-5)  # a copy reads both steps as one


def test_only_what_follows_a_mark_can_be_taken_back():
    layer = Layer("adaptive:budget=128")
    layer.feed(*layer.random(20))
    (row,) = layer.memory.rows
    row.set_mark(8)
    layer.feed(*layer.random(5))
    with pytest.raises(StateError, match="take back 5 of its tokens, not 6"):
        row.take_back(6)
    with pytest.raises(StateError, match="take back 0"):
        row.copy().take_back(1)
    layer.feed(*layer.random(4))
    with pytest.raises(StateError, match="take back 0"):
        row.take_back(1)
    assert row.history.length == 29
