"""Vectors in 8 or 4 bits a number.

A vector is first standardised by its head's `ranges`, a centre and a spread for each dimension: keys have dimensions
far larger than the rest. It is stored as a bfloat16 scale and then its codes. At 4 bits the low halves of the bytes
hold the first half of the vector.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE_BYTES = 2
LEAST_SCALE = 1e-30
SPREAD_FLOOR = 0.02  # of the mean variance, for a dimension that happens not to vary in the opening


def packed_bytes(width: int, bits: int) -> int:
    return SCALE_BYTES + -(-width * bits // 8)


def measure_ranges(vectors: Tensor) -> Tensor:
    """[heads, count, width] -> the centre and the spread [heads, 2, width], which is at most 1."""
    variance, centre = torch.var_mean(vectors.detach(), 1, correction=0)
    variance = variance + SPREAD_FLOOR * variance.mean(-1, True) + LEAST_SCALE
    return torch.stack([centre, (variance / variance.amax(-1, True)).sqrt()], 1)


def encode(vectors: Tensor, ranges: Tensor, bits: int) -> Tensor:
    """[heads, count, width] -> bytes [heads, count, packed_bytes]. Encoding what was decoded changes nothing."""
    top = (1 << bits) - 1
    standard = (vectors - ranges[:, :1]) / ranges[:, 1:]
    scale = (standard.abs().amax(-1, True) / (top / 2)).clamp(min=LEAST_SCALE).bfloat16()
    codes = (standard / scale + top / 2).round().nan_to_num(0).clamp(0, top).byte()
    if bits == 4:
        low, high = F.pad(codes, (0, codes.shape[-1] % 2)).chunk(2, -1)
        codes = low | high << 4
    return torch.cat([scale.view(torch.uint8), codes], -1)


def decode(packed: Tensor, ranges: Tensor, bits: int) -> Tensor:
    codes = packed[..., SCALE_BYTES:]
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)[..., : ranges.shape[-1]]
    standard = (codes.to(ranges.dtype) - ((1 << bits) - 1) / 2) * scales(packed)
    return ranges[:, :1] + ranges[:, 1:] * standard


def scales(packed: Tensor) -> Tensor:
    return packed[..., :SCALE_BYTES].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
