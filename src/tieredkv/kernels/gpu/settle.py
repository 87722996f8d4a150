"""A fold's last launch: from the desk back to the bank. It is held to policies/budgeted.py and age_cap.py."""

import triton
import triton.language as tl

from tieredkv.kernels import rules
from tieredkv.kernels.gpu.desk import SIZES, Desk, Tally, count_up, open_desk, turn_on_desk
from tieredkv.kernels.gpu.head import Head, open_head
from tieredkv.kernels.gpu.pieces import open_piece
from tieredkv.kernels.gpu.ranking import among
from tieredkv.kernels.gpu.read import FREE
from tieredkv.kernels.gpu.rotation import turn_any
from tieredkv.kernels.gpu.vectors import encode, halves, load, store
from tieredkv.state.layout import EVENTS

PROBE_DECAY = tl.constexpr(rules.PROBE_DECAY)
BIRTHS, MERGES, DEATHS = (tl.constexpr(EVENTS.index(name)) for name in ("births", "merges", "deaths"))


@triton.jit(do_not_specialize=SIZES)
def settle(
    heads: tl.tensor,
    pieces: tl.tensor,
    scratch: tl.tensor,
    slots: int,
    widened: int,
    rates: tl.tensor,
    f: tl.constexpr,
    STATS: tl.constexpr,
) -> None:
    job = tl.program_id(0).to(tl.int64)
    head, desk = open_head(heads, job, f), open_desk(scratch, job, slots, widened, f)
    piece = open_piece(pieces, head)
    tally = count_up(head, piece, f)
    if piece.offset + piece.tokens != f.block:
        return
    if tally.born > 0:
        kept = tally.total - tally.surplus
        _store_vectors(head, desk, piece.banked, tally, rates, f)
        tl.debug_barrier()
        if not f.reindex and f.pairs > 0 and piece.caps:
            _turn_to_cap(head, desk, kept, rates, f)
        expired = _store_stats(head, desk, kept, piece.caps, f, STATS)
        _count(head, BIRTHS, tally.born)
        _count(head, MERGES, tl.where(head.merges, tally.surplus, 0))
        _count(head, DEATHS, tl.where(head.merges, 0, tally.surplus) + expired)

    dim, recent = tl.arange(0, 4 * f.half), tl.arange(0, 2 * f.block)
    probing = head.merges & (dim < 2 * f.width)
    probes = tl.load(head.probes + dim, probing, 0.0)
    tl.debug_barrier()
    tl.store(head.probes + dim, probes * PROBE_DECAY, probing)
    tl.store(head.heat + recent, 0.0, head.tracks_heat & (recent < head.ring + f.block))


@triton.jit
def _count(head: Head, event: tl.constexpr, times: tl.tensor) -> None:
    tl.atomic_add(head.events + event, times.to(tl.int64), sem="relaxed")


@triton.jit
def _store_vectors(head: Head, desk: Desk, used: tl.tensor, tally: Tally, rates: tl.tensor, f: tl.constexpr) -> None:
    """Store the vectors that are new or were merged into. Survivors beyond the capacity move into the holes."""
    index = tl.arange(0, f.block)
    new, sources, targets = used + index, tl.load(desk.sources + index), tl.load(desk.targets + index, tally.pools, -1)
    stays = (new < tally.total) & ~among(new, sources)
    moves, is_hole = stays & (new >= head.bank), (sources >= 0) & (sources < head.bank)
    hole_rank = tl.sum((is_hole[None, :] & (sources[None, :] < sources[:, None])).to(tl.int32), 1)
    mover_rank = tl.sum((moves[None, :] & (new[None, :] < new[:, None])).to(tl.int32), 1)
    fills = is_hole[None, :] & (hole_rank[None, :] == mover_rank[:, None])
    home = tl.where(moves, tl.sum(tl.where(fills, sources[None, :], 0), 1), new)

    for merged in range(1 + tally.pools.to(tl.int32)):
        slot, to = tl.where(merged == 1, targets, new), tl.where(merged == 1, targets, home).to(tl.int64)
        present = tl.where(merged == 1, (targets >= 0) & (targets < used), stays)
        if f.reindex and tally.pools:
            turn_on_desk(head, desk, slot, present, 1, rates, f)
            tl.debug_barrier()
        at = (slot - tally.skipped).to(tl.int64) * f.width
        encode(head.bank_keys + to * f.key_stride, present, desk.wide_keys + at, head.ranges, f.key_bits, f)
        value_ranges = head.ranges + 2 * f.width
        encode(head.bank_values + to * f.value_stride, present, desk.wide_values + at, value_ranges, f.value_bits, f)

    # No slot is both a mover and a hole.
    tl.store(desk.bias + home, tl.load(desk.bias + new, moves), moves)
    tl.store(desk.age + home, tl.load(desk.age + new, moves), moves)
    tl.store(desk.heat + home, tl.load(desk.heat + new, moves), moves)
    tl.store(desk.counts + home, tl.load(desk.counts + new, moves), moves)


@triton.jit
def _turn_to_cap(head: Head, desk: Desk, count: tl.tensor, rates: tl.tensor, f: tl.constexpr) -> None:
    """Keys that are stored turned move forward to the age cap."""
    dims = halves(f, True)
    for start in range(0, count, 16):
        slot = start + tl.arange(0, 16)
        excess = tl.load(desk.age + slot, slot < count, 0.0) - head.age_cap
        starts = head.bank_keys + slot.to(tl.int64) * f.width
        x, y = load(starts, excess > 0, dims)
        x, y = turn_any(x.to(tl.float32), y.to(tl.float32), excess, rates, f)
        tl.debug_barrier()
        store(starts, excess > 0, dims, x, y)


@triton.jit
def _store_stats(
    head: Head, desk: Desk, kept: tl.tensor, caps: tl.tensor, f: tl.constexpr, STATS: tl.constexpr
) -> tl.tensor:
    """The statistics go back to the bank, held at the age cap. Returns how many slots left the model's window."""
    deaths = tl.full((STATS,), 0, tl.int32)
    for start in range(0, kept, STATS):
        slot = start + tl.arange(0, STATS)
        present, at = slot < kept, head.stats + slot
        bias, age = tl.load(desk.bias + slot, present, FREE), tl.load(desk.age + slot, present, 0.0)
        excess = tl.where(caps, tl.maximum(age - head.age_cap, 0.0), 0.0)
        bias, age = tl.where(caps & ~head.retains, bias - excess / head.age_cap, bias), age - excess
        expired = (bias > FREE / 2) & (age + f.block > head.window.to(tl.float32))
        tl.store(at, tl.where(expired, FREE, bias), present)
        tl.store(at + head.bank, age, present)
        tl.store(at + 2 * head.bank, tl.load(desk.heat + slot, present & ~expired, 0.0), present)
        tl.store(at + 3 * head.bank, tl.load(desk.counts + slot, present & ~expired, 0.0), present & head.merges)
        deaths += expired.to(tl.int32)
    return tl.sum(deaths, 0)
