"""After `attend`: join its splits, add to attention and probes, and store the chunk's keys and values.

It is a launch of its own, because that one's programs look at the slots that it overwrites.
"""

import triton
import triton.language as tl

from tieredkv.memory import rules
from tieredkv.torch.triton.arithmetic import narrow
from tieredkv.torch.triton.attend import FREE, SIZES
from tieredkv.torch.triton.chunks import Chunk, open_chunk, split_ends
from tieredkv.torch.triton.head import Head, open_head
from tieredkv.torch.triton.stage import staged_at

PROBE_DECAY = tl.constexpr(rules.PROBE_DECAY)


@triton.jit(do_not_specialize=[*SIZES, "out", "out_token", "out_head"], do_not_specialize_on_alignment=["sink_logits"])
def finish(
    heads: tl.tensor,
    chunks: tl.tensor,
    queries: tl.tensor,
    fresh: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    logits: tl.tensor,
    length: int,
    split_size: int,
    splits: int,
    lanes: int,
    logged: int,
    out: tl.tensor,
    out_token: tl.int64,
    out_head: tl.int64,
    sink_logits: tl.tensor,  # float32 [query heads], or None, for which another kernel is compiled
    f: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The grid is tiles and heads. Program i takes tile i of the lanes, of the tokens and of the slots."""
    tile, job = tl.program_id(0), tl.program_id(1).to(tl.int64)
    head = open_head(heads, job, f)
    chunk = open_chunk(chunks, head)
    if chunk.tokens == 0:
        return
    _, _, _, used = split_ends(chunk, split_size)
    place, asked = staged_at(head, chunk, length), chunk.tokens * f.group
    masses += job * splits * lanes
    dim, lane = tl.arange(0, 2 * f.half)[None, :], tile * LANES + tl.arange(0, LANES)

    if tile * LANES < asked:
        asking = lane < asked
        inside = asking[:, None] & (dim < f.width)
        sink_logit = _sink_logit(sink_logits, head, lane, f)
        whole = _whole_mass(masses + lane, sink_logit, asking, used, lanes)
        total, shares = tl.full((LANES, 2 * f.half), 0.0, tl.float32), tl.full((LANES,), 0.0, tl.float32)
        if sink_logits is not None:
            shares = tl.exp(tl.where(asking, sink_logit - whole, 0.0))
        for split in range(used):
            share = tl.exp(tl.load(masses + split * lanes + lane, asking, 0.0) - whole)
            partial = tl.load(partials + ((job * splits + split) * lanes + lane)[:, None] * f.width + dim, inside, 0.0)
            total, shares = total + share[:, None] * partial, shares + share
        starts = out + (chunk.first + lane // f.group) * out_token + (head.number * f.group + lane % f.group) * out_head
        tl.store(starts[:, None] + dim, narrow(total / shares[:, None], out.dtype.element_ty), inside)

    if tile * LANES < chunk.tokens:
        _write(head, chunk, fresh + place * f.width, fresh + (place + length) * f.width, lane, f)

    if f.banked:
        if head.merges and tile == 0:
            _observe(head, queries + place * f.group * f.width, asked, f, LANES)
        recent = head.ring + f.block
        if head.tracks_attention and tile * SLOTS < recent + chunk.banked:
            slot = tile * SLOTS + tl.arange(0, SLOTS)
            in_ring, in_bank = slot < chunk.recent, (slot >= recent) & (slot < recent + chunk.banked)
            received = tl.full((SLOTS,), 0.0, tl.float32)
            for first in range(0, asked, LANES):
                reader = first + tl.arange(0, LANES)
                reads = reader < asked
                at = logits + (job * lanes + reader)[:, None] * logged + slot[None, :]
                logit = tl.load(at, reads[:, None] & (in_ring | in_bank)[None, :], FREE)
                whole = _whole_mass(masses + reader, _sink_logit(sink_logits, head, reader, f), reads, used, lanes)
                received += tl.sum(tl.exp(logit - whole[:, None]), 0)
            # Each slot is added to once, so the order of these cannot matter.
            received /= f.block * f.group
            tl.atomic_add(head.ring_attention + slot, received, in_ring, sem="relaxed")
            tl.atomic_add(head.attention + (slot - recent), received, in_bank, sem="relaxed")


@triton.jit
def _sink_logit(sink_logits: tl.tensor, head: Head, lane: tl.tensor, f: tl.constexpr) -> tl.tensor:
    logit = tl.full(lane.shape, FREE, tl.float32)
    if sink_logits is not None:
        logit = tl.load(sink_logits + head.number * f.group + lane % f.group)
    return logit


@triton.jit
def _whole_mass(
    masses: tl.tensor, sink_logit: tl.tensor, asking: tl.tensor, used: tl.tensor, lanes: tl.tensor
) -> tl.tensor:
    """The log of each lane's weight, summed over its sink logit and the splits."""
    top, total = sink_logit, tl.full(asking.shape, 1.0, tl.float32)
    for first in range(0, used, 16):
        split = first + tl.arange(0, 16)[None, :]
        mass = tl.load(masses[:, None] + split * lanes, asking[:, None] & (split < used), FREE)
        higher = tl.maximum(top, tl.max(mass, 1))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(mass - higher[:, None]), 1)
    return tl.where(asking, top + tl.log(total), 0.0)


@triton.jit
def _write(head: Head, chunk: Chunk, keys: tl.tensor, values: tl.tensor, token: tl.tensor, f: tl.constexpr) -> None:
    recent, pinning, dim = head.ring + f.block, chunk.position < head.pins, tl.arange(0, 2 * f.half)[None, :]
    slot = tl.where(pinning, chunk.position + token, head.pins + (chunk.cursor + token) % recent)
    # Of a chunk that laps the circular buffer only the last lap is written, or two threads would share a slot.
    kept = ((token < chunk.tokens) & (pinning | (token >= chunk.tokens - recent)))[:, None] & (dim < f.width)
    source, target = token[:, None] * f.width + dim, slot.to(tl.int64)[:, None] * f.width + dim
    tl.store(head.exact_keys + target, tl.load(keys + source, kept), kept)
    tl.store(head.exact_values + target, tl.load(values + source, kept), kept)


@triton.jit
def _observe(head: Head, queries: tl.tensor, asked: tl.tensor, f: tl.constexpr, LANES: tl.constexpr) -> None:
    dim = tl.arange(0, 2 * f.half)
    total, squares = tl.full(dim.shape, 0.0, tl.float32), tl.full(dim.shape, 0.0, tl.float32)
    for first in range(0, asked, LANES):
        lane = first + tl.arange(0, LANES)[:, None]
        query = tl.load(queries + lane * f.width + dim[None, :], (lane < asked) & (dim < f.width)[None, :], 0.0)
        total, squares = total + tl.sum(query, 0), squares + tl.sum(query * query, 0)
    share: tl.constexpr = (1 - PROBE_DECAY) / (f.block * f.group)
    tl.atomic_add(head.probes + dim, total * share, dim < f.width, sem="relaxed")
    tl.atomic_add(head.probes + f.width + dim, squares * share, dim < f.width, sem="relaxed")
