"""One head's state as the kernels see it, and the row of a table that it is opened from."""

import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tieredkv.kernels.rules import FoldRule
from tieredkv.state.layout import Layout

FAR = 1 << 30  # stands in for an unlimited ring or any greater position, so that sums stay within int32


class Part(NamedTuple):
    """Some heads of one row. It is all that their table depends on, so a table that is kept by it cannot go stale."""

    row: int
    heads: tuple[int, ...]
    rule: Any
    layout: Layout
    exact: int  # the slots of `keys`
    addresses: tuple[int, ...]  # of a State's tensors, in order


class Head(NamedTuple):
    exact_keys: tl.tensor
    exact_values: tl.tensor
    heat: tl.tensor
    bank_keys: tl.tensor
    bank_values: tl.tensor
    stats: tl.tensor  # rows of `bank` numbers: bias, age, heat and, if it merges, count
    probes: tl.tensor
    registers: tl.tensor
    events: tl.tensor
    ranges: tl.tensor
    row: tl.tensor
    number: tl.tensor  # among the layer's heads
    pins: tl.tensor
    ring: tl.tensor
    bank: tl.tensor
    window: tl.tensor
    oldest: tl.tensor
    tracks_heat: tl.tensor
    merges: tl.tensor
    retains: tl.tensor
    age_cap: tl.tensor
    protected: tl.tensor
    fade: tl.tensor


def describe(part: Part, window: int, oldest: int) -> list[list[int]]:
    """A row of 26 numbers for each head, as `open_head` reads them."""
    layout, rule = part.layout, part.rule or FoldRule(False, 0, 0, 0)
    if any(address % 16 for address in part.addresses):
        raise ValueError("the GPU kernels need each tensor of a state to be aligned to 16 bytes")
    (fade,) = struct.unpack("i", struct.pack("f", rule.fade))
    sizes = [layout.pins, min(layout.ring, FAR), layout.bank, min(window, 2 * FAR - 1), min(oldest, FAR)]
    policy = [layout.tracks_heat, rule.merges, rule.retains, min(rule.age_cap, FAR), rule.protected, fade]
    return [
        [*part.addresses, part.row, number, *sizes, *policy, index, index * part.exact, index * layout.slot_stats]
        for index, number in enumerate(part.heads)
    ]


@triton.jit
def _pointer(field: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Only a tensor's start is promised to be aligned. From there the compiler works out how wide a load may be."""
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(dtype)), 16)


@triton.jit
def open_head(heads: tl.tensor, job: tl.tensor, f: tl.constexpr) -> Head:
    """The compiler drops the loads of what a kernel does not use."""
    at = heads + job * 26
    ring, bank, merges = tl.load(at + 13), tl.load(at + 14), tl.load(at + 18)
    index, exact_before, stats_before = tl.load(at + 23), tl.load(at + 24), tl.load(at + 25)
    stored: tl.constexpr = tl.uint8 if f.key_bits else f.dtype
    return Head(
        _pointer(at, f.dtype) + exact_before * f.width,
        _pointer(at + 1, f.dtype) + exact_before * f.width,
        _pointer(at + 2, tl.float32) + index * (ring + f.block),
        _pointer(at + 3, stored) + index * bank * f.key_stride,
        _pointer(at + 4, stored) + index * bank * f.value_stride,
        _pointer(at + 5, tl.float32) + stats_before * bank,
        _pointer(at + 6, tl.float32) + index * (1 + merges) * f.width,
        _pointer(at + 7, tl.float32) + index * 4,
        _pointer(at + 8, tl.int64) + index * 5,
        _pointer(at + 9, f.dtype) + index * 4 * f.width,
        tl.load(at + 10),
        tl.load(at + 11),
        tl.load(at + 12).to(tl.int32),
        ring.to(tl.int32),
        bank.to(tl.int32),
        tl.load(at + 15).to(tl.int32),
        tl.load(at + 16).to(tl.int32),
        tl.load(at + 17) != 0,
        merges != 0,
        tl.load(at + 19) != 0,
        tl.load(at + 20).to(tl.float32),
        tl.load(at + 21).to(tl.float32),
        tl.load(at + 22).to(tl.int32).to(tl.float32, bitcast=True),
    )
