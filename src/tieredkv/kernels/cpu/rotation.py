"""Rotating queries and keys, to a position or back by an age."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numba import carray

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.job import Job, banked
from tieredkv.kernels.cpu.lanes import LANES, load, store
from tieredkv.kernels.cpu.workspace import Floats
from tieredkv.memory.codecs import INT8, SCALE_BYTES
from tieredkv.memory.layout import AGE_ROUNDING
from tieredkv.torch.rotary import Rotary

FINE_BITS = 6
FINE = 1 << FINE_BITS  # an age is rotated in two steps, so that the table stays small at any trained length


@lru_cache(maxsize=64)
def rotary_tables(rotary: Rotary, max_age: int) -> tuple[np.ndarray, Floats]:
    """The frequencies, with the cosines and sines of one position [3, pairs]; and [FINE + coarse steps, 2, pairs], the
    phases that rotate back by 0, 1, 2... and then by 0, FINE, 2 * FINE...
    """
    rates = np.array(rotary.frequencies, np.float64)
    ages = torch.cat([torch.arange(FINE, device="cpu"), torch.arange(0, max_age + 1, FINE, device="cpu")])
    return np.stack([rates, np.cos(rates), np.sin(rates)]), rotary.phases(-ages).float().numpy()


@inner
def rotate(job: Job, vectors: Floats, position: float, alike: int) -> None:
    """Rotate `vectors` in place, the first `alike` to `position`, the next to the one after, and so on."""
    rates = carray(pointer(job.rates), (3, job.pairs), np.float64)
    step, gap = (2, 1) if job.interleaved else (1, job.pairs)
    for j in range(job.pairs if len(vectors) else 0):
        cos, sin = np.cos(position * rates[0, j]), np.sin(position * rates[0, j])
        for first in range(0, len(vectors), alike):
            c, s = np.float32(cos), np.float32(sin)
            for i in range(first, min(first + alike, len(vectors))):
                x, y = vectors[i, step * j], vectors[i, step * j + gap]
                vectors[i, step * j], vectors[i, step * j + gap] = x * c - y * s, y * c + x * s
            cos, sin = cos * rates[1, j] - sin * rates[2, j], sin * rates[1, j] + cos * rates[2, j]


@inner
def rotate_by_ages(job: Job, keys: Floats, ages: Floats, ahead: int, direction: int) -> None:
    """Rotate keys [count, width] back by `ages` + `ahead`, in place; a `direction` of -1 undoes that."""
    pairs, width, oldest, sign = job.pairs, job.width, job.max_age, np.float32(direction)
    table = carray(pointer(job.age_phases), (FINE + 1 + oldest // FINE, 2, pairs), np.float32)
    whole = 0 if job.interleaved else pairs - pairs % LANES
    step, gap = (2, 1) if job.interleaved else (1, pairs)
    for i in range(len(keys) if whole else 0):
        fine, coarse = _rows(ages[i] + ahead, oldest)
        for j in range(0, whole, LANES):
            (cos, sin), at = _phases(table, fine, coarse, j), i * width + j
            sin, first, second = sin * sign, load(keys, at), load(keys, at + pairs)
            store(keys, at, first * cos - second * sin)
            store(keys, at + pairs, second * cos + first * sin)
    for i in range(len(keys) if whole < pairs else 0):
        fine, coarse = _rows(ages[i] + ahead, oldest)
        for j in range(whole, pairs):
            c = table[fine, 0, j] * table[coarse, 0, j] - table[fine, 1, j] * table[coarse, 1, j]
            s = (table[fine, 1, j] * table[coarse, 0, j] + table[fine, 0, j] * table[coarse, 1, j]) * sign
            x, y = keys[i, step * j], keys[i, step * j + gap]
            keys[i, step * j], keys[i, step * j + gap] = x * c - y * s, y * c + x * s


@inner
def decode_and_rotate(job: Job, first: int, keys: Floats, ages: Floats, ahead: int) -> bool:
    """The bank's keys from `first` on, rotated by their ages in one pass. False if their format has no such path."""
    (stored, ranges), pairs, width, oldest = banked(job, 0), job.pairs, job.width, job.max_age
    if stored.format != INT8 or job.interleaved or 2 * pairs != width or pairs % LANES:
        return False
    table = carray(pointer(job.age_phases), (FINE + 1 + oldest // FINE, 2, pairs), np.float32)
    for i in range(len(keys)):
        address, (fine, coarse) = stored.address + (first + i) * stored.stride, _rows(ages[i] + ahead, oldest)
        scale = lanes.scale_at(address)
        middle = scale * np.float32(127.5)
        for j in range(0, pairs, LANES):
            x = lanes.codes(address + SCALE_BYTES + j, 0, 255) * scale - middle
            y = lanes.codes(address + SCALE_BYTES + pairs + j, 0, 255) * scale - middle
            x = load(ranges, j) + load(ranges, width + j) * x
            y = load(ranges, pairs + j) + load(ranges, width + pairs + j) * y
            cos, sin = _phases(table, fine, coarse, j)
            store(keys, i * width + j, x * cos - y * sin)
            store(keys, i * width + pairs + j, y * cos + x * sin)
    return True


@inner
def _phases(table: Floats, fine: int, coarse: int, pair: int) -> tuple[Any, Any]:
    """The cosines and sines of a vector of pairs."""
    pairs = table.shape[2]
    a, b = 2 * pairs * fine + pair, 2 * pairs * coarse + pair
    cos = load(table, a) * load(table, b) - load(table, a + pairs) * load(table, b + pairs)
    return cos, load(table, a + pairs) * load(table, b) + load(table, a) * load(table, b + pairs)


@inner
def _rows(age: float, oldest: int) -> tuple[int, int]:
    """The two rows of the table that rotate by `age`."""
    rounded = int(age + AGE_ROUNDING) if 0 <= age < oldest else oldest
    return rounded & (FINE - 1), FINE + (rounded >> FINE_BITS)
