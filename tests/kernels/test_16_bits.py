"""A memory in float16 or bfloat16 has its products taken in 16-bit integers. They too are held to the reference.

Rounding may tip a choice between two merges, after which two runs diverge. So each step starts from one state.
Inputs are in float32, as llama.cpp's queries are, so that no rounding of the output hides an error.
tests/core runs these tests again on every build of the core.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.layers import Layer, rotary, stored
from tieredkv.memory.layout import Rotary
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.head_budgets import MERGES, MERGING, POOLING, RETRIEVES, HeadBudgets

EACH_RULE = (MERGES, 130), (RETRIEVES, 201), (MERGING[RETRIEVES], 75), (POOLING[RETRIEVES], 140)
SHAPES = {
    "width 64": {"width": 64, "group": 3},
    "width 128": {"width": 128, "group": 4, "dtype": torch.bfloat16},
    "width 96": {"width": 96, "group": 1},
    "width 256, partial rope": {"width": 256, "group": 1, "rotary": rotary(32), "dtype": torch.bfloat16},
    "no rope": {"width": 64, "group": 7, "rotary": Rotary()},
    "interleaved rope, soft cap, sink logits": {"rotary": rotary(32, True), "softcap": 5.0, "sink_logits": True},
    "odd width": {"width": 37, "rotary": rotary(9)},
    "8-bit values": {"bits": "8"},
    "4-bit keys": {"bits": "4", "dtype": torch.bfloat16},
    "16 bits": {"bits": "16"},
}


def layer_of(spec, width=64, **shape):
    defaults = {"dtype": torch.float16, "heads": 1, "group": 3, "rotary": rotary(width // 2), "trained_length": 128}
    return Layer(spec, width=width, **defaults | shape)


def banked(rules=EACH_RULE, bits="8/4", pins=4, **shape):
    """A head for each rule and number of slots. It repacks early, and its ages are capped from position 128."""
    layer = layer_of(f"adaptive:budget={96 + pins},bits={bits},pins={pins}", heads=len(rules), **shape)
    layer.memory = Memory(layer.memory.policy, (layer.shape,), HeadBudgets((tuple(rules),)))
    return layer


def inputs_for(layer, tokens, constant=0.0):
    """Real keys have a `constant` part, far larger than their spread, in the dimensions that rotate slowly."""
    queries, keys, values = (each.float() for each in layer.random(tokens, seed=layer.memory.columns_seen))
    keys[..., -2:] += constant
    return queries, keys * torch.linspace(1.5, 0.5, layer.shape.width), values + 0.5


def of_each_head(memory):
    (row,) = memory.rows
    groups = zip(row.arenas[0].table.groups, stored(memory), strict=True)
    found = {
        head: {name: each[rank] for name, each in fields.items()}
        for group, fields in groups
        for rank, head in enumerate(group.heads)
    }
    return [found[head] for head in sorted(found)]


def compare_step(layer, inputs):
    """Takes one step on the core and on the reference. Returns how many heads chose other slots to merge or drop."""
    memories = layer.memory, layer.memory.fork()
    memories[1].use_kernels, outputs = False, []
    for layer.memory in reversed(memories):
        outputs.append(layer.feed(*inputs)[0].unflatten(1, (layer.shape.heads, -1)))
    expected, got = outputs
    assert memories[0].counts == memories[1].counts

    # Of each output's length. The weights of 4-bit values are rounded to bytes.
    tipped, tolerance = 0, 8e-3 if layer.layout.value_codec == "4" else 1.5e-3
    for head, (mine, its) in enumerate(zip(*map(of_each_head, memories), strict=True)):
        assert torch.equal(mine["values"], its["values"])
        chose_alike = torch.allclose(mine["count"], its["count"], rtol=1e-4)
        chose_alike &= torch.allclose(mine["score"], its["score"], atol=1e-3)
        chose_alike &= torch.allclose(mine["age"], its["age"], atol=1)
        tipped += not chose_alike
        errors = (got - expected)[:, head].norm(dim=-1) / expected[:, head].norm(dim=-1)
        assert errors[: None if chose_alike else 1].max() < tolerance, head
        if chose_alike:
            for name in ("attention", "ring_attention", "bias", "probes"):
                torch.testing.assert_close(mine[name], its[name], rtol=0.02, atol=5e-3 if name == "bias" else 1e-5)
    return tipped


def compare_steps(layer, sizes, constant=0.0):
    tipped = sum(compare_step(layer, inputs_for(layer, tokens, constant)) for tokens in sizes)
    assert tipped <= len(sizes) * layer.shape.heads // 10


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_of_every_size(shape):
    layer = banked(**SHAPES[shape])
    layer.feed(*inputs_for(layer, 400))
    compare_steps(layer, [1, 2, 3, 4, 5, 1, 12, 7, 13, 15, 1, 50])
    assert min(layer.counts["merges"], layer.counts["deaths"]) > 200
    assert (of_each_head(layer.memory)[1]["age"] == 64).float().mean() > 0.5  # most slots are at the cap


@pytest.mark.parametrize("trained_length", [128, 4096])
def test_keys_with_a_large_constant_part(trained_length):
    layer = banked(trained_length=trained_length)
    layer.feed(*inputs_for(layer, 400, constant=60))
    compare_steps(layer, [1, 1, 14, 16, 16, 1, 40], constant=60)


@pytest.mark.parametrize("slots", [1, 2, 900])
def test_banks_of_one_slot_and_of_several_splits(slots):
    layer = banked([(rule, slots) for rule, _ in EACH_RULE])
    layer.feed(*inputs_for(layer, 208 + slots // 16 * 16))
    compare_steps(layer, [1, 4, 11, 40])


@pytest.mark.parametrize(("pins", "trained_length"), [(4, 128), (101, 512), (0, 4096)])
def test_a_long_step_keeps_its_copy_of_the_slots_up_to_date(pins, trained_length):
    """Its keys are rotated anew after 1,024 tokens. This rule drops by a score, so rounding tips no choice."""
    layer = banked([(RETRIEVES, 151)], pins=pins, trained_length=trained_length)
    layer.feed(*inputs_for(layer, 301))
    compare_steps(layer, [1100])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("spec", "shape"), [("exact", {}), ("sink:70,333", {}), ("sink:3,5", {}), ("exact", {"window": 101})]
)
def test_long_rings_and_sliding_windows(spec, shape, dtype):
    compare_steps(layer_of(spec, dtype=dtype, **shape), [45, 1, 800, 3, 70])


def test_slots_leave_a_bank_at_the_sliding_window():
    layer = banked(window=170, trained_length=4096)
    layer.feed(*inputs_for(layer, 400))
    compare_steps(layer, [1, 15, 3, 60])
    assert (of_each_head(layer.memory)[1]["bias"] < -1e29).any()


@pytest.mark.parametrize("spec", ["adaptive", "sink:4,60"])
def test_the_last_position_that_a_state_can_have(spec):
    layer = banked() if spec == "adaptive" else layer_of(spec)
    layer.feed(*inputs_for(layer, 400))
    (row,) = layer.memory.rows
    row.history = replace(row.history, length=2**39 - 32)
    compare_steps(layer, [1, 15, 3, 40])


def test_numbers_near_the_largest_float16():
    layer = banked()

    def large(tokens):
        queries, keys, values = inputs_for(layer, tokens)
        return queries / 2e4, *((each * 2e4).clamp(-65504, 65504) for each in (keys, values))

    layer.feed(*large(400))
    assert sum(compare_step(layer, large(tokens)) for tokens in (1, 4, 11, 40)) <= 1


def test_equal_weights_on_the_largest_codes_overflow_no_sum():
    layer = banked([(RETRIEVES, 201)])
    layer.feed(*inputs_for(layer, 400))
    (head,) = of_each_head(layer.memory)
    head["bank_values"][:, :2], head["bank_values"][:, 2:] = head["bank_values"][0, :2].clone(), 255
    head["bias"][:], head["values"][:] = 0, 1
    for tokens in (1, 15):
        queries, keys, values = inputs_for(layer, tokens)
        assert not compare_step(layer, (0 * queries, keys, 1 + 0 * values))


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_bad_number_shows_in_the_output(part, number):
    layer = banked()
    layer.feed(*inputs_for(layer, 400))
    sound = layer.memory
    for tokens in (1, 40):
        layer.memory, inputs = sound.fork(), inputs_for(layer, tokens)
        inputs[part][:, :, 0, 3:40] = number
        assert not layer.feed(*inputs)[0, 0].isfinite().all(-1).any()
        for more in (70, 1):  # it passes through the ring, the merges and the bank
            layer.feed(*inputs_for(layer, more))


@pytest.mark.parametrize("field", ["bank_keys", "bank_values"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_bad_scale_in_the_bank_shows_in_the_output(field, tokens):
    layer = banked()
    layer.feed(*inputs_for(layer, 400))
    for head in of_each_head(layer.memory):
        head[field][50, :2] = 255  # a NaN
    assert layer.feed(*inputs_for(layer, tokens)).isnan().all()


@pytest.mark.parametrize("width", [64, 33])  # read in whole vectors, and number by number
def test_every_float16_is_read_and_rounded_as_numpy_does(width):
    def kept(numbers, dtype):
        layer = layer_of("sink:0,64", width, dtype=dtype, heads=-(-len(numbers) // (64 * width)), group=1)
        values = torch.from_numpy(np.resize(numbers, (1, layer.shape.heads, 64, width)))
        layer.feed(*[torch.zeros(values.shape)] * 2, values)
        return stored(layer.memory)[0]["values"][:, :64].numpy().flatten()[: len(numbers)]

    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    floats = halves.astype(np.float32)
    np.testing.assert_array_equal(kept(halves, torch.float32), floats)
    with np.errstate(invalid="ignore", over="ignore"):
        ties = (floats + np.roll(floats, 1)) / 2
        floats = np.concatenate([floats, ties, np.nextafter(ties, 0), np.float32([65519.9, 65520, 1e9, 1e-9])])
        np.testing.assert_array_equal(kept(floats, torch.float16), floats.astype(np.float16))
