"""The read: a span of queries, laid across the lanes, against every slot under one softmax."""

import numpy as np

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.ageing import turn_by_ages
from tieredkv.kernels.cpu.algebra import Floats, add_product, zeros
from tieredkv.kernels.cpu.codec import decode
from tieredkv.kernels.cpu.head import AGE, BIAS, HEAT, Head, Layer, bank_used, open_ranges
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import LANES, where_less
from tieredkv.kernels.cpu.storage import Vectors, after
from tieredkv.kernels.rules import EPOCH
from tieredkv.memory.slots import FREE

TILE = 32  # slots widened to float32 at a time, few enough to stay in the first-level cache


@inner
def read(
    layer: Layer,
    head: Head,
    position: int,
    tokens: int,
    span: tuple[Vectors, Vectors],
    queries: Floats,
    pin_queries: Floats,
) -> Floats:
    """Queries and the result are [width, lanes], with query g of token t in lane t * group + g."""
    width, columns = queries.shape
    recent = head.ring + head.block
    pinned, stored, used = min(position, head.pins), min(position, head.pins + recent), bank_used(head, position)
    starts = (0, pinned, stored, stored + tokens, stored + tokens + used)
    keys = (head.keys, after(head.keys, pinned), span[0], head.bank_keys)
    values = (head.values, after(head.values, pinned), span[1], head.bank_values)

    # A slot is visible to token t while 0 <= age + t < reach.
    notes = zeros(3, starts[4])
    bias, age, reach = notes[0], notes[1], notes[2]
    newest = pinned + (position - 1 - head.pins) % recent
    for slot in range(pinned):
        age[slot], reach[slot] = position - slot, layer.window
    for slot in range(pinned, stored):
        age[slot] = 1 + newest - slot + (recent if slot > newest else 0)
        reach[slot] = recent if age[slot] <= head.ring + position % head.block else 0  # else it has been demoted
    for t in range(tokens):
        age[stored + t], reach[stored + t] = -t, recent if position >= head.pins else layer.window
    leaked, stats = layer.leak_rate * (position % EPOCH), head.stats
    for slot in range(used):
        at = starts[3] + slot
        bias[at] = layer.beta * (stats[BIAS, slot] - leaked) if stats[BIAS, slot] > FREE / 2 else FREE
        age[at], reach[at] = stats[AGE, slot], np.inf

    # Each tier's ages, and what takes them to the end of the block.
    ahead = head.block - 1 - position % head.block
    aheads = (ahead, ahead, ahead, head.block - 1)
    if position >= head.pins_held_from:
        for slot in range(pinned):
            age[slot] = head.pins_held_at - ahead - slot

    scores, tile = zeros(starts[4], columns), zeros(TILE, width)
    key_ranges, value_ranges = open_ranges(head, width)
    for tier in range(4):
        for first in range(starts[tier], starts[tier + 1], TILE):
            count = min(TILE, starts[tier + 1] - first)
            decode(keys[tier], first - starts[tier], tile[:count], key_ranges)
            if len(layer.age_phases):
                turn_by_ages(layer, tile[:count], age[first:], aheads[tier], 1)
            add_product(scores[first : first + count], tile, width, 1, pin_queries if tier == 0 else queries)

    _softmax(layer, scores, notes, tokens)

    out = zeros(width, columns)
    for tier in range(4):
        for first in range(starts[tier], starts[tier + 1], TILE):
            count = min(TILE, starts[tier + 1] - first)
            decode(values[tier], first - starts[tier], tile[:count], value_ranges)
            add_product(out, tile, 1, width, scores[first : first + count])

    if len(head.heat):
        share = np.float32(1 / (head.block * layer.group))
        for slot in range(pinned, stored):
            head.heat[slot - pinned] += share * _row_total(scores, slot)
        for slot in range(used):
            stats[HEAT, slot] += share * _row_total(scores, starts[3] + slot)
    return out


@inner
def _softmax(layer: Layer, scores: Floats, notes: Floats, tokens: int) -> None:
    """Turn scores [slots, lanes] into attention in place; it is zero in lanes that hold no query."""
    slots, columns = scores.shape
    token_of = zeros(1, columns)
    for lane in range(columns):
        token_of[0, lane] = lane // layer.group
    for j in range(0, columns, LANES):
        token, top, mass = lanes.load(token_of, j), lanes.fill(FREE), lanes.fill(0)
        for slot in range(slots):
            score = lanes.load(scores, slot * columns + j)
            if layer.softcap:
                doubled = score * (2 / layer.softcap)
                rise = lanes.exp(where_less(60, doubled, 60, doubled))
                score = (rise - 1) / (rise + 1) * layer.softcap
            distance = token + notes[1, slot]
            score = where_less(distance, 0, FREE, where_less(distance, notes[2, slot], score + notes[0, slot], FREE))
            top = where_less(top, score, score, top)
            lanes.store(scores, slot * columns + j, score)
        for slot in range(slots):
            weight = lanes.exp(lanes.load(scores, slot * columns + j) - top)
            mass = mass + weight
            lanes.store(scores, slot * columns + j, weight)
        scale = where_less(token, tokens, 1 / mass, 0)
        for slot in range(slots):
            lanes.store(scores, slot * columns + j, lanes.load(scores, slot * columns + j) * scale)


@inner
def _row_total(matrix: Floats, row: int) -> np.float32:
    sums = lanes.fill(0)
    for j in range(0, matrix.shape[1], LANES):
        sums = sums + lanes.load(matrix, row * matrix.shape[1] + j)
    return lanes.total(sums)
