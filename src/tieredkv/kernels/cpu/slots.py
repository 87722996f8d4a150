"""The slots that a read sees, in the order pinned, ring, span, bank, and how they are widened a tile at a time."""

from typing import Any, NamedTuple

import numpy as np

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.ageing import turn_by_ages
from tieredkv.kernels.cpu.algebra import padded
from tieredkv.kernels.cpu.codec import decode
from tieredkv.kernels.cpu.head import AGE, BIAS, Head, Layer, bank_used, open_ranges
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import Lanes, where_less
from tieredkv.kernels.cpu.scratch import Floats, zeros
from tieredkv.kernels.cpu.storage import Vectors, after
from tieredkv.kernels.rules import EPOCH
from tieredkv.state.slots import FREE

TILE = 32  # slots widened to float32 at a time, few enough to stay in the first-level cache
PINNED, RING, SPAN, BANK = range(4)


class Tiers(NamedTuple):
    """Each tuple has an item for each tier. A slot is visible to token t while 0 <= age + t < reach."""

    starts: tuple[Any, ...]
    ends: tuple[int, ...]
    keys: tuple[Vectors, ...]
    values: tuple[Vectors, ...]
    aheads: tuple[int, ...]  # what takes a tier's ages to the end of the block
    bias: Floats
    age: Floats
    reach: Floats
    key_ranges: Floats
    value_ranges: Floats


@inner
def open_tiers(
    layer: Layer, head: Head, position: int, tokens: int, span: tuple[Vectors, Vectors], multiple: int
) -> Tiers:
    """Each tier starts at a `multiple`. The slots in the gaps, and those up to a whole vector, are invisible."""
    recent = head.ring + head.block
    pinned, used = min(position, head.pins), bank_used(head, position)
    in_ring = min(position - pinned, recent)
    ring = -(-pinned // multiple) * multiple
    fresh = -(-(ring + in_ring) // multiple) * multiple
    bank = -(-(fresh + tokens) // multiple) * multiple

    notes = zeros(layer.scratch, 3, padded(bank + used))
    bias, age, reach = notes[0], notes[1], notes[2]
    ahead = head.block - 1 - position % head.block
    for slot in range(pinned):
        age[slot] = (head.pins_held_at - ahead if position >= head.pins_held_from else position) - slot
        reach[slot] = layer.window
    newest, oldest_age = (position - 1 - head.pins) % recent, head.ring + position % head.block
    for slot in range(in_ring):
        own_age = 1 + newest - slot + (recent if slot > newest else 0)
        age[ring + slot], reach[ring + slot] = own_age, recent if own_age <= oldest_age else 0  # else it was demoted
    for t in range(tokens):
        age[fresh + t], reach[fresh + t] = -t, recent if position >= head.pins else layer.window
    leaked, stats = layer.leak_rate * (position % EPOCH), head.stats
    bank_bias, bank_age, bank_reach = bias[bank:], age[bank:], reach[bank:]
    for slot in range(used):
        bank_bias[slot] = layer.beta * (stats[BIAS, slot] - leaked) if stats[BIAS, slot] > FREE / 2 else FREE
    for slot in range(used):
        bank_age[slot], bank_reach[slot] = stats[AGE, slot], np.inf

    key_ranges, value_ranges = open_ranges(layer, head)
    return Tiers(
        (np.int64(0), ring, fresh, bank),
        (pinned, ring + in_ring, fresh + tokens, bank + used),
        (head.keys, after(head.keys, pinned), span[0], head.bank_keys),
        (head.values, after(head.values, pinned), span[1], head.bank_values),
        (ahead, ahead, ahead, head.block - 1),
        bias,
        age,
        reach,
        key_ranges,
        value_ranges,
    )


@inner
def widen_keys(layer: Layer, tiers: Tiers, tier: int, first: int, tile: Floats) -> None:
    decode(tiers.keys[tier], first - tiers.starts[tier], tile, tiers.key_ranges)
    if len(layer.age_phases):
        turn_by_ages(layer, tile, tiers.age[first:], tiers.aheads[tier], 1)


@inner
def capped(score: Lanes, softcap: float) -> Lanes:
    doubled = score * (2 / softcap)
    rise = lanes.exp(where_less(60, doubled, 60, doubled))
    return (rise - 1) / (rise + 1) * softcap
