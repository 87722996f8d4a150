"""A chunk's attention in splits of a head's slots, which idle threads take from the job's owner.

Splits depend on the slots alone, so the number of threads changes no result.
"""

import numpy as np

from tieredkv.kernels.cpu.algebra import padded
from tieredkv.kernels.cpu.attend_chunk import attend_chunk
from tieredkv.kernels.cpu.attend_token import attend_token
from tieredkv.kernels.cpu.jit import atomic_add, atomic_load, atomic_swap, call, inner
from tieredkv.kernels.cpu.job import Job, numbers, open_job
from tieredkv.kernels.cpu.lanes import LANES
from tieredkv.kernels.cpu.tiles import BANK, RING, TILE, locate
from tieredkv.kernels.cpu.workspace import BOARD, USED, Floats, Workspace, header, matrix, reserve, wait_for, zeros
from tieredkv.memory.layout import UNLIMITED

LEAST_TILES, MOST_SPLITS = 8, 32
_LEFT, _DONE, _JOB = BOARD, BOARD + 8, BOARD + 16


@inner
def attend(address: int, workspace: Workspace) -> Floats:
    """The output [tokens * group, width] of the job's chunk, whose queries are staged."""
    job = open_job(address)
    asked, tiles = job.tokens * job.group, UNLIMITED - locate(job, UNLIMITED)[1]
    job.splits = min(MOST_SPLITS, max(1, tiles // LEAST_TILES))
    job.split_tiles = -(-tiles // job.splits)
    job.splits = -(-tiles // job.split_tiles)
    job.weights = reserve(workspace, job.splits * _weights_size(job)) if job.attention else 0
    job.partials = reserve(workspace, job.splits * asked * _partial_width(job))

    atomic_swap(workspace + _JOB, address)
    atomic_swap(workspace + _DONE, 0)
    atomic_swap(workspace + _LEFT, job.splits)
    while help_out(workspace, workspace):
        pass
    wait_for(workspace, workspace + _DONE, job.splits)

    out, shares = _joined(job, workspace)
    if job.attention:
        _add_attention(job, shares, tiles)
    return out


@inner
def help_out(owner: Workspace, workspace: Workspace) -> bool:
    """Run one of the splits that `owner` has posted, if any is left."""
    left = atomic_add(owner + _LEFT, -1) if atomic_load(owner + _LEFT) > 0 else 0
    if left > 0:
        address, used = atomic_load(owner + _JOB), header(workspace)[USED]
        if not call(open_job(address).run_split, address, workspace, left - 1, 0):
            open_job(address).failed = 1
        header(workspace)[USED] = used
        atomic_add(owner + _DONE, 1)
    return left > 0


def run_split(address: int, workspace: Workspace, split: int, _: int) -> int:
    """Leaves, for each query, the weighted sum of values, then the greatest logit, then the sum of weights."""
    job = open_job(address)
    weights = job.weights + 4 * split * _weights_size(job) if job.weights else reserve(workspace, _weights_size(job))
    if by_token(job):
        attend_token(job, split * job.split_tiles, weights, _partial(job, split), workspace)
    else:
        attend_chunk(job, split * job.split_tiles, weights, _partial(job, split), workspace)
    return 1


@inner
def by_token(job: Job) -> bool:
    return job.tokens == 1 and job.width % LANES == 0


@inner
def _weights_size(job: Job) -> int:
    return job.split_tiles * TILE * job.lanes


@inner
def _partial_width(job: Job) -> int:
    return padded(job.width + 2)


@inner
def _partial(job: Job, split: int) -> Floats:
    asked, width = job.tokens * job.group, _partial_width(job)
    return matrix(job.partials + 4 * split * asked * width, asked, width)


@inner
def _joined(job: Job, workspace: Workspace) -> tuple[Floats, Floats]:
    """The output, and what turns each split's weights into attention [splits, queries]."""
    asked, width = job.tokens * job.group, job.width
    out, shares = zeros(workspace, asked, width), zeros(workspace, job.splits, asked)
    sink_logits = numbers(job.sink_logits, job.layer_heads * job.group)[job.index * job.group :]
    for lane in range(asked):
        top = sink_logit = sink_logits[lane % job.group] if job.sink_logits else np.float32(-np.inf)
        for split in range(job.splits):
            top = max(top, _partial(job, split)[lane, width])
        mass = np.exp(sink_logit - top) if job.sink_logits else np.float32(0)
        for split in range(job.splits):
            below = _partial(job, split)[lane, width] - top
            shares[split, lane] = 0 if below < -40 else np.exp(below)  # subnormal numbers are slow
            mass += shares[split, lane] * _partial(job, split)[lane, width + 1]
        for split in range(job.splits):
            shares[split, lane] = share = shares[split, lane] / mass
            sums, total = _partial(job, split)[lane], out[lane]
            for d in range(width):
                total[d] += share * sums[d]
    return out, shares


@inner
def _add_attention(job: Job, shares: Floats, tiles: int) -> None:
    mean = np.float32(1 / (job.block * job.group))
    for tile in range(tiles):
        (tier, first, count), (split, index) = locate(job, tile), divmod(tile, job.split_tiles)
        if tier != RING and tier != BANK:
            continue
        received = numbers((job.attention if tier == BANK else job.ring_attention) + 4 * first, count)
        weights, share = job.weights + 4 * split * _weights_size(job), shares[split]
        if by_token(job):
            for lane in range(len(share)):
                row = numbers(weights + 4 * (lane * job.split_tiles + index) * TILE, count)
                for slot in range(count):
                    received[slot] += mean * share[lane] * row[slot]
        else:
            for slot in range(count):
                row, total = numbers(weights + 4 * (index * TILE + slot) * job.lanes, len(share)), np.float32(0)
                for lane in range(len(share)):
                    total += share[lane] * row[lane]
                received[slot] += mean * total
