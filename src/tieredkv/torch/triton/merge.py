"""A fold's second launch: which slots merge and what they become.

It is held to `select` and `pool` in torch/fold.py.
"""

import triton
import triton.language as tl

from tieredkv.memory import rules
from tieredkv.torch.triton.arithmetic import product
from tieredkv.torch.triton.attend import FREE
from tieredkv.torch.triton.chunks import open_chunk
from tieredkv.torch.triton.head import Head, open_head
from tieredkv.torch.triton.ranking import LAST, among, order_key, smallest
from tieredkv.torch.triton.rotation import whole_age
from tieredkv.torch.triton.workspace import CANDIDATES, SIZES, Workspace, count_up, open_workspace

LEAST_ATTENTION, COUNT_WEIGHT = tl.constexpr(rules.LEAST_ATTENTION), tl.constexpr(rules.COUNT_WEIGHT)
PROBE_SHRINK, VALUE_FLOOR = tl.constexpr(rules.PROBE_SHRINK), tl.constexpr(rules.VALUE_FLOOR)
TIE_BREAK, POOL_GAIN = tl.constexpr(rules.TIE_BREAK), tl.constexpr(rules.POOL_GAIN)
DIMS = tl.constexpr(32)  # taken at a time, so that a wider head needs no more registers


@triton.jit(do_not_specialize=SIZES)
def merge(
    heads: tl.tensor,
    chunks: tl.tensor,
    scratch: tl.tensor,
    slots: int,
    widened: int,
    f: tl.constexpr,
    SLOTS: tl.constexpr,
    STATS: tl.constexpr,
) -> None:
    job = tl.program_id(0).to(tl.int64)
    head, work = open_head(heads, job, f), open_workspace(scratch, job, slots, widened, f)
    counts = count_up(head, open_chunk(chunks, head), f)
    if counts.merges:
        if head.pools > 0:
            sources, targets = _choose_pools(head, work, counts.total, counts.surplus, f, STATS)
        else:
            sources, targets = _choose(head, work, counts.total, counts.surplus, f, SLOTS, STATS)
        tl.store(work.sources + tl.arange(0, f.block), sources)
        tl.store(work.targets + tl.arange(0, f.block), _pool(head, work, sources, targets, f))


@triton.jit
def _choose(
    head: Head,
    work: Workspace,
    total: tl.tensor,
    surplus: tl.tensor,
    f: tl.constexpr,
    SLOTS: tl.constexpr,
    STATS: tl.constexpr,
) -> tuple:
    """The slots [block] that leave, and the survivor that each merges into. Both are -1 past the `surplus`."""
    _weigh(head, work, total, STATS)
    tl.debug_barrier()
    MOST: tl.constexpr = CANDIDATES * f.block
    wanted, rank = tl.where(head.is_scored, surplus, tl.minimum(total - 1, MOST)), tl.arange(0, MOST)
    candidates = smallest(work.rank, total, wanted, MOST, STATS)
    _price(head, work, candidates, total, tl.load(work.squares) / total * VALUE_FLOOR, f, SLOTS)
    tl.debug_barrier()
    chosen = smallest(work.cheapest, wanted, surplus, f.block, MOST)
    sources = tl.max(tl.where(chosen[:, None] == rank[None, :], candidates[None, :], -1), 1)

    best = tl.full((f.block,), LAST, tl.int64)
    for start in range(0, total, SLOTS):
        slot = start + tl.arange(0, SLOTS)
        allowed = (chosen >= 0)[:, None] & ((slot < total) & ~among(slot, sources))[None, :]
        cost = tl.load(work.costs + chosen.to(tl.int64)[:, None] * total + slot[None, :], allowed, 0.0)
        best = tl.minimum(best, tl.min(tl.where(allowed, order_key(cost, slot[None, :]), LAST), 1))
    return sources, tl.where(chosen >= 0, best.to(tl.int32), -1)


@triton.jit
def _choose_pools(
    head: Head, work: Workspace, total: tl.tensor, surplus: tl.tensor, f: tl.constexpr, STATS: tl.constexpr
) -> tuple:
    """As `_choose`, but the lowest ranks leave, and each joins the most similar of the few that rank next."""
    MOST: tl.constexpr = CANDIDATES * f.block  # enough for a block and MOST_POOLS
    few, rank, index = tl.minimum(total, surplus + head.pools), tl.arange(0, MOST), tl.arange(0, f.block)
    lowest = smallest(work.rank, total, few, MOST, STATS)
    leaves = (index[:, None] == rank[None, :]) & (rank < surplus)[None, :]
    sources, slot = tl.max(tl.where(leaves, lowest[None, :], -1), 1), tl.where(rank < few, lowest, total)

    squares = tl.full((MOST,), 0.0, tl.float32)
    for first in range(0, f.width, DIMS):
        dim = first + tl.arange(0, DIMS)[None, :]
        at = work.wide_values + slot.to(tl.int64)[:, None] * f.width + dim
        values = tl.load(at, (rank < few)[:, None] & (dim < f.width), 0.0)
        squares += tl.sum(values * values, 1)
    cost = _both_gaps(head, work, sources, slot, total, tl.sum(squares, 0) / few * VALUE_FLOOR, f)
    keys = order_key(tl.where(cost == cost, cost, 0.0), rank[None, :])
    best = tl.min(tl.where(((rank >= surplus) & (rank < few))[None, :], keys, LAST), 1).to(tl.int32)
    targets = tl.max(tl.where(best[:, None] == rank[None, :], lowest[None, :], -1), 1)
    return sources, tl.where(sources >= 0, targets, -1)


@triton.jit
def _weigh(head: Head, work: Workspace, total: tl.tensor, STATS: tl.constexpr) -> None:
    attentions, counts = tl.full((STATS,), 0.0, tl.float32), tl.full((STATS,), 0.0, tl.float32)
    for start in range(0, total, STATS):
        slot = start + tl.arange(0, STATS)
        attentions += tl.load(work.attention + slot, slot < total, -LEAST_ATTENTION) + LEAST_ATTENTION
        counts += tl.load(work.counts + slot, slot < total, 0.0)
    all_attention, all_count = tl.sum(attentions, 0), tl.sum(counts, 0)
    for start in range(0, total, STATS):
        slot = start + tl.arange(0, STATS)
        attention, count = (
            tl.load(work.attention + slot, slot < total, 0.0),
            tl.load(work.counts + slot, slot < total, 0.0),
        )
        weight = (attention + LEAST_ATTENTION) / all_attention + count * COUNT_WEIGHT / all_count
        weight *= 1 + slot.to(tl.float32) * TIE_BREAK
        tl.store(work.weight + slot, weight, slot < total)
        tl.store(work.rank + slot, weight, (slot < total) & ~head.is_scored)


@triton.jit
def _price(
    head: Head,
    work: Workspace,
    candidates: tl.tensor,
    total: tl.tensor,
    floor: tl.tensor,
    f: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Fill `work.costs` [candidates, total] and `work.cheapest`."""
    rank, real = tl.arange(0, CANDIDATES * f.block), candidates >= 0
    light = tl.load(work.weight + candidates, real, 1.0)[:, None]
    cheapest = tl.full(rank.shape, float("inf"), tl.float32)
    for start in range(0, total, SLOTS):
        slot = start + tl.arange(0, SLOTS)
        weight = tl.load(work.weight + slot, slot < total, 0.0)[None, :]
        cost = _both_gaps(head, work, candidates, slot, total, floor, f) * (light * weight / (light + weight))
        cost = tl.where(cost == cost, cost, 0.0)
        at = work.costs + rank.to(tl.int64)[:, None] * total + slot[None, :]
        tl.store(at, cost, real[:, None] & (slot < total)[None, :])
        cheapest = tl.minimum(cheapest, tl.min(tl.where(weight > light, cost, float("inf")), 1))
    tl.store(work.cheapest + rank, cheapest, real)


@triton.jit
def _both_gaps(
    head: Head,
    work: Workspace,
    candidates: tl.tensor,
    slot: tl.tensor,
    total: tl.tensor,
    floor: tl.tensor,
    f: tl.constexpr,
) -> tl.tensor:
    """[candidates, slots]: how well recent queries tell two slots apart, by their keys and their values."""
    dim = tl.arange(0, 2 * f.half)
    average = tl.sum(tl.load(head.probes + f.width + dim, dim < f.width, 0.0), 0) / f.width
    key_gap = _gaps(work.wide_keys, candidates, slot, total, head.probes + f.width, average, True, f)
    return key_gap * (_gaps(work.wide_values, candidates, slot, total, head.probes, average, False, f) + floor)


@triton.jit
def _gaps(
    vectors: tl.tensor,
    candidates: tl.tensor,
    slot: tl.tensor,
    total: tl.tensor,
    squares: tl.tensor,
    average: tl.tensor,
    probed: tl.constexpr,
    f: tl.constexpr,
) -> tl.tensor:
    """Squared distances [candidates, slots]. If `probed`, as queries with the mean squares at `squares` see them."""
    across = tl.full((candidates.shape[0], slot.shape[0]), 0.0, tl.float32)
    my_lengths, their_lengths = tl.full(candidates.shape, 0.0, tl.float32), tl.full(slot.shape, 0.0, tl.float32)
    for first in range(0, f.width, DIMS):
        dim = first + tl.arange(0, DIMS)[None, :]
        inside = dim < f.width
        mine = tl.load(
            vectors + candidates.to(tl.int64)[:, None] * f.width + dim, (candidates >= 0)[:, None] & inside, 0.0
        )
        theirs = tl.load(vectors + slot.to(tl.int64)[:, None] * f.width + dim, (slot < total)[:, None] & inside, 0.0)
        if probed:
            # Keys share large constant parts, which would drown the gaps. Any one key serves to take them away.
            origin = tl.load(vectors + (total - 1).to(tl.int64) * f.width + dim, inside, 0.0)
            square = tl.load(squares + dim, inside, 0.0)
            stretch = tl.sqrt(square + (average - square) * PROBE_SHRINK)
            mine, theirs = (mine - origin) * stretch, (theirs - origin) * stretch
        across = product(mine, tl.trans(theirs), across)
        my_lengths, their_lengths = my_lengths + tl.sum(mine * mine, 1), their_lengths + tl.sum(theirs * theirs, 1)
    return tl.maximum(my_lengths[:, None] + their_lengths[None, :] - 2 * across, 0.0)


@triton.jit
def _pool(head: Head, work: Workspace, sources: tl.tensor, targets: tl.tensor, f: tl.constexpr) -> tl.tensor:
    """Merge in the workspace. Returns the targets, with -1 wherever one is named again."""
    real, index = sources >= 0, tl.arange(0, f.block)
    joins = (targets[:, None] == targets[None, :]) & real[None, :]  # [target, source]
    leads = real & (tl.min(tl.where(joins, index[None, :], f.block), 1) == index)
    source_at, target_at = sources.to(tl.int64)[:, None] * f.width, targets.to(tl.int64)[:, None] * f.width

    source_bias, target_bias = tl.load(work.bias + sources, real, 0.0), tl.load(work.bias + targets, real, 0.0)
    source_pull, target_pull = source_bias, target_bias
    for first in range(0, f.width, DIMS):
        dim = first + tl.arange(0, DIMS)[None, :]
        query, inside = tl.load(head.probes + dim, dim < f.width, 0.0), real[:, None] & (dim < f.width)
        source_pull += tl.sum(query * tl.load(work.wide_keys + source_at + dim, inside, 0.0), 1)
        target_pull += tl.sum(query * tl.load(work.wide_keys + target_at + dim, inside, 0.0), 1)
    top = tl.maximum(target_pull, tl.max(tl.where(joins, source_pull[None, :], -float("inf")), 1))
    log_shares, log_own = tl.where(joins, source_pull[None, :] - top[:, None], 0.0), target_pull - top
    log_sum = tl.log(tl.exp(log_own) + tl.sum(tl.where(joins, tl.exp(log_shares), 0.0), 1))
    log_shares, log_own = log_shares - log_sum[:, None], log_own - log_sum
    shares, own = tl.where(joins, tl.exp(log_shares), 0.0), tl.exp(log_own)

    gain = tl.where(head.pools > 0, POOL_GAIN, 1.0)
    bias = own * (target_bias - gain * log_own) + tl.sum(shares * (source_bias[None, :] - gain * log_shares), 1)
    age, members = _mixed(work.age, sources, targets, shares, own), joins.to(tl.float32)
    attention, count = (
        _mixed(work.attention, sources, targets, members, 1.0),
        _mixed(work.counts, sources, targets, members, 1.0),
    )
    source_score = tl.load(work.score + sources, real & (source_bias > FREE / 2), -float("inf"))
    score = tl.max(tl.where(joins, source_score[None, :], -float("inf")), 1)
    score = tl.maximum(score, tl.load(work.score + targets, real, 0.0))
    if f.reindex:
        age = whole_age(age)
    tl.debug_barrier()
    tl.store(work.bias + targets, bias, leads)
    tl.store(work.age + targets, age, leads)
    tl.store(work.attention + targets, attention, leads)
    tl.store(work.counts + targets, count, leads)
    tl.store(work.score + targets, score, leads)

    for first in range(0, f.width, DIMS):
        dim = first + tl.arange(0, DIMS)[None, :]
        inside = real[:, None] & (dim < f.width)
        key = own[:, None] * tl.load(work.wide_keys + target_at + dim, inside, 0.0)
        key = product(shares, tl.load(work.wide_keys + source_at + dim, inside, 0.0), key)
        value = own[:, None] * tl.load(work.wide_values + target_at + dim, inside, 0.0)
        value = product(shares, tl.load(work.wide_values + source_at + dim, inside, 0.0), value)
        tl.debug_barrier()
        tl.store(work.wide_keys + target_at + dim, key, leads[:, None] & inside)
        tl.store(work.wide_values + target_at + dim, value, leads[:, None] & inside)
    return tl.where(leads, targets, -1)


@triton.jit
def _mixed(stat: tl.tensor, sources: tl.tensor, targets: tl.tensor, shares: tl.tensor, own: tl.tensor) -> tl.tensor:
    real = sources >= 0
    return own * tl.load(stat + targets, real, 0.0) + tl.sum(shares * tl.load(stat + sources, real, 0.0)[None, :], 1)
