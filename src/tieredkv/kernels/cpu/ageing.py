"""Turning keys that are stored unturned to the age at which they are read."""

import numpy as np
import torch

from tieredkv.kernels.cpu.head import Layer
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import LANES, load, store
from tieredkv.kernels.cpu.scratch import Floats
from tieredkv.state.layout import AGE_ROUNDING
from tieredkv.state.rotary import Rotary

FINE_BITS = 6
FINE = 1 << FINE_BITS  # an age is turned in two steps, so that the table stays small at any trained length


def age_phases(rotary: Rotary, oldest: int) -> Floats:
    """[FINE + coarse steps, 2, pairs]: the phases that turn back by 0, 1, 2... and then by 0, FINE, 2 * FINE..."""
    ages = torch.cat([torch.arange(FINE, device="cpu"), torch.arange(0, oldest + 1, FINE, device="cpu")])
    return rotary.phases(-ages).float().numpy()


@inner
def turn_by_ages(layer: Layer, keys: Floats, ages: Floats, ahead: int, direction: int) -> None:
    """Turn keys [count, width] back by `ages` + `ahead`, in place; a `direction` of -1 undoes that."""
    table, pairs, width, sign = layer.age_phases, len(layer.frequencies), layer.width, np.float32(direction)
    whole, oldest = 0 if layer.interleaved else pairs - pairs % LANES, layer.oldest
    step, gap = (2, 1) if layer.interleaved else (1, pairs)
    for j in range(0, whole, LANES):
        for i in range(len(keys)):
            fine, coarse = _rows(ages[i] + ahead, oldest)
            a, b, at = 2 * pairs * fine + j, 2 * pairs * coarse + j, i * width + j
            cos = load(table, a) * load(table, b) - load(table, a + pairs) * load(table, b + pairs)
            sin = (load(table, a + pairs) * load(table, b) + load(table, a) * load(table, b + pairs)) * sign
            first, second = load(keys, at), load(keys, at + pairs)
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
def _rows(age: float, oldest: int) -> tuple[int, int]:
    """The two rows of the table that turn by `age`."""
    rounded = int(age + AGE_ROUNDING) if 0 <= age < oldest else oldest
    return rounded & (FINE - 1), FINE + (rounded >> FINE_BITS)
