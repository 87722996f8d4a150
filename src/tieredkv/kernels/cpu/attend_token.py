"""Decoding: one token's few queries would leave most lanes idle, so the lanes run along the width instead."""

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.job import Job, bank_used, banked
from tieredkv.kernels.cpu.lanes import LANES, broadcast, fill, load, store, where_less
from tieredkv.kernels.cpu.tiles import BANK, PINNED, TILE, ask_for, capped, load_keys, locate, widen
from tieredkv.kernels.cpu.workspace import Floats, Workspace, clear, empty, matrix, zeros
from tieredkv.memory.codecs import INT4, SCALE_BYTES
from tieredkv.torch.slots import FREE

TOGETHER = 4  # slots that are summed at once, to hide the time that each sum takes


@inner
def attend_token(job: Job, first_tile: int, weights_at: int, partial: Floats, workspace: Workspace) -> None:
    """The job's queries are [group, width] in whole vectors, and the weights that it leaves [group, slots]."""
    width, group, softcap, slots = job.width, job.group, job.softcap, 0
    weights = matrix(weights_at, group, job.split_tiles * TILE)
    tile, notes = zeros(workspace, TILE, width), empty(workspace, 3, TILE)
    ask_for(job, locate(job, first_tile))
    for index in range(job.split_tiles):
        place = tier, _, count = locate(job, first_tile + index)
        if not count:
            break
        if index + 1 < job.split_tiles:
            ask_for(job, locate(job, first_tile + index + 1))
        load_keys(job, place, tile, notes)
        _multiply(
            weights, slots, matrix(job.pin_queries if tier == PINNED else job.queries, group, width), tile[:count]
        )
        for g in range(group):
            for j in range(0, TILE, LANES):
                logit = load(weights, g * weights.shape[1] + slots + j)
                logit = (capped(logit, softcap) if softcap else logit) + load(notes, j)
                logit = where_less(load(notes, TILE + j), load(notes, 2 * TILE + j), logit, FREE)
                store(weights, g * weights.shape[1] + slots + j, logit)
        slots += TILE

    clear(partial)
    for g in range(group):
        row, top, mass = weights[g], fill(FREE), fill(0)
        for j in range(0, slots, LANES):
            top = where_less(top, load(row, j), load(row, j), top)
        partial[g, width] = highest = lanes.greatest(top)
        for j in range(0, slots, LANES):
            store(row, j, lanes.exp(load(row, j) - highest))
            mass = mass + load(row, j)
        partial[g, width + 1] = lanes.total(mass)

    for index in range(slots // TILE):
        place = tier, first, _ = locate(job, first_tile + index)
        if tier == BANK and job.value_codec == INT4 and width % (2 * LANES) == 0:  # the bank comes last
            count = min(slots - index * TILE, bank_used(job, job.position) - first)
            _add_nibbles(job, partial, weights, index * TILE, first, count, workspace)
            return
        widen(job, place, 1, tile)
        _add_values(partial, weights, index * TILE, tile[: place[2]])


@inner
def _multiply(logits: Floats, first: int, queries: Floats, keys: Floats) -> None:
    """Like `_add_values`, it runs on past the last slot into the tile's stale rows, whose slots are invisible."""
    width = keys.shape[1]
    for slot in range(0, len(keys), TOGETHER):
        for g in range(len(queries)):
            s0 = s1 = s2 = s3 = fill(0)
            for d in range(0, width, LANES):
                query, at = load(queries, g * width + d), slot * width + d
                s0, s1 = s0 + query * load(keys, at), s1 + query * load(keys, at + width)
                s2, s3 = s2 + query * load(keys, at + 2 * width), s3 + query * load(keys, at + 3 * width)
            lanes.store_totals(logits, g * logits.shape[1] + first + slot, s0, s1, s2, s3)


@inner
def _add_nibbles(job: Job, out: Floats, weights: Floats, at: int, first: int, count: int, workspace: Workspace) -> None:
    """As `_add_values`, straight from 4-bit codes: their scales go into the weights, and their ranges come last."""
    (values, ranges), width, last = banked(job, 1), job.width, len(out) - 1
    start, half, sums = values.address + first * values.stride, width // 2, empty(workspace, len(out), width)
    for g0 in range(0, len(out), 3):  # past the end the last query is repeated
        g1, g2 = min(g0 + 1, last), min(g0 + 2, last)
        w0, w1, w2 = weights[g0, at:], weights[g1, at:], weights[g2, at:]
        for d in range(0, half, LANES):
            a0 = a1 = a2 = b0 = b1 = b2 = fill(0)
            for slot in range(count):
                address = start + slot * values.stride
                scale = lanes.scale_at(address)
                low, high = lanes.nibbles(address + SCALE_BYTES + d)
                low, high, x, y, z = (
                    low * scale,
                    high * scale,
                    broadcast(w0, slot),
                    broadcast(w1, slot),
                    broadcast(w2, slot),
                )
                a0, a1, a2 = a0 + x * low, a1 + y * low, a2 + z * low
                b0, b1, b2 = b0 + x * high, b1 + y * high, b2 + z * high
            for g, low, high in ((g0, a0, b0), (g1, a1, b1), (g2, a2, b2)):
                store(sums, g * width + d, low)
                store(sums, g * width + half + d, high)
    for g in range(len(out)):
        masses = fill(0)
        for slot in range(0, count, LANES):  # the slots past the last have no weight
            masses = masses + load(weights[g, at:], slot)
        mass = lanes.total(masses)
        for d in range(0, width, LANES):
            value = load(ranges, d) * mass + load(ranges, width + d) * load(sums, g * width + d)
            store(out, g * out.shape[1] + d, load(out, g * out.shape[1] + d) + value)


@inner
def _add_values(out: Floats, weights: Floats, first: int, values: Floats) -> None:
    width = values.shape[1]
    for g in range(len(out)):
        for d in range(0, width, LANES):
            s0 = s1 = s2 = s3 = fill(0)
            for slot in range(0, len(values), TOGETHER):
                weight, at = g * weights.shape[1] + first + slot, slot * width + d
                s0 = s0 + broadcast(weights, weight) * load(values, at)
                s1 = s1 + broadcast(weights, weight + 1) * load(values, at + width)
                s2 = s2 + broadcast(weights, weight + 2) * load(values, at + 2 * width)
                s3 = s3 + broadcast(weights, weight + 3) * load(values, at + 3 * width)
            store(out, g * out.shape[1] + d, load(out, g * out.shape[1] + d) + ((s0 + s1) + (s2 + s3)))
