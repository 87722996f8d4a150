"""K-Means Memory and Tiered Memory, held to memory/policies/kmeans.py and tiered.py."""

import numpy as np

from tieredkv.kernels.cpu.algebra import add_product, padded, squared_distance
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.job import (
    AGE,
    BIAS,
    BIRTHS,
    DEATHS,
    MERGES,
    NERODE_MERGES,
    REFUSALS,
    Job,
    bank_used,
    events,
    exact,
    exact_slot,
    free,
    numbers,
    occupied,
    open_job,
    stat,
)
from tieredkv.kernels.cpu.journal import note_slot, note_token
from tieredkv.kernels.cpu.rotation import rotate_by_ages
from tieredkv.kernels.cpu.storage import fetch, put
from tieredkv.kernels.cpu.workspace import Floats, Workspace, empty, integers, matrix, zeros
from tieredkv.memory.rules import DISTANCE_RATE, EPOCH


def after_chunk(address: int, workspace: Workspace, queries: int, _: int) -> int:
    job = open_job(address)
    probes, position, bias = matrix(job.probes, job.probe_count, job.width), job.position, stat(job, BIAS)
    for g, query in enumerate(matrix(queries, job.group if job.nerode else 0, job.width)):
        for d in range(job.width):
            probes[((position - 1) * job.group + g) % len(probes), d] = query[d]

    leaked, used = job.leak_rate * (position % EPOCH), bank_used(job, position)
    for slot in range(used):
        if position % EPOCH == 0:
            bias[slot] -= np.float32(job.leak_rate * EPOCH)
        if occupied(job, slot) and bias[slot] < np.float32(job.log_floor + leaked):
            free(job, slot)
            events(job)[DEATHS] += 1
            note_slot(job, slot, slot, 0.0)
    if used:
        keys, pair = empty(workspace, used, job.width), empty(workspace, 3, job.width)
        fetch(exact(job, job.bank_keys), 0, keys)
        slot, share = _insert(job, keys, pair, leaked)
        note_token(job, slot, share)
        if job.nerode and position % job.nerode == 0:
            fetch(exact(job, job.bank_keys), 0, keys)
            _nerode(job, keys, probes, pair, workspace)
    return 1


@inner
def _insert(job: Job, keys: Floats, token: Floats, leaked: float) -> tuple[int, float]:
    """Returns the slot that took the token, and the token's share of it."""
    source, register = exact_slot(job, job.position - job.ring - 1), numbers(job.registers, 1)
    fetch(exact(job, job.keys), source, token[:1])
    fetch(exact(job, job.values), source, token[1:2])
    nearest, vacancy, least = -1, -1, np.float32(np.inf)
    for slot in range(len(keys)):
        if occupied(job, slot):
            gap = squared_distance(keys[slot], token[0])
            if gap < least or nearest < 0:
                nearest, least = slot, gap
        elif vacancy < 0:
            vacancy = slot
    distance, mean = np.sqrt(least), register[0]
    born = vacancy >= 0 and (nearest < 0 or job.gate == 0 or distance > job.gate * mean)
    events(job)[BIRTHS if born else MERGES] += 1
    events(job)[REFUSALS] += vacancy >= 0 and not born
    if nearest >= 0:
        register[0] = mean + DISTANCE_RATE * (distance - mean) if mean > 0 else distance
    slot = vacancy if born else nearest
    return slot, _blend(job, slot, token, leaked, np.float64(job.ring + 1))


@inner
def _blend(job: Job, slot: int, pair: Floats, log_mass: float, age: float) -> float:
    """Merge the key and the value that begin `pair` [3, width] into `slot` by mass. Returns their share."""
    top = max(stat(job, BIAS)[slot], log_mass)
    kept, added = np.exp(stat(job, BIAS)[slot] - top), np.exp(log_mass - top)
    old, new = np.float32(kept / (kept + added)), np.float32(added / (kept + added))
    vector = pair[2:]
    for part, stored in enumerate((exact(job, job.bank_keys), exact(job, job.bank_values))):
        fetch(stored, slot, vector)
        for d in range(pair.shape[1]):
            vector[0, d] = old * vector[0, d] + new * pair[part, d]
        put(stored, slot, vector[0])
    stat(job, AGE)[slot] = old * stat(job, AGE)[slot] + new * age
    stat(job, BIAS)[slot] = top + np.log(kept + added)
    return np.float64(new)


@inner
def _nerode(job: Job, keys: Floats, probes: Floats, pair: Floats, workspace: Workspace) -> None:
    slots, width = keys.shape
    if job.reindex:
        rotate_by_ages(job, keys, stat(job, AGE), 0, 1)
    columns = padded(len(probes))
    across, profiles = zeros(workspace, width, columns), zeros(workspace, slots, columns)
    values = empty(workspace, slots, width)
    for probe in range(len(probes)):
        for d in range(width):
            across[d, probe] = probes[probe, d]
    add_product(profiles, keys, width, 1, across)
    fetch(exact(job, job.bank_values), 0, values)

    first, value_limit = integers(workspace, slots), job.tv * job.tv * width
    for slot in range(slots):
        first[slot] = slot
        for other in range(slot if occupied(job, slot) else 0):
            same_values = occupied(job, other) and squared_distance(values[slot], values[other]) <= value_limit
            if same_values and _agree(profiles[slot], profiles[other], job.tau):
                first[slot] = other
                break

    for target in range(slots):
        heaviest = stat(job, BIAS)[target]
        for slot in range(target + 1, slots if first[target] == target else 0):
            if first[slot] == target:
                fetch(exact(job, job.bank_keys), slot, pair[:1])
                fetch(exact(job, job.bank_values), slot, pair[1:2])
                heaviest = max(heaviest, stat(job, BIAS)[slot])
                log_mass, age = np.float64(stat(job, BIAS)[slot]), np.float64(stat(job, AGE)[slot])
                note_slot(job, target, slot, _blend(job, target, pair, log_mass, age))
                free(job, slot)
                note_slot(job, slot, slot, 0.0)
                events(job)[NERODE_MERGES] += 1
        if not job.sums_mass and stat(job, BIAS)[target] > heaviest:
            stat(job, BIAS)[target] = heaviest
            note_slot(job, target, target, 0.0)


@inner
def _agree(left: Floats, right: Floats, tolerance: float) -> bool:
    differing = 0
    for i in range(len(left)):
        differing += not abs(left[i] - right[i]) <= tolerance
    return differing == 0
