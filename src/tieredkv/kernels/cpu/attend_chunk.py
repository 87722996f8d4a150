"""Prefill: a chunk's queries, laid across the lanes, against a split of a head's slots."""

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.algebra import add_product
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.job import Job
from tieredkv.kernels.cpu.lanes import LANES, load, store, where_less
from tieredkv.kernels.cpu.tiles import PINNED, TILE, capped, load_keys, locate, widen
from tieredkv.kernels.cpu.workspace import Floats, Workspace, clear, empty, matrix, zeros
from tieredkv.torch.slots import FREE


@inner
def attend_chunk(job: Job, first_tile: int, weights_at: int, partial: Floats, workspace: Workspace) -> None:
    """The job's queries are [width, lanes], and the weights that it leaves [slots, lanes]."""
    width, columns, softcap = job.width, job.lanes, job.softcap
    tile, notes, token_of = empty(workspace, TILE, width), empty(workspace, 3, TILE), empty(workspace, 1, columns)
    tops, masses, sums = empty(workspace, 1, columns), zeros(workspace, 1, columns), zeros(workspace, width, columns)
    for lane in range(columns):
        token_of[0, lane], tops[0, lane] = lane // job.group, FREE

    for index in range(job.split_tiles):
        place = tier, _, count = locate(job, first_tile + index)
        if not count:
            break
        logits = clear(matrix(weights_at + 4 * index * TILE * columns, count, columns))
        load_keys(job, place, tile, notes)
        add_product(logits, tile, width, 1, matrix(job.pin_queries if tier == PINNED else job.queries, width, columns))
        for j in range(0, columns, LANES):
            token, top = load(token_of, j), load(tops, j)
            for slot in range(count):
                logit, distance = load(logits, slot * columns + j), token + notes[1, slot]
                logit = (capped(logit, softcap) if softcap else logit) + notes[0, slot]
                logit = where_less(distance, 0, FREE, where_less(distance, notes[2, slot], logit, FREE))
                top = where_less(top, logit, logit, top)
                store(logits, slot * columns + j, logit)
            store(tops, j, top)

    for index in range(job.split_tiles):
        place = locate(job, first_tile + index)
        if not place[2]:
            break
        weights = matrix(weights_at + 4 * index * TILE * columns, place[2], columns)
        for j in range(0, columns, LANES):
            top, mass = load(tops, j), load(masses, j)
            for slot in range(len(weights)):
                weight = lanes.exp(load(weights, slot * columns + j) - top)
                mass = mass + weight
                store(weights, slot * columns + j, weight)
            store(masses, j, mass)
        widen(job, place, 1, tile)
        add_product(sums, tile, 1, width, weights)

    for lane in range(len(partial)):
        for d in range(width):
            partial[lane, d] = sums[d, lane]
        partial[lane, width], partial[lane, width + 1] = tops[0, lane], masses[0, lane]
