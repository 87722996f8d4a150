"""Rotating queries and keys. Angles are computed, since a table of them would be larger than a quantised key."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tieredkv.memory import layout
from tieredkv.memory.layout import Rotary
from tieredkv.torch.triton.arithmetic import cos_sin

AGE_ROUNDING = tl.constexpr(layout.AGE_ROUNDING)


def rotation_rates(rotary: Rotary, lanes: int) -> Tensor:
    """The turns that each lane makes in one position, in float64."""
    rates = [frequency / math.tau for frequency in rotary.frequencies]
    return torch.tensor(rates + [0.0] * (lanes - len(rates)), dtype=torch.float64, device="cpu")


@triton.jit
def load_steps(rates: tl.tensor, f: tl.constexpr) -> tl.tensor:
    """The rates in units of 2**-32 turns, whose products wrap round exactly. Float32 would drift at great ages."""
    return (tl.load(rates + tl.arange(0, f.half)) * 4294967296.0 + 0.5).to(tl.int64).to(tl.int32)[None, :]


@triton.jit
def whole_age(age: tl.tensor) -> tl.tensor:
    return tl.floor(age + AGE_ROUNDING)


@triton.jit
def bank_distance(age: tl.tensor, oldest: tl.tensor, f: tl.constexpr) -> tl.tensor:
    """How far back a bank's slot lies from the end of the block."""
    return tl.minimum(whole_age(age + (f.block - 1)).to(tl.int32), oldest)


@triton.jit
def rotate(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple:
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def rotate_whole(x: tl.tensor, y: tl.tensor, distance: tl.tensor, steps: tl.tensor) -> tuple:
    """Rotate forward by a whole `distance` [count]."""
    units = (distance.to(tl.int64)[:, None] * steps).to(tl.int32)
    cos, sin = cos_sin(units.to(tl.float32) * (6.283185307179586 / 4294967296.0))
    return rotate(x, y, cos, sin)


@triton.jit
def rotate_any(x: tl.tensor, y: tl.tensor, distance: tl.tensor, rates: tl.tensor, f: tl.constexpr) -> tuple:
    """Rotate forward by a `distance` [count] that need not be whole."""
    turns = distance.to(tl.float64)[:, None] * tl.load(rates + tl.arange(0, f.half))[None, :]
    cos, sin = cos_sin((turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586)
    return rotate(x, y, cos, sin)
