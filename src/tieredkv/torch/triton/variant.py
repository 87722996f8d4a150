"""What the kernels are compiled for. Positions, budgets and batch sizes are not among it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

import triton
import triton.language as tl

from tieredkv.memory.formats import BFLOAT16, FLOAT16, FLOAT32

DTYPES = {FLOAT32: tl.float32, BFLOAT16: tl.bfloat16, FLOAT16: tl.float16}
LEAST_DOT = 16  # the shortest side of a product


@dataclass(frozen=True)
class Variant:
    dtype: tl.dtype
    width: int
    half: int  # the lanes that hold half a vector: a power of two
    alignment: int  # of a vector in the model's own type, in bytes
    group: int
    pairs: int
    interleaved: bool
    block: int
    banked: bool
    reindex: bool
    key_codec: int  # 0 is the model's own type
    value_codec: int
    key_stride: int  # of a bank's vector: in bytes if it is quantised, else in numbers
    value_stride: int
    softcap: float = 0.0

    @classmethod
    def of(cls, head: dict[str, Any]) -> "Variant":
        """`head` is a HEAD record."""
        width, sides = head["width"], ("key", "value")
        formats = [head[f"{side}_codec"] * (head[f"{side}_codec"] != head["dtype"]) for side in sides]
        strides = [head[f"{side}_bytes"] if codec else width for side, codec in zip(sides, formats, strict=True)]
        lanes = max(LEAST_DOT, triton.next_power_of_2(width) // 2), gcd(head["exact_bytes"], 16), head["group"]
        rotation = head["pairs"], bool(head["pairs"] and head["interleaved"])
        layout = head["block"], head["bank"] > 0, bool(head["reindex"])
        return cls(DTYPES[head["dtype"]], width, *lanes, *rotation, *layout, *formats, *strides)

    @cached_property
    def unquantised(self) -> "Variant":
        """For kernels that touch no vector of the bank, so that they are not compiled again after a repack."""
        return replace(self, key_codec=0, value_codec=0, key_stride=self.width, value_stride=self.width)
