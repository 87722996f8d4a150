"""The first kernel: a call's tokens, real ones first, turned and scaled as the read takes them."""

import triton
import triton.language as tl

from tieredkv.kernels.gpu.head import Head
from tieredkv.kernels.gpu.pieces import Piece
from tieredkv.kernels.gpu.rotation import turn
from tieredkv.kernels.gpu.vectors import halves, load, store

_STRIDES = [f"{tensor}_{axis}" for tensor in "qkv" for axis in ("row", "head", "column")]


@triton.jit(do_not_specialize=["q", "k", "v", *_STRIDES, "length"])
def stage(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_row: tl.int64,
    q_head: tl.int64,
    q_column: tl.int64,
    k_row: tl.int64,
    k_head: tl.int64,
    k_column: tl.int64,
    v_row: tl.int64,
    v_head: tl.int64,
    v_column: tl.int64,
    columns: tl.tensor,  # [rows, length]
    phases: tl.tensor,  # [rows, length, 2, 2, pairs]: the token's own, then those from which it sees the pins
    queries: tl.tensor,  # [rows, heads, 2, length * group, width] in float32: the same two ways
    fresh: tl.tensor,  # [rows, heads, 2, length, width]: keys, then values, rounded as they will be stored
    length: int,
    scale: float,
    f: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The grid is tiles of tokens, heads and rows."""
    head, row = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    present, dims = token < length, halves(f, True)
    column = tl.load(columns + row * length + token, present, 0)
    place = (row * tl.num_programs(1) + head) * 2 * length + token

    lane = tl.arange(0, f.half)[None, :]
    at, turns = phases + (row * length + token)[:, None] * (4 * f.pairs) + lane, present[:, None] & (lane < f.pairs)
    cos, sin = tl.load(at, turns, 1.0), tl.load(at + f.pairs, turns, 0.0)
    pin_cos, pin_sin = tl.load(at + 2 * f.pairs, turns, 1.0), tl.load(at + 3 * f.pairs, turns, 0.0)

    x, y = load(k + row * k_row + head * k_head + column * k_column, present, dims)
    x, y = x.to(tl.float32), y.to(tl.float32)
    if not f.reindex:
        x, y = turn(x, y, cos, sin)
    store(fresh + place * f.width, present, dims, x, y)
    vx, vy = load(v + row * v_row + head * v_head + column * v_column, present, dims)
    store(fresh + (place + length) * f.width, present, dims, vx.to(tl.float32), vy.to(tl.float32))

    for member in range(f.group):
        qx, qy = load(q + row * q_row + (head * f.group + member) * q_head + column * q_column, present, dims)
        x, y = qx.to(tl.float32) * scale, qy.to(tl.float32) * scale
        own_x, own_y = turn(x, y, cos, sin)
        store(queries + (place * f.group + member) * f.width, present, dims, own_x, own_y)
        pin_x, pin_y = turn(x, y, pin_cos, pin_sin)
        store(queries + ((place + length) * f.group + member) * f.width, present, dims, pin_x, pin_y)


@triton.jit
def staged_at(head: Head, piece: Piece, layer_heads: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The index of a piece's first key in `fresh`. Its first value is `length` further on."""
    return (head.row * layer_heads + head.number) * 2 * length + piece.first
