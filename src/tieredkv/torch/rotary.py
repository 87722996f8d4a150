"""Rotary position embedding: rotating keys and queries by a number of positions."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """One layer's rotation. With no frequencies it rotates nothing; with few, only the first dimensions."""

    frequencies: tuple[float, ...] = ()
    interleaved: bool = False

    def phases(self, positions: Tensor) -> Tensor:
        """Cosines and sines [..., 2, pairs], in float64 on the CPU: float32 angles drift by position 10**6."""
        return _phases(positions.cpu().double(), self.frequencies)

    def rotate_by(self, vectors: Tensor, distance: Tensor) -> Tensor:
        """Rotate `vectors` [..., width] forward by `distance` [...], which lies within the trained length."""
        distance = distance.float() if distance.is_mps else distance.double()
        return self.rotate(vectors, _phases(distance, self.frequencies))

    def rotate(self, vectors: Tensor, phases: Tensor) -> Tensor:
        pairs = len(self.frequencies)
        cos, sin = phases.to(vectors.dtype).to(vectors.device).unbind(-2)
        rotated, rest = vectors[..., : 2 * pairs], vectors[..., 2 * pairs :]
        axis = -1 if self.interleaved else -2
        x, y = rotated.unflatten(-1, (pairs, 2) if self.interleaved else (2, pairs)).unbind(axis)
        return torch.cat([torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2), rest], -1)


def _phases(positions: Tensor, frequencies: tuple[float, ...]) -> Tensor:
    angles = positions[..., None] * positions.new_tensor(frequencies)
    return torch.stack([angles.cos(), angles.sin()], -2)
