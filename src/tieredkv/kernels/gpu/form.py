"""What the kernels are compiled for. Positions, budgets and batch sizes are not among it."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
import triton
import triton.language as tl

from tieredkv.state.layout import LayerShape, Layout
from tieredkv.state.quantise import packed_bytes

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
LEAST_DOT = 16  # the shortest side of a product


@dataclass(frozen=True)
class Form:
    dtype: tl.dtype
    width: int
    half: int  # the lanes that hold half a vector: a power of two
    group: int
    pairs: int
    interleaved: bool
    softcap: float
    block: int
    banked: bool
    reindex: bool
    key_bits: int
    value_bits: int
    key_stride: int  # of a bank's vector: in bytes if it is quantised, else in numbers
    value_stride: int

    @cached_property
    def unquantised(self) -> "Form":
        """For kernels that touch no vector of the bank, so that they are not compiled again after a repack."""
        return replace(self, key_bits=0, value_bits=0, key_stride=self.width, value_stride=self.width)


@lru_cache(maxsize=256)
def form_of(shape: LayerShape, layout: Layout, softcap: float) -> Form:
    width, pairs = shape.width, len(shape.rotary.frequencies)
    return Form(
        dtype=DTYPES[shape.dtype],
        width=width,
        half=max(LEAST_DOT, triton.next_power_of_2(width) // 2),
        group=shape.group,
        pairs=pairs,
        interleaved=bool(pairs) and shape.rotary.interleaved,
        softcap=softcap,
        block=layout.block,
        banked=layout.bank > 0,
        reindex=layout.reindex,
        key_bits=layout.key_bits,
        value_bits=layout.value_bits,
        key_stride=packed_bytes(width, layout.key_bits) if layout.quantised else width,
        value_stride=packed_bytes(width, layout.value_bits) if layout.quantised else width,
    )
