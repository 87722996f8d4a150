"""The read of a prompt: a span of queries, laid across the lanes, against every slot under one softmax."""

import numpy as np

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.algebra import add_product, padded
from tieredkv.kernels.cpu.codec import decode
from tieredkv.kernels.cpu.head import HEAT, Head, Layer
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import LANES, where_less
from tieredkv.kernels.cpu.scratch import Floats, empty, zeros
from tieredkv.kernels.cpu.slots import BANK, PINNED, RING, TILE, Tiers, capped, widen_keys
from tieredkv.state.slots import FREE


@inner
def read_span(layer: Layer, head: Head, tiers: Tiers, queries: Floats, pin_queries: Floats, out: Floats) -> None:
    """Queries and `out` are [tokens * group, width]. The tiers must have no gaps."""
    scratch, starts, ends = layer.scratch, tiers.starts, tiers.ends
    width, columns = layer.width, padded(len(queries))
    across, pin_across = zeros(scratch, width, columns), zeros(scratch, width, columns)
    for lane in range(len(queries)):
        for d in range(width):
            across[d, lane], pin_across[d, lane] = queries[lane, d], pin_queries[lane, d]

    scores, tile = zeros(scratch, ends[BANK], columns), empty(scratch, TILE, width)
    for tier in range(4):
        for first in range(starts[tier], ends[tier], TILE):
            count = min(TILE, ends[tier] - first)
            widen_keys(layer, tiers, tier, first, tile[:count])
            add_product(scores[first : first + count], tile, width, 1, pin_across if tier == PINNED else across)

    _softmax(layer, tiers, scores, len(queries) // layer.group)

    sums = zeros(scratch, width, columns)
    for tier in range(4):
        for first in range(starts[tier], ends[tier], TILE):
            count = min(TILE, ends[tier] - first)
            decode(tiers.values[tier], first - starts[tier], tile[:count], tiers.value_ranges)
            add_product(sums, tile, 1, width, scores[first : first + count])
    for lane in range(len(queries)):
        for d in range(width):
            out[lane, d] = sums[d, lane]

    if len(head.heat):
        share = np.float32(1 / (head.block * layer.group))
        for slot in range(starts[RING], ends[RING]):
            head.heat[slot - starts[RING]] += share * _row_total(scores, slot)
        for slot in range(starts[BANK], ends[BANK]):
            head.stats[HEAT, slot - starts[BANK]] += share * _row_total(scores, slot)


@inner
def _softmax(layer: Layer, tiers: Tiers, scores: Floats, tokens: int) -> None:
    """Turn scores [slots, lanes] into attention in place; it is zero in lanes that hold no query."""
    slots, columns = scores.shape
    token_of, bias, age, reach = empty(layer.scratch, 1, columns), tiers.bias, tiers.age, tiers.reach
    for lane in range(columns):
        token_of[0, lane] = lane // layer.group
    for j in range(0, columns, LANES):
        token, top, mass = lanes.load(token_of, j), lanes.fill(FREE), lanes.fill(0)
        for slot in range(slots):
            score = lanes.load(scores, slot * columns + j)
            if layer.softcap:
                score = capped(score, layer.softcap)
            distance = token + age[slot]
            score = where_less(distance, 0, FREE, where_less(distance, reach[slot], score + bias[slot], FREE))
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
