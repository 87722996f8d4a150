"""A tile of queries against one split of a head's slots. It writes only to scratch."""

import triton
import triton.language as tl

from tieredkv.torch import slots
from tieredkv.torch.triton.arithmetic import narrow, product
from tieredkv.torch.triton.chunks import open_chunk, split_ends
from tieredkv.torch.triton.codec import load_ranges, load_standard, restore
from tieredkv.torch.triton.head import open_head
from tieredkv.torch.triton.rotation import bank_distance, load_steps, rotate_whole
from tieredkv.torch.triton.stage import staged_at
from tieredkv.torch.triton.vectors import halves, load, store

FREE = tl.constexpr(slots.FREE)
SIZES = ["heads", "chunks", "length", "split_size", "splits", "lanes", "logged"]


@triton.jit(do_not_specialize=SIZES)
def attend_split(
    heads: tl.tensor,
    chunks: tl.tensor,
    queries: tl.tensor,
    fresh: tl.tensor,
    partials: tl.tensor,  # [jobs, splits, lanes, width]: what each split alone would give
    masses: tl.tensor,  # [jobs, splits, lanes]: the log of its summed weight
    logits: tl.tensor,  # [jobs, lanes, logged]: of the ring and the bank, where a head tracks attention
    length: int,
    split_size: int,
    splits: int,
    lanes: int,
    logged: int,
    rates: tl.tensor,
    f: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The grid is tiles of lanes, splits and heads. Query g of token t is lane t * group + g."""
    split, job = tl.program_id(1), tl.program_id(2).to(tl.int64)
    head = open_head(heads, job, f)
    chunk = open_chunk(chunks, head)
    pins_end, ring_end, own_end, bank_end = split_ends(chunk, split_size)
    if split >= bank_end or tl.program_id(0) * LANES >= chunk.tokens * f.group:
        return

    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    asking, is_pins = lane < chunk.tokens * f.group, split < pins_end
    key_dims, value_dims = halves(f, f.reindex), halves(f, False)
    place = staged_at(head, chunk, length)
    qx, qy = load(queries + ((place + tl.where(is_pins, length, 0)) * f.group + lane) * f.width, asking, key_dims)
    qx, qy, steps = narrow(qx, f.dtype), narrow(qy, f.dtype), load_steps(rates, f)
    my_logits, recent = (logits + (job * lanes + lane) * logged)[:, None], head.ring + f.block

    top, mass = tl.full((LANES,), FREE, tl.float32), tl.full((LANES,), 0.0, tl.float32)
    x, y = tl.full((LANES, f.half), 0.0, tl.float32), tl.full((LANES, f.half), 0.0, tl.float32)
    if split < own_end:
        # One loop serves the three exact tiers. Slot i is `youngest` - i old, and in the ring that wraps round.
        is_own = split >= ring_end
        is_ring = (split >= pins_end) & (split < ring_end)
        skipped = tl.where(is_pins, 0, head.pins).to(tl.int64) * f.width
        keys = tl.where(is_own, fresh + place * f.width, head.exact_keys + skipped)
        values = tl.where(is_own, fresh + (place + length) * f.width, head.exact_values + skipped)
        begin = (split - tl.where(is_own, ring_end, tl.where(is_pins, 0, pins_end))) * split_size
        end = tl.minimum(
            begin + split_size, tl.where(is_own, chunk.tokens, tl.where(is_pins, chunk.pinned, chunk.recent))
        )
        youngest = tl.where(is_own, 0, tl.where(is_pins, chunk.position, chunk.cursor))
        reach = tl.where(is_pins | (chunk.position < head.pins), head.window, recent)
        ahead = tl.where(is_pins, chunk.pin_age - chunk.position, f.block - 1 - chunk.offset)
        for start in range(begin, end, SLOTS):
            slot = start + tl.arange(0, SLOTS)
            present, age = slot < end, youngest - slot
            age = tl.where(is_ring & (age <= 0), age + recent, age)
            kx, ky = load(keys + slot.to(tl.int64) * f.width, present, key_dims)
            vx, vy = load(values + slot.to(tl.int64) * f.width, present, value_dims)
            if f.reindex:
                back = tl.minimum(age + ahead, head.max_age)
                kx, ky = rotate_whole(kx.to(tl.float32), ky.to(tl.float32), -back, steps)
                kx, ky = narrow(kx, f.dtype), narrow(ky, f.dtype)
            demoted = is_ring & (age > head.ring + chunk.offset)  # but not yet overwritten
            distance = age[None, :] + (lane // f.group)[:, None]
            visible = (present & ~demoted)[None, :] & (distance >= 0) & (distance < reach)
            logit = tl.where(visible, _logits(qx, qy, kx, ky, f), FREE)
            if f.banked and is_ring and head.tracks_attention:
                tl.store(my_logits + slot[None, :], logit, asking[:, None] & present[None, :])
            top, mass, x, y = _gather(logit, vx, vy, top, mass, x, y)
        x, y = x / mass[:, None], y / mass[:, None]
    elif f.banked:
        # A standardised value can be a hundred times the real one, which float16 might not hold.
        operand: tl.constexpr = tl.bfloat16 if f.value_codec and f.dtype == tl.float16 else f.dtype
        key_ranges = load_ranges(head.ranges, key_dims, f.key_codec, f)
        begin = (split - own_end) * split_size
        end = tl.minimum(begin + split_size, chunk.banked)
        for start in range(begin, end, SLOTS):
            slot = start + tl.arange(0, SLOTS)
            present, wide = slot < end, slot.to(tl.int64)
            bias = tl.load(head.bias + slot, present, 0.0)
            kx, ky = load_standard(head.bank_keys + wide * f.key_stride, present, key_dims, f.key_codec, f.reindex, f)
            vx, vy = load_standard(
                head.bank_values + wide * f.value_stride, present, value_dims, f.value_codec, False, f
            )
            kx, ky = restore(kx, ky, key_ranges, f.key_codec)
            if f.reindex:
                back = bank_distance(tl.load(head.age + slot, present, 0.0), head.max_age, f)
                kx, ky = rotate_whole(kx, ky, -back, steps)
            logit = (
                _logits(qx, qy, narrow(kx, f.dtype), narrow(ky, f.dtype), f) + tl.where(present, bias, FREE)[None, :]
            )
            if head.tracks_attention:
                tl.store(my_logits + recent + slot[None, :], logit, asking[:, None] & present[None, :])
            top, mass, x, y = _gather(logit, narrow(vx, operand), narrow(vy, operand), top, mass, x, y)
        # The weights sum to 1, so the values' centre and spread can wait until here.
        value_ranges = load_ranges(head.ranges + 2 * f.width, value_dims, f.value_codec, f)
        x, y = restore(x / mass[:, None], y / mass[:, None], value_ranges, f.value_codec)

    mine = (job * splits + split) * lanes + lane
    store(partials + mine * f.width, asking, value_dims, x, y)
    tl.store(masses + mine, top + tl.log(mass), asking)


@triton.jit
def _logits(qx: tl.tensor, qy: tl.tensor, kx: tl.tensor, ky: tl.tensor, f: tl.constexpr) -> tl.tensor:
    logit = product(qy, tl.trans(ky), product(qx, tl.trans(kx), None))
    if f.softcap != 0:
        fall = tl.exp(tl.abs(logit) * (-2 / f.softcap))
        logit = tl.where(logit < 0, -f.softcap, f.softcap) * (1 - fall) / (1 + fall)
    return logit


@triton.jit
def _gather(
    logit: tl.tensor, vx: tl.tensor, vy: tl.tensor, top: tl.tensor, mass: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tuple:
    """One step of a running softmax. FREE is finite, so a split that sees nothing ends finite, with no weight."""
    higher = tl.maximum(top, tl.max(logit, 1))
    weight, kept = tl.exp(logit - higher[:, None]), tl.exp(top - higher)
    rounded = narrow(weight, vx.dtype)
    x, y = product(rounded, vx, x * kept[:, None]), product(rounded, vy, y * kept[:, None])
    return higher, mass * kept + tl.sum(weight, 1), x, y
