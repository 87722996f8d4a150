"""Encodes and decodes a bank's vectors. memory/formats.py has the sizes of the same codecs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.memory import formats
from tieredkv.memory.formats import LEAST_SCALE, SCALE_BYTES, SPREAD_FLOOR


@dataclass(frozen=True)
class Integers:
    """A vector is first standardised by its head's `ranges` [heads, 2, width], since keys have dimensions far larger
    than the rest.
    """

    bits: int

    def encode(self, vectors: Tensor, ranges: Tensor) -> Tensor:
        """[heads, count, width] -> bytes [heads, count, nbytes]. Encoding what was decoded changes nothing."""
        top = (1 << self.bits) - 1
        standard = (vectors - ranges[:, :1]) / ranges[:, 1:]
        scale = (standard.abs().amax(-1, True) / (top / 2)).clamp(min=LEAST_SCALE).bfloat16()
        codes = (standard / scale + top / 2).round().nan_to_num(0).clamp(0, top).byte()
        if self.bits == 4:
            low, high = F.pad(codes, (0, codes.shape[-1] % 2)).chunk(2, -1)
            codes = low | high << 4
        return torch.cat([scale.view(torch.uint8), codes], -1)

    def decode(self, packed: Tensor, ranges: Tensor) -> Tensor:
        codes = packed[..., SCALE_BYTES:]
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], -1)[..., : ranges.shape[-1]]
        standard = (codes.to(ranges.dtype) - ((1 << self.bits) - 1) / 2) * self.scales(packed)
        return ranges[:, :1] + ranges[:, 1:] * standard

    def scales(self, packed: Tensor) -> Tensor:
        return packed[..., :SCALE_BYTES].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)


CODECS = {name: Integers(codec.bits) for name, codec in formats.CODECS.items()}


def measure_ranges(vectors: Tensor) -> Tensor:
    """[heads, count, width] -> each dimension's centre and spread [heads, 2, width]. A spread is at most 1."""
    variance, centre = torch.var_mean(vectors.detach(), 1, correction=0)
    variance = variance + SPREAD_FLOOR * variance.mean(-1, True) + LEAST_SCALE
    return torch.stack([centre, (variance / variance.amax(-1, True)).sqrt()], 1)
