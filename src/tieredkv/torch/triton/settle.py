"""A fold's last launch: from the workspace back to the bank. It is held to torch/fold.py."""

import triton
import triton.language as tl

from tieredkv.memory import rules
from tieredkv.memory.layout import EVENTS
from tieredkv.torch.triton.attend import FREE
from tieredkv.torch.triton.chunks import open_chunk
from tieredkv.torch.triton.codec import INT4, encode, load_one, load_ranges, load_standard, restore
from tieredkv.torch.triton.head import Head, open_head
from tieredkv.torch.triton.ranking import among
from tieredkv.torch.triton.rotation import rotate_any
from tieredkv.torch.triton.vectors import halves, load, store
from tieredkv.torch.triton.workspace import SIZES, Counts, Workspace, count_up, open_workspace, rotate_widened

PROBE_DECAY = tl.constexpr(rules.PROBE_DECAY)
BIRTHS, MERGES, DEATHS = (tl.constexpr(EVENTS.index(name)) for name in ("births", "merges", "deaths"))


@triton.jit(do_not_specialize=SIZES)
def settle(
    heads: tl.tensor,
    chunks: tl.tensor,
    scratch: tl.tensor,
    slots: int,
    widened: int,
    rates: tl.tensor,
    f: tl.constexpr,
    STATS: tl.constexpr,
) -> None:
    job = tl.program_id(0).to(tl.int64)
    head, work = open_head(heads, job, f), open_workspace(scratch, job, slots, widened, f)
    chunk = open_chunk(chunks, head)
    counts = count_up(head, chunk, f)
    if chunk.offset + chunk.tokens != f.block:
        return
    if counts.born > 0:
        kept = counts.total - counts.surplus
        _store_vectors(head, work, chunk.banked, counts, rates, f)
        tl.debug_barrier()
        if not f.reindex and f.pairs > 0 and chunk.caps:
            _rotate_to_cap(head, work, kept, rates, f)
        expired = _store_stats(head, work, kept, chunk.caps, f, STATS)
        _count(head, BIRTHS, counts.born)
        _count(head, MERGES, tl.where(head.merges, counts.surplus, 0))
        _count(head, DEATHS, tl.where(head.merges, 0, counts.surplus) + expired)

    dim, recent = tl.arange(0, 4 * f.half), tl.arange(0, 2 * f.block)
    probing = head.merges & (dim < 2 * f.width)
    probes = tl.load(head.probes + dim, probing, 0.0)
    tl.debug_barrier()
    tl.store(head.probes + dim, probes * PROBE_DECAY, probing)
    tl.store(head.ring_attention + recent, 0.0, head.tracks_attention & (recent < head.ring + f.block))


@triton.jit
def _count(head: Head, event: tl.constexpr, times: tl.tensor) -> None:
    tl.atomic_add(head.events + event, times.to(tl.int64), sem="relaxed")


@triton.jit
def _store_vectors(
    head: Head, work: Workspace, used: tl.tensor, counts: Counts, rates: tl.tensor, f: tl.constexpr
) -> None:
    """Store the vectors that are new or were merged into. Survivors beyond the capacity move into the holes."""
    index = tl.arange(0, f.block)
    new, sources, targets = (
        used + index,
        tl.load(work.sources + index),
        tl.load(work.targets + index, counts.merges, -1),
    )
    stays = (new < counts.total) & ~among(new, sources)
    moves, is_hole = stays & (new >= head.bank), (sources >= 0) & (sources < head.bank)
    hole_rank = tl.sum((is_hole[None, :] & (sources[None, :] < sources[:, None])).to(tl.int32), 1)
    mover_rank = tl.sum((moves[None, :] & (new[None, :] < new[:, None])).to(tl.int32), 1)
    fills = is_hole[None, :] & (hole_rank[None, :] == mover_rank[:, None])
    home = tl.where(moves, tl.sum(tl.where(fills, sources[None, :], 0), 1), new)

    for merged in range(1 + counts.merges.to(tl.int32)):
        slot, to = tl.where(merged == 1, targets, new), tl.where(merged == 1, targets, home).to(tl.int64)
        present = tl.where(merged == 1, (targets >= 0) & (targets < used), stays)
        if f.reindex and counts.merges:
            rotate_widened(head, work, slot, present, 1, rates, f)
            tl.debug_barrier()
        at = (slot - counts.skipped).to(tl.int64) * f.width
        encode(head.bank_keys + to * f.key_stride, present, work.wide_keys + at, head.ranges, f.key_codec, f)
        value_ranges = head.ranges + 2 * f.width
        encode(head.bank_values + to * f.value_stride, present, work.wide_values + at, value_ranges, f.value_codec, f)
        if f.key_codec == INT4 and head.merges:
            _offset_rounding(head, work.bias + slot, work.wide_keys + at, to, present, f)

    # No slot is both a mover and a hole.
    tl.store(work.bias + home, tl.load(work.bias + new, moves), moves)
    tl.store(work.age + home, tl.load(work.age + new, moves), moves)
    tl.store(work.attention + home, tl.load(work.attention + new, moves), moves)
    tl.store(work.counts + home, tl.load(work.counts + new, moves), moves)
    tl.store(work.score + home, tl.load(work.score + new, moves), moves)


@triton.jit
def _offset_rounding(
    head: Head, biases: tl.tensor, keys: tl.tensor, to: tl.tensor, present: tl.tensor, f: tl.constexpr
) -> None:
    """Adds to `biases` what the mean query's logits lost when `keys` were stored in the bank's slots `to`."""
    dims = halves(f, False)
    tl.debug_barrier()
    x, y = load_standard(head.bank_keys + to * f.key_stride, present, dims, f.key_codec, False, f)
    x, y = restore(x, y, load_ranges(head.ranges, dims, f.key_codec, f), f.key_codec)
    (key_x, key_y), (query_x, query_y) = load(keys, present, dims), load_one(head.probes, dims)
    bias = tl.load(biases, present, 0.0) + tl.sum(query_x * (key_x - x) + query_y * (key_y - y), 1)
    tl.debug_barrier()  # a slot may be named twice, and must be added to once
    tl.store(biases, bias, present)
    tl.debug_barrier()


@triton.jit
def _rotate_to_cap(head: Head, work: Workspace, count: tl.tensor, rates: tl.tensor, f: tl.constexpr) -> None:
    """Keys that are stored rotated move forward to the age cap."""
    dims = halves(f, True)
    for start in range(0, count, 16):
        slot = start + tl.arange(0, 16)
        excess = tl.load(work.age + slot, slot < count, 0.0) - head.age_cap
        starts = head.bank_keys + slot.to(tl.int64) * f.width
        x, y = load(starts, excess > 0, dims)
        x, y = rotate_any(x.to(tl.float32), y.to(tl.float32), excess, rates, f)
        tl.debug_barrier()
        store(starts, excess > 0, dims, x, y)


@triton.jit
def _store_stats(
    head: Head, work: Workspace, kept: tl.tensor, caps: tl.tensor, f: tl.constexpr, STATS: tl.constexpr
) -> tl.tensor:
    """The statistics go back to the bank, held at the age cap. Returns how many slots left the model's window."""
    deaths = tl.full((STATS,), 0, tl.int32)
    for start in range(0, kept, STATS):
        slot = start + tl.arange(0, STATS)
        present = slot < kept
        bias, age = tl.load(work.bias + slot, present, FREE), tl.load(work.age + slot, present, 0.0)
        excess = tl.where(caps, tl.maximum(age - head.age_cap, 0.0), 0.0)
        leaked = bias - excess / head.age_cap
        leaked = tl.where(head.leaks, leaked, tl.maximum(leaked, tl.minimum(bias, 0.0)))
        bias, age = tl.where(caps, leaked, bias), age - excess
        expired = (bias > FREE / 2) & (age + f.block > head.window.to(tl.float32))
        lives = present & ~expired
        tl.store(head.bias + slot, tl.where(expired, FREE, bias), present)
        tl.store(head.age + slot, age, present)
        tl.store(head.attention + slot, tl.load(work.attention + slot, lives, 0.0), present & head.tracks_attention)
        tl.store(head.counts + slot, tl.load(work.counts + slot, lives, 0.0), present & head.has_counts)
        tl.store(head.score + slot, tl.load(work.score + slot, lives, 0.0), present & head.is_scored)
        deaths += expired.to(tl.int32)
    return tl.sum(deaths, 0)
