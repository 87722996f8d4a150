"""One layer's step, held to torch/reference.py."""

import numpy as np
from numba import carray

from tieredkv.kernels.cpu.algebra import padded
from tieredkv.kernels.cpu.jit import atomic_add, atomic_load, call, inner, pointer
from tieredkv.kernels.cpu.job import (
    AGE,
    BIAS,
    DEATHS,
    STEP,
    Job,
    bank_used,
    events,
    exact,
    exact_slot,
    free,
    make_job,
    numbers,
    occupied,
    open_job,
    stat,
)
from tieredkv.kernels.cpu.rotation import rotate, rotate_by_ages
from tieredkv.kernels.cpu.splits import attend, by_token, help_out
from tieredkv.kernels.cpu.storage import Vectors, fetch, put
from tieredkv.kernels.cpu.workspace import (
    USED,
    Floats,
    Workspace,
    claim,
    empty,
    header,
    of_thread,
    pause,
    reserve,
    zeros,
)
from tieredkv.memory.codecs import FLOAT32
from tieredkv.torch.convention import FOLD
from tieredkv.torch.slots import FREE

CHUNK = 32  # the most tokens that attend at once
_TAKEN, _FINISHED = 0, 8  # where a STEP has them


def step_layer(address: int, workspaces: int, thread: int, threads: int) -> int:
    """Each of the caller's threads calls this with the address of a STEP. It returns once the whole step is done."""
    step = carray(pointer(address), 1, STEP)[0]
    jobs, spins = step.rows * step.layer_heads, 0
    index = atomic_add(address + _TAKEN, 1)
    while index < jobs:
        if not call(step.run_job, address, claim(workspaces, thread), index % step.rows, index // step.rows):
            step.failed = 1
        atomic_add(address + _FINISHED, 1)
        index = atomic_add(address + _TAKEN, 1)
    workspace = claim(workspaces, thread)
    while atomic_load(address + _FINISHED) < jobs:
        spins = pause(workspace, spins)
        for other in range(threads):
            if help_out(of_thread(workspaces, other), workspace):
                spins = 0
    return not step.failed


def run_job(step: int, workspace: Workspace, row: int, head: int) -> int:
    address = make_job(step, row, head, workspace)
    job, ranges = open_job(address), zeros(workspace, 4, open_job(address).width)
    job.wide_ranges = ranges.ctypes.data
    if job.ranges:
        fetch(exact(job, job.ranges), 0, ranges)
    job.scores += job.index * job.scores_head
    used = header(workspace)[USED]
    while job.remaining:
        header(workspace)[USED] = used
        job.tokens = min(job.remaining, job.block - job.position % job.block if job.bank else CHUNK)
        if job.position < job.pins:
            job.tokens = min(job.tokens, job.pins - job.position)
        queries = _stage(job, workspace)
        _write(job, attend(address, workspace), workspace)
        job.position, job.first, job.remaining = (
            job.position + job.tokens,
            job.first + job.tokens,
            job.remaining - job.tokens,
        )
        closes = job.bank > 0 and job.position % job.block == 0
        if closes:
            _age(job)
        policy = job.fold if job.kind == FOLD else job.cluster
        if job.failed or (job.bank and not call(policy, address, workspace, queries.ctypes.data, 0)):
            return 0
        if closes:
            _close_block(job)
    return 1


@inner
def _stage(job: Job, workspace: Workspace) -> Floats:
    """Returns the chunk's rotated and scaled queries [tokens * group, width].

    Its keys and values are attended to as they will be stored, so that results do not depend on where steps end.
    """
    tokens, group, width, position = job.tokens, job.group, job.width, job.position
    queries, pairs = empty(workspace, tokens * group, width), empty(workspace, 2 * tokens, width)
    ages, scale = empty(workspace, 1, tokens * group)[0], np.float32(job.scale)
    for t in range(tokens):
        fetch(Vectors(job.k + job.index * job.k_head, job.k_token, job.k_format), job.first + t, pairs[t : t + 1])
        fetch(
            Vectors(job.v + job.index * job.v_head, job.v_token, job.v_format), job.first + t, pairs[tokens + t :][:1]
        )
        for lane in range(t * group, (t + 1) * group):
            source = Vectors(job.q + (job.index * group + lane % group) * job.q_head, job.q_token, job.q_format)
            fetch(source, job.first + t, queries[lane : lane + 1])
            ages[lane] = job.block - 1 - (position + t) % job.block
            for d in range(width):
                queries[lane, d] *= scale

    if job.neighbours:
        _as_halves(queries, job.neighbours, workspace)
        _as_halves(pairs[:tokens], job.neighbours, workspace)
    pin_queries = queries
    if job.reindex:
        rotate_by_ages(job, queries, ages, 0, 1)
    else:
        if job.pins and position + tokens > job.pins_held_from:
            pin_queries, moving = empty(workspace, len(queries), width), max(0, job.pins_held_from - position) * group
            fetch(Vectors(np.int64(queries.ctypes.data), 0, FLOAT32), 0, pin_queries)
            rotate(job, pin_queries[:moving], float(position), group)
            rotate(job, pin_queries[moving:], float(job.pins_held_at), len(queries))
        rotate(job, queries, float(position), group)
        rotate(job, pairs[:tokens], float(position), 1)

    job.fresh, job.lanes = reserve(workspace, pairs.size), group if by_token(job) else padded(len(queries))
    for index in range(len(pairs)):
        put(exact(job, job.fresh), index, pairs[index])
    job.queries = job.pin_queries = _laid_out(job, queries, workspace)
    if pin_queries.ctypes.data != queries.ctypes.data:
        job.pin_queries = _laid_out(job, pin_queries, workspace)
    return queries


@inner
def _as_halves(vectors: Floats, pairs: int, workspace: Workspace) -> None:
    given = empty(workspace, 1, 2 * pairs)[0]
    for vector in vectors:
        for d in range(2 * pairs):
            given[d] = vector[d]
        for j in range(pairs):
            vector[j], vector[pairs + j] = given[2 * j], given[2 * j + 1]


@inner
def _laid_out(job: Job, queries: Floats, workspace: Workspace) -> np.int64:
    if by_token(job):
        return np.int64(queries.ctypes.data)
    across = zeros(workspace, job.width, job.lanes)
    for lane in range(len(queries)):
        for d in range(job.width):
            across[d, lane] = queries[lane, d]
    return np.int64(across.ctypes.data)


@inner
def _write(job: Job, out: Floats, workspace: Workspace) -> None:
    vector = empty(workspace, 1, job.width)
    for t in range(job.tokens):
        for g in range(job.group):
            target = Vectors(job.out + (job.index * job.group + g) * job.out_head, job.out_token, job.out_format)
            put(target, job.first + t, out[t * job.group + g])
        for part, stored in enumerate((job.keys, job.values)):
            fetch(exact(job, job.fresh), part * job.tokens + t, vector)
            put(exact(job, stored), exact_slot(job, job.position + t), vector[0])


@inner
def _age(job: Job) -> None:
    bias, age, block = stat(job, BIAS), stat(job, AGE), np.float32(job.block)
    for slot in range(bank_used(job, job.position - 1)):
        age[slot] += block if bias[slot] > FREE / 2 else 0


@inner
def _close_block(job: Job) -> None:
    numbers(job.ring_attention, job.ring + job.block)[:] = 0
    for slot in range(bank_used(job, job.position) if job.position + job.block > job.window else 0):
        if occupied(job, slot) and stat(job, AGE)[slot] + job.block > job.window:
            free(job, slot)
            events(job)[DEATHS] += 1
