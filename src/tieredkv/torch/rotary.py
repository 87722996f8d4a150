"""Rotary position embedding: rotating keys and queries by a number of positions."""

import torch
from torch import Tensor

from tieredkv.memory.layout import AGE_ROUNDING, Rotary


def phases(rotary: Rotary, positions: Tensor) -> Tensor:
    """Cosines and sines [..., 2, pairs], in float64 on the CPU: float32 angles drift by position 10**6."""
    return _phases(positions.cpu().double(), rotary.frequencies)


def rotate_by(rotary: Rotary, vectors: Tensor, distance: Tensor) -> Tensor:
    """Rotate `vectors` [..., width] forward by `distance` [...], which lies within the trained length."""
    distance = distance.float() if distance.is_mps else distance.double()
    return rotate(rotary, vectors, _phases(distance, rotary.frequencies))


def rotate(rotary: Rotary, vectors: Tensor, phases: Tensor) -> Tensor:
    pairs = len(rotary.frequencies)
    cos, sin = phases.to(vectors.dtype).to(vectors.device).unbind(-2)
    rotated, rest = vectors[..., : 2 * pairs], vectors[..., 2 * pairs :]
    axis = -1 if rotary.interleaved else -2
    x, y = rotated.unflatten(-1, (pairs, 2) if rotary.interleaved else (2, pairs)).unbind(axis)
    return torch.cat([torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2), rest], -1)


def whole_age(age: Tensor) -> Tensor:
    return (age + AGE_ROUNDING).floor()


def _phases(positions: Tensor, frequencies: tuple[float, ...]) -> Tensor:
    angles = positions[..., None] * positions.new_tensor(frequencies)
    return torch.stack([angles.cos(), angles.sin()], -2)
