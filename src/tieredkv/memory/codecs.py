"""The formats of a bank's vectors. A new one is an entry in CODECS, and runs on any kernels whose codec has its id."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT8, INT4 = range(6)  # how a table names a format
FLOATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float64: FLOAT64}
SCALE_BYTES = 2
LEAST_SCALE = 1e-30
SPREAD_FLOOR = 0.02  # of the mean variance, for a dimension that happens not to vary in the opening


@dataclass(frozen=True)
class Integers:
    """A bfloat16 scale, then 8 or 4 bits a number. At 4 bits the low halves hold the first half of the vector.

    A vector is first standardised by its head's `ranges` [heads, 2, width], since keys have dimensions far larger than
    the rest.
    """

    id: int
    bits: int

    def nbytes(self, width: int) -> int:
        return SCALE_BYTES + -(-width * self.bits // 8)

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
        """They are finite if the vectors were."""
        return packed[..., :SCALE_BYTES].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)


CODECS = {"8": Integers(INT8, 8), "4": Integers(INT4, 4)}  # by their names in a spec and in a file


def measure_ranges(vectors: Tensor) -> Tensor:
    """[heads, count, width] -> each dimension's centre and spread [heads, 2, width]. A spread is at most 1."""
    variance, centre = torch.var_mean(vectors.detach(), 1, correction=0)
    variance = variance + SPREAD_FLOOR * variance.mean(-1, True) + LEAST_SCALE
    return torch.stack([centre, (variance / variance.amax(-1, True)).sqrt()], 1)
