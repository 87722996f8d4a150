"""The read of one token. Its few queries would leave most lanes idle, so the lanes run along the width instead."""

import numpy as np

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.codec import decode
from tieredkv.kernels.cpu.head import HEAT, Head, Layer
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import LANES, broadcast, fill, load, store, where_less
from tieredkv.kernels.cpu.scratch import Floats, zeros
from tieredkv.kernels.cpu.slots import BANK, PINNED, RING, TILE, Tiers, capped, widen_keys
from tieredkv.state.slots import FREE

TOGETHER = 4  # slots that are summed at once, to hide the time that each sum takes


@inner
def read_token(layer: Layer, head: Head, tiers: Tiers, queries: Floats, pin_queries: Floats, out: Floats) -> None:
    """Queries and `out`, which is zero, are [group, width] in whole vectors. Tiers start at multiples of TOGETHER."""
    starts, ends, group = tiers.starts, tiers.ends, layer.group
    scores, tile = zeros(layer.scratch, group, len(tiers.age)), zeros(layer.scratch, TILE, layer.width)
    for tier in range(4):
        for first in range(starts[tier], ends[tier], TILE):
            keys = tile[: min(TILE, ends[tier] - first)]
            widen_keys(layer, tiers, tier, first, keys)
            _score(scores, first, pin_queries if tier == PINNED else queries, keys)

    for g in range(group):
        _softmax(layer, tiers, scores[g])

    for tier in range(4):
        for first in range(starts[tier], ends[tier], TILE):
            values = tile[: min(TILE, ends[tier] - first)]
            decode(tiers.values[tier], first - starts[tier], values, tiers.value_ranges)
            _add_values(out, scores, first, values)

    if len(head.heat):
        share = np.float32(1 / (head.block * group))
        for g in range(group):
            for heat, tier in ((head.heat, RING), (head.stats[HEAT], BANK)):
                attention = scores[g, starts[tier] : ends[tier]]
                for slot in range(len(attention)):
                    heat[slot] += share * attention[slot]


@inner
def _score(scores: Floats, first: int, queries: Floats, keys: Floats) -> None:
    """Like `_add_values`, it runs on past the last slot into the tile's stale rows, whose slots are invisible."""
    width = keys.shape[1]
    for slot in range(0, len(keys), TOGETHER):
        for g in range(len(queries)):
            s0 = s1 = s2 = s3 = fill(0)
            for d in range(0, width, LANES):
                query, at = load(queries, g * width + d), slot * width + d
                s0, s1 = s0 + query * load(keys, at), s1 + query * load(keys, at + width)
                s2, s3 = s2 + query * load(keys, at + 2 * width), s3 + query * load(keys, at + 3 * width)
            lanes.store_totals(scores, g * scores.shape[1] + first + slot, s0, s1, s2, s3)


@inner
def _softmax(layer: Layer, tiers: Tiers, scores: Floats) -> None:
    top, mass = fill(FREE), fill(0)
    for j in range(0, len(scores), LANES):
        score = capped(load(scores, j), layer.softcap) if layer.softcap else load(scores, j)
        score = where_less(load(tiers.age, j), load(tiers.reach, j), score + load(tiers.bias, j), FREE)
        top = where_less(top, score, score, top)
        store(scores, j, score)
    highest = lanes.greatest(top)
    for j in range(0, len(scores), LANES):
        weight = lanes.exp(load(scores, j) - highest)
        mass = mass + weight
        store(scores, j, weight)
    scale = 1 / lanes.total(mass)
    for j in range(0, len(scores), LANES):
        store(scores, j, load(scores, j) * scale)


@inner
def _add_values(out: Floats, attention: Floats, first: int, values: Floats) -> None:
    width = values.shape[1]
    for g in range(len(out)):
        for d in range(0, width, LANES):
            s0 = s1 = s2 = s3 = fill(0)
            for slot in range(0, len(values), TOGETHER):
                weight, at = g * attention.shape[1] + first + slot, slot * width + d
                s0 = s0 + broadcast(attention, weight) * load(values, at)
                s1 = s1 + broadcast(attention, weight + 1) * load(values, at + width)
                s2 = s2 + broadcast(attention, weight + 2) * load(values, at + 2 * width)
                s3 = s3 + broadcast(attention, weight + 3) * load(values, at + 3 * width)
            store(out, g * width + d, load(out, g * width + d) + ((s0 + s1) + (s2 + s3)))
