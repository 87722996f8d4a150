"""One buffer for a row, and one table from which the reference and the kernels take their offsets."""

import mmap
import sys
from dataclasses import dataclass
from math import gcd

import numpy as np
import pytest
import torch

import tieredkv
from tests.layers import Layer, rotary
from tests.models import divergence, logits_of, random_ids, tiny_model
from tests.policies.outside import register_policies
from tieredkv.evaluate.inspection import inspect
from tieredkv.memory import formats
from tieredkv.memory.arena import FIELDS, Arena
from tieredkv.memory.policies import registry
from tieredkv.memory.program import Program
from tieredkv.memory.step import Projections
from tieredkv.torch import codecs, reference
from tieredkv.torch.batch import Batch


@pytest.fixture(autouse=True)
def _policies(monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", dict(registry._POLICIES))
    register_policies()


@pytest.mark.parametrize(("width", "dtype"), [(64, torch.bfloat16), (37, torch.float16), (22, torch.float64)])
def test_the_fields_of_all_heads_fill_the_arena_and_are_aligned(width, dtype):
    layer = Layer("uneven", heads=4, width=width, dtype=dtype)
    layer.feed(*layer.random(70))
    (arena,), pieces = layer.memory.rows[0].arenas, []
    for group, entries in enumerate(arena.table.entries):
        for name in FIELDS:
            if (view := arena.field(group, name)).numel():
                assert view.data_ptr() - arena.data.data_ptr() == entries[name][0]
                assert entries[name][0] % gcd(view[0, 0].nbytes, 64) == 0
                pieces.append((entries[name][0], entries[name][0] + view.nbytes))
    starts, ends = zip(*sorted(pieces), strict=True)
    assert (*starts, layer.memory.nbytes) == (0, *ends)


def test_every_head_can_have_its_own_rule_capacity_and_formats(monkeypatch):
    fast, plain = (Layer("uneven", use_kernels, heads=4, rotary=rotary(6)) for use_kernels in (True, False))
    inputs = plain.random(700)
    expected = plain.feed(*inputs)
    monkeypatch.delattr(reference, "step")
    difference = (fast.feed(*inputs, [60, 600] + [1] * 40) - expected).abs()
    assert difference.mean() < 1e-5 and difference.max() < 5e-3 and fast.counts == plain.counts
    assert sorted(len(part.bank) for part in fast.parts if part.bank.occupied.all()) == [1, 9, 70, 600]


def test_a_row_is_one_buffer_whose_bytes_are_the_whole_state(tmp_path):
    model, ids = tiny_model(), random_ids(300)
    first, second = (tieredkv.attach(model, "adaptive:budget=100") for _ in range(2))
    logits_of(model, ids, first)
    logits_of(model, ids.flip(1), second)
    (source,), (target,) = (cache.memory.rows[0].arenas for cache in (first, second))
    assert source.data.nbytes == first.nbytes
    first.save(tmp_path / "state")
    assert (tmp_path / "state").read_bytes().endswith(source.data.numpy().tobytes())
    target.data.copy_(source.data)
    assert torch.equal(logits_of(model, ids, first), logits_of(model, ids, second))


@dataclass(frozen=True)
class Float8:
    id: int = 99

    def nbytes(self, width):
        return width

    def encode(self, vectors, ranges):
        return vectors.to(torch.float8_e4m3fn).view(torch.uint8)

    def decode(self, packed, ranges):
        return packed.view(torch.float8_e4m3fn).to(ranges.dtype)

    def scales(self, packed):
        return torch.from_numpy(packed).view(torch.float8_e4m3fn).float().numpy()


def test_a_new_format_is_one_codec_and_runs_on_the_reference_until_the_kernels_have_it(tmp_path, monkeypatch):
    for module in (formats, codecs):
        monkeypatch.setitem(module.CODECS, "fp8", Float8())
    model, ids = tiny_model(), random_ids(300)
    cache = tieredkv.attach(model, "adaptive:budget=200,bits=8/fp8")
    got = logits_of(model, ids, cache)
    assert 0 < divergence(logits_of(model, ids, tieredkv.attach(model, "adaptive:budget=200,bits=8")), got) < 0.02
    cache.save(tmp_path / "state")
    assert {head.bits for head in inspect(tmp_path / "state").heads} == {"8/fp8"}
    assert torch.equal(logits_of(model, ids, tieredkv.load(model, tmp_path / "state")), logits_of(model, ids, cache))


def test_a_device_is_given_only_its_own_layers():
    memory = tieredkv.attach(tiny_model(num_hidden_layers=4), "sink:2,30").memory
    batch, sizes = Batch.of(memory, torch.zeros(1, 1, dtype=torch.long)), []
    batch.device_map = ["first", "first", "second", "second"]
    for layer, device in enumerate(["meta", "meta", "cpu", "cpu"]):
        batch.attend(layer, Projections(*(torch.zeros(1, heads, 16, device=device) for heads in (4, 2, 2)), 1.0))
        sizes.append(sum(arena.data.nbytes for arena in memory.rows[0].arenas if arena.data.is_meta))
    assert sizes == [memory.nbytes // 2] * 4 and len(memory.rows[0].arenas) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only there are pages given back")
def test_a_discarded_bank_is_given_back_and_nothing_beside_it():
    arena = Arena.empty(Program(0, Layer("adaptive:budget=1000").memory.plans).table)
    arena.data[:] = 1
    arena.discard(0)
    for name, field in arena.fields(0).items():
        kept = np.count_nonzero(field.view(np.uint8))
        assert kept < 2 * mmap.PAGESIZE < field.nbytes if name.startswith("bank_") else kept == field.nbytes, name
    assert all(field.view(np.uint8).all() for field in arena.fields(1).values())
