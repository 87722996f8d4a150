"""The slots that a chunk attends to, a tile at a time. A tile lies within one tier."""

import numpy as np
from numba import carray

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.codec import decode
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.job import AGE, BIAS, Job, bank_used, banked, exact, stat
from tieredkv.kernels.cpu.lanes import Lanes, where_less
from tieredkv.kernels.cpu.rotation import decode_and_rotate, rotate_by_ages
from tieredkv.kernels.cpu.storage import Vectors
from tieredkv.kernels.cpu.workspace import LINE, Floats
from tieredkv.memory.rules import EPOCH
from tieredkv.torch.slots import FREE

TILE = 32  # slots widened to float32 at a time, few enough to stay in the first-level cache
PINNED, RING, FRESH, BANK, END = range(5)
Place = tuple[int, int, int]  # a tile's tier, its first slot there, and its number of slots


@inner
def locate(job: Job, tile: int) -> Place:
    """Past the last tile it gives END, and how many tiles further on it is."""
    pinned = min(job.position, job.pins)
    sizes = pinned, min(job.position - pinned, job.ring + job.block), job.tokens, bank_used(job, job.position)
    for tier in range(END):
        if tile * TILE < sizes[tier]:
            return tier, tile * TILE, min(TILE, sizes[tier] - tile * TILE)
        tile -= -(-sizes[tier] // TILE)
    return END, tile, 0


@inner
def stored(job: Job, tier: int, values: int) -> Vectors:
    """A tier's keys (0) or values (1)."""
    if tier == BANK:
        return banked(job, values)[0]
    if tier == FRESH:
        return exact(job, job.fresh + values * job.tokens * job.exact_bytes)
    return exact(job, (job.values if values else job.keys) + (tier == RING) * job.pins * job.exact_bytes)


@inner
def widen(job: Job, place: Place, values: int, out: Floats) -> None:
    tier, first, count = place
    decode(stored(job, tier, values), first, out[:count], banked(job, values)[1])


@inner
def ask_for(job: Job, place: Place) -> None:
    """Start to bring a tile into the cache. The weights have pushed it out, and it is too short for the processor to
    see it coming.
    """
    tier, first, count = place
    for values in range(2 if count else 0):
        vectors = stored(job, tier, values)
        _prefetch(vectors.address + first * vectors.stride, count * vectors.stride)
    if tier == BANK:
        for numbers in (job.bias, job.age, job.attention):
            _prefetch(numbers + 4 * first, 4 * count if numbers else 0)


@inner
def _prefetch(address: int, nbytes: int) -> None:
    data = carray(pointer(address), nbytes, np.uint8)
    for at in range(0, nbytes, LINE):
        lanes.prefetch(data, at, 1)


@inner
def load_keys(job: Job, place: Place, keys: Floats, notes: Floats) -> None:
    """Also fills `notes` [3, TILE]: bias, age and reach. A slot is visible to token t while 0 <= age + t < reach."""
    (tier, first, count), position, recent = place, job.position, job.ring + job.block
    bias, age, reach, ahead = notes[0], notes[1], notes[2], job.block - 1 - position % job.block
    for i in range(TILE):
        bias[i], age[i], reach[i] = 0, 0, 0
    if tier == PINNED:
        seen_from = job.pins_held_at - ahead if job.reindex and position >= job.pins_held_from else position
        for i in range(count):
            age[i], reach[i] = seen_from - first - i, job.window
    elif tier == RING:
        newest, oldest_age = (position - 1 - job.pins) % recent - first, job.ring + position % job.block
        for i in range(count):
            own_age = 1 + newest - i + (recent if i > newest else 0)
            age[i], reach[i] = own_age, recent if own_age <= oldest_age else 0  # else it was demoted
    elif tier == FRESH:
        for i in range(count):
            age[i], reach[i] = -first - i, recent if position >= job.pins else job.window
    else:
        beta, leaked = job.beta, job.leak_rate * (position % EPOCH)
        stored_bias, stored_age, ahead = stat(job, BIAS)[first:], stat(job, AGE)[first:], job.block - 1
        for i in range(count):
            bias[i] = beta * (stored_bias[i] - leaked) if stored_bias[i] > FREE / 2 else FREE
        for i in range(count):
            age[i] = stored_age[i]
        for i in range(count):
            reach[i] = np.inf
    if tier == BANK and job.reindex and decode_and_rotate(job, first, keys[:count], age, ahead):
        return
    widen(job, place, 0, keys)
    if job.reindex:
        rotate_by_ages(job, keys[:count], age, ahead, 1)


@inner
def capped(logit: Lanes, softcap: float) -> Lanes:
    doubled = logit * (2 / softcap)
    rise = lanes.exp(where_less(60, doubled, 60, doubled))
    return (rise - 1) / (rise + 1) * softcap
