"""A fold's first launch: the bank ages, and the demoted tokens join it on the desk. A head that drops slots picks them.

It is held to policies/budgeted.py, retain.py and evict.py.
"""

import triton
import triton.language as tl

from tieredkv.kernels import rules
from tieredkv.kernels.gpu.desk import SIZES, Desk, Tally, count_up, open_desk, turn_on_desk
from tieredkv.kernels.gpu.head import Head, open_head
from tieredkv.kernels.gpu.novelty import novelty
from tieredkv.kernels.gpu.pieces import Piece, open_piece
from tieredkv.kernels.gpu.ranking import smallest
from tieredkv.kernels.gpu.read import FREE
from tieredkv.kernels.gpu.vectors import halves, load_ranges, load_standard, restore, store

HEAT_DECAY, COUNT_DECAY = tl.constexpr(rules.HEAT_DECAY), tl.constexpr(rules.COUNT_DECAY)


@triton.jit(do_not_specialize=SIZES)
def admit(
    heads: tl.tensor,
    pieces: tl.tensor,
    scratch: tl.tensor,
    slots: int,
    widened: int,
    rates: tl.tensor,
    f: tl.constexpr,
    SLOTS: tl.constexpr,  # a tile of vectors
    STATS: tl.constexpr,  # a tile of numbers
) -> None:
    job = tl.program_id(0).to(tl.int64)
    head, desk = open_head(heads, job, f), open_desk(scratch, job, slots, widened, f)
    piece = open_piece(pieces, head)
    tally = count_up(head, piece, f)
    if tally.born == 0:
        return
    _age(head, desk, piece.banked, f, STATS)
    squares = _demote(head, desk, piece, tally, f)
    if tally.pools:
        tl.store(desk.squares, squares + _widen(head, desk, piece.banked, f, SLOTS))
        if f.reindex:
            tl.debug_barrier()
            for start in range(0, tally.total, SLOTS):
                slot = start + tl.arange(0, SLOTS)
                turn_on_desk(head, desk, slot, slot < tally.total, -1, rates, f)
    else:
        tl.debug_barrier()
        tl.store(desk.sources + tl.arange(0, f.block), smallest(desk.worth, tally.total, tally.surplus, f.block, STATS))


@triton.jit
def _lay_out(head: Head, desk: Desk, slot: tl.tensor, present: tl.tensor, stats: tl.tuple) -> None:
    bias, age, heat, count = stats
    tl.store(desk.bias + slot, bias, present)
    tl.store(desk.age + slot, age, present)
    tl.store(desk.heat + slot, heat, present)
    tl.store(desk.counts + slot, count, present)
    retained = tl.where(bias > FREE / 2, tl.where(age < head.protected, float("inf"), heat), -float("inf"))
    tl.store(desk.worth + slot, tl.where(head.retains, retained, heat), present)


@triton.jit
def _age(head: Head, desk: Desk, used: tl.tensor, f: tl.constexpr, STATS: tl.constexpr) -> None:
    """The bank's statistics go to the desk, a block older."""
    for start in range(0, used, STATS):
        slot = start + tl.arange(0, STATS)
        present, at = slot < used, head.stats + slot
        bias = tl.load(at, present, FREE)
        occupied = (bias > FREE / 2).to(tl.float32)
        age = tl.load(at + head.bank, present, 0.0) + f.block * occupied
        heat = tl.load(at + 2 * head.bank, present, 0.0)
        heat = tl.where(head.retains, heat - head.fade * occupied, heat * HEAT_DECAY)
        count = tl.load(at + 3 * head.bank, present & head.merges, 0.0) * COUNT_DECAY
        _lay_out(head, desk, slot, present, (bias, age, heat, count))


@triton.jit
def _demote(head: Head, desk: Desk, piece: Piece, tally: Tally, f: tl.constexpr) -> tl.tensor:
    """The ring's oldest tokens go to the desk. Returns the sum of their values' squares."""
    token, dim, recent = tl.arange(0, f.block), tl.arange(0, 2 * f.half)[None, :], head.ring + f.block
    present, age = token < tally.born, head.ring + tally.born - token
    source = (piece.cursor + piece.tokens + recent - age) % recent
    inside, at = present[:, None] & (dim < f.width), (head.pins + source).to(tl.int64)[:, None] * f.width + dim
    keys, values = (
        tl.load(head.exact_keys + at, inside, 0.0).to(tl.float32),
        tl.load(head.exact_values + at, inside, 0.0).to(tl.float32),
    )
    slot = piece.banked + token
    on_desk = (slot - tally.skipped).to(tl.int64)[:, None] * f.width + dim
    tl.store(desk.wide_keys + on_desk, keys, inside)
    tl.store(desk.wide_values + on_desk, values, inside)
    heat = tl.load(head.heat + source, present & head.tracks_heat, 0.0)
    if head.retains:
        heat = novelty(head, keys, values, tally.born, tally.ever, f)
    ones = tl.full((f.block,), 1.0, tl.float32)
    _lay_out(head, desk, slot, present, (0.0 * ones, age.to(tl.float32), heat, ones))
    return tl.sum(tl.sum(values * values, 1), 0)


@triton.jit
def _widen(head: Head, desk: Desk, used: tl.tensor, f: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """The bank's vectors go to the desk. Returns the sum of the values' squares."""
    dims, squares = halves(f, False), tl.full((SLOTS,), 0.0, tl.float32)
    key_ranges = load_ranges(head.ranges, dims, f.key_bits, f)
    value_ranges = load_ranges(head.ranges + 2 * f.width, dims, f.value_bits, f)
    for start in range(0, used, SLOTS):
        slot = (start + tl.arange(0, SLOTS)).to(tl.int64)
        present = slot < used
        x, y = load_standard(head.bank_keys + slot * f.key_stride, present, dims, f.key_bits, False, f)
        x, y = restore(x, y, key_ranges, f.key_bits)
        store(desk.wide_keys + slot * f.width, present, dims, x, y)
        x, y = load_standard(head.bank_values + slot * f.value_stride, present, dims, f.value_bits, False, f)
        x, y = restore(x, y, value_ranges, f.value_bits)
        store(desk.wide_values + slot * f.width, present, dims, x, y)
        squares += tl.where(present, tl.sum(x * x + y * y, 1), 0.0)
    return tl.sum(squares, 0)
