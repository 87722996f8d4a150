"""A fold's first launch: the bank ages, and the demoted tokens join it. A head that drops slots picks them.

It is held to `absorb` and `select` in torch/fold.py.
"""

import triton
import triton.language as tl

from tieredkv.memory import rules
from tieredkv.torch.triton.attend import FREE
from tieredkv.torch.triton.chunks import Chunk, open_chunk
from tieredkv.torch.triton.codec import load_ranges, load_standard, restore
from tieredkv.torch.triton.head import Head, open_head
from tieredkv.torch.triton.ranking import smallest
from tieredkv.torch.triton.vectors import halves, store
from tieredkv.torch.triton.workspace import SIZES, Counts, Workspace, count_up, open_workspace, rotate_widened

ATTENTION_DECAY, COUNT_DECAY = tl.constexpr(rules.ATTENTION_DECAY), tl.constexpr(rules.COUNT_DECAY)


@triton.jit(do_not_specialize=[*SIZES, "scores_row", "scores_head"])
def admit(
    heads: tl.tensor,
    chunks: tl.tensor,
    scratch: tl.tensor,
    slots: int,
    widened: int,
    scores: tl.tensor,  # [rows, heads, tokens]: of those that each row demotes in this step
    scores_row: tl.int64,
    scores_head: tl.int64,
    rates: tl.tensor,
    f: tl.constexpr,
    SLOTS: tl.constexpr,  # a tile of vectors
    STATS: tl.constexpr,  # a tile of numbers
) -> None:
    job = tl.program_id(0).to(tl.int64)
    head, work = open_head(heads, job, f), open_workspace(scratch, job, slots, widened, f)
    chunk = open_chunk(chunks, head)
    counts = count_up(head, chunk, f)
    if counts.born == 0:
        return
    _age(head, work, chunk.banked, f, STATS)
    squares = _demote(head, work, chunk, counts, scores + head.row * scores_row + head.number * scores_head, f)
    if counts.merges:
        tl.store(work.squares, squares + _widen(head, work, chunk.banked, f, SLOTS))
        if f.reindex:
            tl.debug_barrier()
            for start in range(0, counts.total, SLOTS):
                slot = start + tl.arange(0, SLOTS)
                rotate_widened(head, work, slot, slot < counts.total, -1, rates, f)
    else:
        tl.debug_barrier()
        tl.store(
            work.sources + tl.arange(0, f.block), smallest(work.rank, counts.total, counts.surplus, f.block, STATS)
        )


@triton.jit
def _lay_out(head: Head, work: Workspace, slot: tl.tensor, present: tl.tensor, stats: tl.tuple) -> None:
    bias, age, attention, count, score = stats
    tl.store(work.bias + slot, bias, present)
    tl.store(work.age + slot, age, present)
    tl.store(work.attention + slot, attention, present)
    tl.store(work.counts + slot, count, present)
    tl.store(work.score + slot, score, present)
    by_score = tl.where(bias > FREE / 2, tl.where(age < head.protected, float("inf"), score), -float("inf"))
    tl.store(work.rank + slot, tl.where(head.is_scored, by_score, attention), present)


@triton.jit
def _age(head: Head, work: Workspace, used: tl.tensor, f: tl.constexpr, STATS: tl.constexpr) -> None:
    """The bank's statistics go to the workspace, a block older."""
    for start in range(0, used, STATS):
        slot = start + tl.arange(0, STATS)
        present = slot < used
        bias = tl.load(head.bias + slot, present, FREE)
        occupied = (bias > FREE / 2).to(tl.float32)
        age = tl.load(head.age + slot, present, 0.0) + f.block * occupied
        attention = tl.load(head.attention + slot, present & head.tracks_attention, 0.0) * ATTENTION_DECAY
        count = tl.load(head.counts + slot, present & head.has_counts, 0.0) * COUNT_DECAY
        score = tl.load(head.score + slot, present & head.is_scored, 0.0) - head.fade * occupied
        _lay_out(head, work, slot, present, (bias, age, attention, count, score))


@triton.jit
def _demote(head: Head, work: Workspace, chunk: Chunk, counts: Counts, scores: tl.tensor, f: tl.constexpr) -> tl.tensor:
    """The ring's oldest tokens go to the workspace. Returns the sum of their values' squares."""
    token, dim, recent = tl.arange(0, f.block), tl.arange(0, 2 * f.half)[None, :], head.ring + f.block
    present, age = token < counts.born, head.ring + counts.born - token
    source = (chunk.cursor + chunk.tokens + recent - age) % recent
    inside, at = present[:, None] & (dim < f.width), (head.pins + source).to(tl.int64)[:, None] * f.width + dim
    keys, values = (
        tl.load(head.exact_keys + at, inside, 0.0).to(tl.float32),
        tl.load(head.exact_values + at, inside, 0.0).to(tl.float32),
    )
    slot = chunk.banked + token
    wide_at = (slot - counts.skipped).to(tl.int64)[:, None] * f.width + dim
    tl.store(work.wide_keys + wide_at, keys, inside)
    tl.store(work.wide_values + wide_at, values, inside)
    attention = tl.load(head.ring_attention + source, present & head.tracks_attention, 0.0)
    score = tl.load(scores + chunk.scored + token, present & head.is_scored, 0.0)
    ones = tl.full((f.block,), 1.0, tl.float32)
    _lay_out(head, work, slot, present, (0.0 * ones, age.to(tl.float32), attention, ones, score))
    return tl.sum(tl.sum(values * values, 1), 0)


@triton.jit
def _widen(head: Head, work: Workspace, used: tl.tensor, f: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """The bank's vectors go to the workspace. Returns the sum of the values' squares."""
    dims, squares = halves(f, False), tl.full((SLOTS,), 0.0, tl.float32)
    key_ranges = load_ranges(head.ranges, dims, f.key_codec, f)
    value_ranges = load_ranges(head.ranges + 2 * f.width, dims, f.value_codec, f)
    for start in range(0, used, SLOTS):
        slot = (start + tl.arange(0, SLOTS)).to(tl.int64)
        present = slot < used
        x, y = load_standard(head.bank_keys + slot * f.key_stride, present, dims, f.key_codec, False, f)
        x, y = restore(x, y, key_ranges, f.key_codec)
        store(work.wide_keys + slot * f.width, present, dims, x, y)
        x, y = load_standard(head.bank_values + slot * f.value_stride, present, dims, f.value_codec, False, f)
        x, y = restore(x, y, value_ranges, f.value_codec)
        store(work.wide_values + slot * f.width, present, dims, x, y)
        squares += tl.where(present, tl.sum(x * x + y * y, 1), 0.0)
    return tl.sum(squares, 0)
