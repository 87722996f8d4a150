"""The first kernel: a step's tokens, rotated and scaled as attention takes them."""

import triton
import triton.language as tl

from tieredkv.torch.triton.chunks import Chunk
from tieredkv.torch.triton.head import Head, open_head
from tieredkv.torch.triton.rotation import rotate_any
from tieredkv.torch.triton.vectors import halves, load, store

_STRIDES = [f"{tensor}_{axis}" for tensor in "qkv" for axis in ("token", "head")]


@triton.jit(do_not_specialize=["heads", "spans", "q", "k", "v", *_STRIDES, "length"])
def stage(
    heads: tl.tensor,
    spans: tl.tensor,  # [rows, 3]: each row's position, its first token and its number of tokens
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_token: tl.int64,
    q_head: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    queries: tl.tensor,  # [heads, 2, length * group, width] in float32: as they see the rest, and then the pins
    fresh: tl.tensor,  # [heads, 2, length, width]: keys, then values, rounded as they will be stored
    length: int,
    scale: float,
    rates: tl.tensor,
    f: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The grid is tiles of tokens, and jobs."""
    head = open_head(heads, tl.program_id(1).to(tl.int64), f)
    span, index, dims = spans + 3 * head.row, tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), halves(f, True)
    own, token, present = tl.load(span) + index, tl.load(span + 1) + index, index < tl.load(span + 2)
    of_pins, place = tl.where(own < head.pins_held_from, own, head.pins_held_at), head.number * 2 * length + token
    if f.reindex:
        own = own % f.block + 1 - f.block
        of_pins = own

    x, y = load(k + head.number * k_head + token * k_token, present, dims)
    x, y = x.to(tl.float32), y.to(tl.float32)
    if not f.reindex:
        x, y = rotate_any(x, y, own, rates, f)
    store(fresh + place * f.width, present, dims, x, y)
    vx, vy = load(v + head.number * v_head + token * v_token, present, dims)
    store(fresh + (place + length) * f.width, present, dims, vx.to(tl.float32), vy.to(tl.float32))

    for member in range(f.group):
        qx, qy = load(q + (head.number * f.group + member) * q_head + token * q_token, present, dims)
        x, y = qx.to(tl.float32) * scale, qy.to(tl.float32) * scale
        own_x, own_y = rotate_any(x, y, own, rates, f)
        store(queries + (place * f.group + member) * f.width, present, dims, own_x, own_y)
        pin_x, pin_y = rotate_any(x, y, of_pins, rates, f)
        store(queries + ((place + length) * f.group + member) * f.width, present, dims, pin_x, pin_y)


@triton.jit
def staged_at(head: Head, chunk: Chunk, length: tl.tensor) -> tl.tensor:
    """The index of a chunk's first key in `fresh`. Its first value is `length` further on."""
    return head.number * 2 * length + chunk.first
