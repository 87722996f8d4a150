"""One head as the kernels see it. A job is a HEAD record, followed by its arena's address and its row."""

from typing import NamedTuple

import triton
import triton.language as tl

from tieredkv.memory.rules import HEAD

FAR = tl.constexpr(1 << 30)  # stands in for any greater position, so that sums stay within int32
COLUMNS = tl.constexpr((*(HEAD.names or ()), "arena", "row"))  # as a constant it is part of the key of Triton's cache
JOB = tl.constexpr(len(COLUMNS.value))


class Head(NamedTuple):
    exact_keys: tl.tensor
    exact_values: tl.tensor
    bank_keys: tl.tensor
    bank_values: tl.tensor
    ranges: tl.tensor
    ring_attention: tl.tensor
    bias: tl.tensor
    age: tl.tensor
    attention: tl.tensor
    counts: tl.tensor
    score: tl.tensor
    probes: tl.tensor
    events: tl.tensor
    row: tl.tensor
    number: tl.tensor  # among the layer's heads
    pins: tl.tensor
    ring: tl.tensor
    bank: tl.tensor
    window: tl.tensor
    max_age: tl.tensor
    pins_held_from: tl.tensor
    pins_held_at: tl.tensor
    tracks_attention: tl.tensor
    is_scored: tl.tensor
    merges: tl.tensor
    leaks: tl.tensor
    age_cap: tl.tensor
    protected: tl.tensor
    fade: tl.tensor
    pools: tl.tensor
    has_counts: tl.tensor


@triton.constexpr_function
def _column(columns: tuple[str, ...], name: str) -> int:
    return columns.index(name)


@triton.jit
def _word(job: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(job + _column(COLUMNS, name))


@triton.jit
def _field(job: tl.tensor, name: tl.constexpr, dtype: tl.constexpr, alignment: tl.constexpr) -> tl.tensor:
    """The table aligns a field as its vectors are. From that the compiler works out how wide a load may be."""
    return tl.multiple_of((_word(job, "arena") + _word(job, name)).to(tl.pointer_type(dtype)), alignment)


@triton.jit
def _near(job: tl.tensor, name: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    return tl.minimum(_word(job, name), most).to(tl.int32)


@triton.jit
def open_head(heads: tl.tensor, number: tl.tensor, f: tl.constexpr) -> Head:
    """The compiler drops the loads of what a kernel does not use."""
    job = heads + number * JOB
    return Head(
        _field(job, "keys", f.dtype, f.alignment),
        _field(job, "values", f.dtype, f.alignment),
        _field(job, "bank_keys", tl.uint8 if f.key_codec else f.dtype, 1 if f.key_codec else f.alignment),
        _field(job, "bank_values", tl.uint8 if f.value_codec else f.dtype, 1 if f.value_codec else f.alignment),
        _field(job, "ranges", f.dtype, f.alignment),
        _field(job, "ring_attention", tl.float32, 4),
        _field(job, "bias", tl.float32, 4),
        _field(job, "age", tl.float32, 4),
        _field(job, "attention", tl.float32, 4),
        _field(job, "count", tl.float32, 4),
        _field(job, "score", tl.float32, 4),
        _field(job, "probes", tl.float32, 4),
        _field(job, "events", tl.int64, 8),
        _word(job, "row"),
        _word(job, "index"),
        _near(job, "pins", FAR),
        _near(job, "ring", FAR),
        _near(job, "bank", FAR),
        _near(job, "window", 2 * FAR - 1),
        _near(job, "max_age", FAR),
        _word(job, "pins_held_from"),
        _word(job, "pins_held_at"),
        _word(job, "attention") >= 0,
        _word(job, "score") >= 0,
        _word(job, "merges") != 0,
        _word(job, "leaks") != 0,
        _near(job, "age_cap", FAR).to(tl.float32),
        _word(job, "protected").to(tl.float32),
        _word(job, "fade").to(tl.float64, bitcast=True).to(tl.float32),
        _near(job, "pools", FAR),
        _word(job, "count") >= 0,
    )
