"""Decoding: one token's few queries would leave most lanes idle, so the lanes run along the width instead."""

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.job import Job
from tieredkv.kernels.cpu.lanes import LANES, broadcast, fill, load, store, where_less
from tieredkv.kernels.cpu.tiles import PINNED, TILE, capped, load_keys, locate, widen
from tieredkv.kernels.cpu.workspace import Floats, Workspace, clear, empty, matrix, zeros
from tieredkv.state.slots import FREE

TOGETHER = 4  # slots that are summed at once, to hide the time that each sum takes


@inner
def attend_token(job: Job, first_tile: int, weights_at: int, partial: Floats, workspace: Workspace) -> None:
    """The job's queries are [group, width] in whole vectors, and the weights that it leaves [group, slots]."""
    width, group, softcap, slots = job.width, job.group, job.softcap, 0
    weights = matrix(weights_at, group, job.split_tiles * TILE)
    tile, notes = zeros(workspace, TILE, width), empty(workspace, 3, TILE)
    for index in range(job.split_tiles):
        place = tier, _, count = locate(job, first_tile + index)
        if not count:
            break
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
        place = locate(job, first_tile + index)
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
