"""The scratch in which one head folds: its bank's slots, and after them the demoted tokens.

A fold is three launches, `admit`, `merge` and `settle`, each with one program for each head. Triton orders no access
to global memory between a program's threads, and several threads may hold the same number. So within them a barrier
stands between any load and any store of the same place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tieredkv.memory import rules
from tieredkv.torch.triton.chunks import Chunk
from tieredkv.torch.triton.head import Head
from tieredkv.torch.triton.rotation import bank_distance, load_steps, rotate_whole
from tieredkv.torch.triton.vectors import halves, load, store

CANDIDATES = tl.constexpr(rules.CANDIDATES)
SIZES = ["heads", "chunks", "slots", "widened"]  # the arguments that must not cause a compilation


class Workspace(NamedTuple):
    sources: tl.tensor  # [block]: the slots that leave, then -1
    targets: tl.tensor  # [block]: the slots that were merged into, each once, and -1
    squares: tl.tensor  # the sum of the values' squares
    bias: tl.tensor
    age: tl.tensor
    attention: tl.tensor
    counts: tl.tensor
    score: tl.tensor
    weight: tl.tensor  # in a merge
    rank: tl.tensor  # the smallest are the first to leave
    cheapest: tl.tensor  # what losing each candidate would cost
    wide_keys: tl.tensor  # [widened, width]
    wide_values: tl.tensor
    costs: tl.tensor  # [candidates, widened]


class Counts(NamedTuple):
    born: tl.tensor  # tokens demoted now
    total: tl.tensor  # slots in the workspace
    surplus: tl.tensor
    merges: tl.tensor  # the surplus is merged
    skipped: tl.tensor  # the first slots, whose vectors stay off the workspace unless it is


def workspace_size(slots: int, widened: int, width: int, block: int) -> int:
    """In float32 numbers. `slots` and `widened` are multiples of 16."""
    return 3 * block + 8 * slots + widened * (2 * width + rules.CANDIDATES * block)


@triton.jit
def open_workspace(
    scratch: tl.tensor, job: tl.tensor, slots: tl.tensor, widened: tl.tensor, f: tl.constexpr
) -> Workspace:
    slots, widened = slots.to(tl.int64) // 16 * 16, widened.to(tl.int64) // 16 * 16  # shows the compiler the alignment
    notes = scratch + job * (3 * f.block + 8 * slots + widened * (2 * f.width + CANDIDATES * f.block))
    sources, stats = notes.to(tl.pointer_type(tl.int32)), notes + 3 * f.block
    keys = stats + 8 * slots
    return Workspace(
        sources,
        sources + f.block,
        notes + 2 * f.block,
        stats,
        stats + slots,
        stats + 2 * slots,
        stats + 3 * slots,
        stats + 4 * slots,
        stats + 5 * slots,
        stats + 6 * slots,
        stats + 7 * slots,
        keys,
        keys + widened * f.width,
        keys + 2 * widened * f.width,
    )


@triton.jit
def count_up(head: Head, chunk: Chunk, f: tl.constexpr) -> Counts:
    """Nothing is born in a row whose block goes on."""
    ever = chunk.position + chunk.tokens - head.ring - head.pins
    born = tl.where(chunk.offset + chunk.tokens == f.block, tl.minimum(tl.maximum(ever, 0), f.block), 0)
    surplus = tl.maximum(chunk.banked + born - head.bank, 0)
    merges = head.merges & (surplus > 0)
    return Counts(born, chunk.banked + born, surplus, merges, tl.where(merges, 0, chunk.banked))


@triton.jit
def rotate_widened(
    head: Head,
    work: Workspace,
    slot: tl.tensor,
    present: tl.tensor,
    direction: tl.constexpr,
    rates: tl.tensor,
    f: tl.constexpr,
) -> None:
    """Keys are compared and pooled as queries see them: a `direction` of -1 rotates them so, and 1 undoes it."""
    dims, starts = halves(f, True), work.wide_keys + slot.to(tl.int64) * f.width
    distance = bank_distance(tl.load(work.age + slot, present, 0.0), head.max_age, f)
    x, y = load(starts, present, dims)
    x, y = rotate_whole(x, y, direction * distance, load_steps(rates, f))
    tl.debug_barrier()
    store(starts, present, dims, x, y)
