"""The block step against attention written out by hand, on both paths."""

import pytest
import torch

from tests.layers import Layer, attention, rotary, stored
from tieredkv.memory.memory import Memory
from tieredkv.memory.validity import check_numbers
from tieredkv.torch.rotary import rotate_by

both_paths = pytest.mark.parametrize("use_kernels", [True, False], ids=["kernels", "reference"])
BOUNDED = ["adaptive:budget=128", "evict:budget=128", "sink:4,60", "kmeans:m=32", "tiered:m=32"]


@both_paths
@pytest.mark.parametrize("spec", ["exact", "sink:4,96", "adaptive:budget=128", "evict:budget=128", "kmeans:leak=0"])
def test_a_short_context_is_exact(spec, use_kernels):
    layer = Layer(spec, use_kernels)
    inputs = layer.random(96)
    torch.testing.assert_close(layer.feed(*inputs, 13), attention(layer.shape, *inputs), atol=1e-5, rtol=0)


@both_paths
def test_sinks_sit_just_before_the_window(use_kernels):
    layer, position = Layer("sink:3,10", use_kernels), torch.arange(80)
    inputs = layer.random(80)
    visible = (position < 3) | (position[:, None] - position < 10)
    seen_from = torch.where(position < 3, position[:, None].clamp(max=12), position[:, None])
    expected = attention(layer.shape, *inputs, visible, seen_from)
    torch.testing.assert_close(layer.feed(*inputs, [1, 70, 9]), expected, atol=1e-5, rtol=0)


@both_paths
@pytest.mark.parametrize("spec", ["exact", *BOUNDED])
def test_a_sliding_window_within_the_budget_is_exact_for_ever(spec, use_kernels):
    layer, position = Layer(spec, use_kernels, window=24), torch.arange(200)
    inputs = layer.random(200)
    expected = attention(layer.shape, *inputs, position[:, None] - position < 24)
    torch.testing.assert_close(layer.feed(*inputs, 77), expected, atol=1e-5, rtol=0)


@both_paths
def test_a_wider_window_is_folded_and_its_old_slots_go(use_kernels):
    layer = Layer("adaptive:budget=128", use_kernels, window=200)
    queries, keys, values = layer.random(640)
    values[:, :, :4] = 1e4
    out = layer.feed(queries, keys, values)
    assert layer.counts["merges"] and layer.counts["deaths"]
    assert all(part.bank.age[part.bank.occupied].max() < 200 for part in layer.parts)
    assert out[:, 190].abs().max() > 10 > out[:, 203:].abs().max()


@both_paths
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_a_slot_past_the_cap_is_read_at_the_cap_and_leaks_unless_its_head_retrieves(plain, interleaved, use_kernels):
    spec = "adaptive:budget=512" + plain * ",bits=16,heads=uniform"
    layer = Layer(spec, use_kernels, trained_length=256, rotary=rotary(6, interleaved))
    queries, keys, values = layer.random(257)
    out = layer.feed(queries, keys, values)[:, -1]
    assert layer.counts["merges"] == 0

    age = 256 - torch.arange(257)
    held, leak = age.clamp(max=128), (age - 128).clamp(min=0).repeat(4, 1, 1) / 128
    held[:4], leak[..., :4] = 128 - torch.arange(4), 0
    if not plain:
        held[:4] -= 15  # they are at the cap for the last token of a block
        leak[:2] = 0
    turned = rotate_by(layer.shape.rotary, keys, -held).repeat_interleave(2, 1)
    weights = (queries[:, :, -1:] @ turned.mT / 4 - leak).softmax(-1)
    torch.testing.assert_close(out, (weights @ values.repeat_interleave(2, 1))[:, :, 0], atol=1e-5, rtol=0)


@both_paths
@pytest.mark.parametrize("spec", BOUNDED)
def test_padding_anywhere_leaves_each_row_as_if_alone(spec, use_kernels):
    layer = Layer(spec, use_kernels)
    inputs = layer.random(170, rows=3)
    real = torch.ones(3, 170, dtype=torch.bool)
    real[0, :130] = real[1, 50:61] = real[2, 160:] = False
    out = layer.feed(*(x.masked_fill(~real[:, None, :, None], torch.nan) for x in inputs), 60, real)
    for row in range(3):
        alone = Layer(spec, use_kernels).feed(*(x[row : row + 1, :, real[row]] for x in inputs))
        torch.testing.assert_close(out[row, real[row]], alone[0], atol=1e-5, rtol=0)
    assert not out[~real].any()


@pytest.mark.parametrize("spec", ["exact", *BOUNDED, "tiered:m=8,rope=reindex"])
def test_the_reference_reads_no_value_on_the_host(spec):
    """The meta device has no values, and it mixes with the CPU no more than a GPU does."""
    layer = Layer(spec, trained_length=128)
    inputs = [x.to("meta") for x in layer.random(161 if "budget" in spec else 33)]
    assert layer.feed(*inputs, [inputs[0].shape[2] - 1, 1]).is_meta
    assert stored(layer.memory)[0]["keys"].is_meta


@both_paths
@pytest.mark.parametrize("spec", BOUNDED)
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_identical_keys_divide_by_no_zero_distance(fill, spec, use_kernels):
    layer = Layer(spec, use_kernels, rotary=rotary(0))
    queries, keys, values = (torch.full_like(x, fill) for x in layer.random(200))
    torch.testing.assert_close(layer.feed(queries, keys, values), torch.full((1, 200, 4, 16), fill))
    check_numbers(*layer.memory.rows[0].arenas, 200)


@both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_outliers_stays_close_to_float32(dtype, use_kernels):
    half, full = Layer("adaptive:budget=128", use_kernels, dtype=dtype), Layer("adaptive:budget=128", use_kernels)
    full.memory = Memory(half.memory.policy, (full.shape,), half.memory.budgets)  # as many slots, in more bytes
    queries, keys, values = half.random(600)
    keys[..., 7] += 200
    queries[..., 7] *= 0.05
    queries[..., 15] *= 0.05
    got, near = half.feed(queries, keys, values), full.feed(queries.float(), keys.float(), values.float())
    exact = attention(half.shape, queries, keys, values)
    assert half.counts["merges"] and got.isfinite().all()
    assert (got - near)[:, :95].abs().max() < 0.05
    assert (got - exact).norm() < 1.15 * (near - exact).norm()


@pytest.mark.parametrize("spec", ["adaptive:budget=128", "sink:4,60", "tiered:m=32,pins=4,floor=0"])
def test_a_million_tokens_leave_reads_as_accurate_as_at_the_start(spec):
    """The last token's query looks for the key three tokens back, in the fastest-turning dimensions."""
    layer = Layer(spec, heads=1, group=1, trained_length=256)
    filler, (queries, keys, values) = layer.random(50_000), layer.random(8, seed=1)
    keys *= 6
    queries[:, :, -1] = rotate_by(layer.shape.rotary, keys[:, :, -4] + keys[:, :, -5], torch.tensor(-3.5))
    expected = attention(layer.shape, queries, keys, values)[:, -1]
    for _ in range(20):
        layer.feed(*filler)
    check_numbers(*layer.memory.rows[0].arenas, 1_000_000)
    torch.testing.assert_close(layer.feed(queries, keys, values)[:, -1], expected, atol=1e-4, rtol=0)
