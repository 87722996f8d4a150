"""The end of a block under a FoldRule, held to memory/policies/budgeted.py and `select` in torch/fold.py."""

import numpy as np

from tieredkv.kernels.cpu.algebra import smallest
from tieredkv.kernels.cpu.codec import decode, encode
from tieredkv.kernels.cpu.jit import call, inner
from tieredkv.kernels.cpu.job import (
    AGE,
    ATTENTION,
    BIAS,
    BIRTHS,
    COUNT,
    DEATHS,
    MERGES,
    SCORE,
    Job,
    bank_used,
    banked,
    events,
    exact,
    exact_slot,
    numbers,
    open_job,
    stat,
)
from tieredkv.kernels.cpu.merge import pair_up, pool, weigh
from tieredkv.kernels.cpu.rotation import rotate, rotate_by_ages
from tieredkv.kernels.cpu.storage import fetch
from tieredkv.kernels.cpu.workspace import Floats, Workspace, empty, integers, matrix, zeros
from tieredkv.memory import rules
from tieredkv.memory.layout import AGE_ROUNDING
from tieredkv.torch.slots import FREE


def after_chunk(address: int, workspace: Workspace, queries: int, _: int) -> int:
    job = open_job(address)
    probes, position = matrix(job.probes, job.probe_count, job.width), job.position
    if job.merges:
        share = np.float32((1 - rules.PROBE_DECAY) / (job.block * job.group))
        for query in matrix(queries, job.tokens * job.group, job.width):
            for d in range(len(query)):
                probes[0, d] += share * query[d]
                probes[1, d] += share * query[d] * query[d]
    if position % job.block == 0:
        if position - job.ring > job.pins:
            oldest = max(job.pins, position - job.ring - job.block)
            is_unscored = job.score != 0 and job.score_block != 0
            if is_unscored and not call(job.score_block, address, workspace, oldest, position - job.ring - oldest):
                return 0
            _demote(job, oldest, probes, workspace)
        for moment in probes:
            for d in range(len(moment)):
                moment[d] *= np.float32(rules.PROBE_DECAY)
        if position >= job.first_cap and (position - job.first_cap) % job.cap_period == 0:
            _hold_at_cap(job, workspace)
    return 1


@inner
def _demote(job: Job, oldest: int, probes: Floats, workspace: Workspace) -> None:
    used = bank_used(job, job.position - 1)
    slots = used + job.position - job.ring - oldest
    surplus = max(0, slots - job.bank)
    pools = surplus > 0 and job.merges != 0
    stats = _admit(job, used, oldest, slots, workspace)

    # Unless slots merge, no vector of the bank is looked at.
    skipped = 0 if pools else used
    vectors = empty(workspace, 2 * (slots - skipped), job.width)
    keys, values = vectors[: slots - skipped], vectors[slots - skipped :]
    for part, (wide, ring) in enumerate(((keys, job.keys), (values, job.values))):
        stored, ranges = banked(job, part)
        decode(stored, 0, wide[: used - skipped], ranges)
        for slot in range(used, slots):
            fetch(exact(job, ring), exact_slot(job, oldest + slot - used), wide[slot - skipped :][:1])

    gone, changed = integers(workspace, slots), integers(workspace, slots)
    rank, wanted = _rank(job, stats, workspace) if job.score else stats[ATTENTION], surplus
    if pools:
        if job.reindex:  # keys are compared and pooled as queries see them
            rotate_by_ages(job, keys, stats[AGE], job.block - 1, 1)
        weight = weigh(workspace, stats)
        if not job.score:
            rank, wanted = weight, min(slots - 1, rules.CANDIDATES * job.block)
        sources, targets = pair_up(
            workspace, probes, keys, values, weight, smallest(workspace, rank, wanted), gone, surplus
        )
        for target in targets:
            if not changed[target]:
                changed[target] = True
                pool(probes[0], keys, values, stats, sources, targets, target)
    elif surplus:
        for source in smallest(workspace, rank, wanted):
            gone[source] = True
    events(job)[BIRTHS] += slots - used
    events(job)[MERGES if job.merges else DEATHS] += surplus

    # Survivors beyond the capacity move into the holes.
    mover = job.bank
    for slot in range(slots - surplus):
        source = slot
        if gone[slot]:
            while gone[mover]:
                mover += 1
            source, mover = mover, mover + 1
        if source >= used or changed[source]:
            if pools and job.reindex:
                stats[AGE, source] = np.floor(stats[AGE, source] + np.float32(AGE_ROUNDING))
                rotate_by_ages(job, keys[source : source + 1], stats[AGE, source:], job.block - 1, -1)
            for part, wide in enumerate((keys, values)):
                stored, ranges = banked(job, part)
                encode(stored, slot, wide[source - skipped], ranges)
            for which in range(len(stats)):
                stats[which, slot] = stats[which, source]
    for which in range(len(stats)):
        kept, new = stat(job, which)[: slots - surplus], stats[which]
        for slot in range(len(kept)):
            kept[slot] = new[slot]


@inner
def _admit(job: Job, used: int, oldest: int, slots: int, workspace: Workspace) -> Floats:
    """The statistics of the bank, a block older, and after them those of the demoted tokens."""
    stats, fade = zeros(workspace, SCORE + 1, slots), np.float32(job.fade)
    for which, decay in enumerate((1.0, 1.0, rules.ATTENTION_DECAY, rules.COUNT_DECAY, 1.0)):
        kept, new = stat(job, which)[:used], stats[which]
        for slot in range(len(kept)):
            new[slot] = np.float32(decay) * kept[slot]
    for slot in range(used):
        stats[SCORE, slot] -= fade if stats[BIAS, slot] > FREE / 2 else 0
    for slot in range(used, slots):
        born = oldest + slot - used
        stats[AGE, slot], stats[COUNT, slot] = job.position - born, 1
        if job.attention:
            stats[ATTENTION, slot] = numbers(job.ring_attention, job.ring + job.block)[exact_slot(job, born) - job.pins]
        if job.score:
            stats[SCORE, slot] = numbers(job.scores, 1)[0]
            job.scores += 4
    return stats


@inner
def _rank(job: Job, stats: Floats, workspace: Workspace) -> Floats:
    rank, protected = empty(workspace, 1, stats.shape[1])[0], job.protected
    for slot in range(len(rank)):
        kept = np.inf if stats[AGE, slot] < protected else stats[SCORE, slot]
        rank[slot] = kept if stats[BIAS, slot] > FREE / 2 else -np.inf
    return rank


@inner
def _hold_at_cap(job: Job, workspace: Workspace) -> None:
    key, (keys, ranges), bias, age = empty(workspace, 1, job.width), banked(job, 0), stat(job, BIAS), stat(job, AGE)
    for slot in range(bank_used(job, job.position)):
        excess = age[slot] - np.float32(job.age_cap)
        if excess > 0:
            age[slot] = job.age_cap
            bias[slot] -= excess / job.age_cap if job.leaks else 0
        if excess > 0 and not job.reindex:
            decode(keys, slot, key, ranges)
            rotate(job, key, float(excess), 1)
            encode(keys, slot, key[0], ranges)
