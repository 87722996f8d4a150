"""The records that the kernels work from. Every field has 8 bytes, so C can lay them out too."""

from typing import Any

import numpy as np
from numba import carray

from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.storage import Vectors
from tieredkv.kernels.cpu.workspace import Floats, Integers, Workspace, matrix, reserve
from tieredkv.memory.layout import EVENTS, STATS
from tieredkv.memory.table import ABSENT, FIELDS
from tieredkv.torch.convention import HEAD
from tieredkv.torch.slots import FREE


def _words(*names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names]


# Each tensor has its address, its format, and the bytes from one token and from one head to the next.
_TENSORS = [f"{tensor}{part}" for tensor in ("q", "k", "v", "out") for part in ("", "_format", "_token", "_head")]
# One layer's step. It is followed by a SPAN for each row.
STEP = np.dtype(
    _words("taken", "finished", "failed", "rows", "layer_heads", "run_job", "run_split", *_TENSORS)
    + [("scale", "f8"), ("softcap", "f8")]
    + _words("neighbours")  # so many rotary pairs lie side by side in queries and keys, and are taken as two halves
    + _words("sink_logits")  # the address of a float32 for each query head, or 0
)
SPAN = np.dtype(
    _words("records", "rates", "age_phases", "fold", "cluster")  # see launch.Heads
    + _words("arena", "position", "first", "remaining", "scores", "scores_head")
    + _words("score_rules", "score_block")  # in place of scores: the address of each head's rule, and of the kernel
)
# The chunk in hand: a few tokens of one block. Most of these are addresses in the workspace of the job's owner.
_CHUNK = _words("tokens", "lanes", "split_tiles", "splits", "queries", "pin_queries", "fresh", "weights", "partials")
JOB = np.dtype(HEAD.descr + STEP.descr + SPAN.descr + _CHUNK + _words("wide_ranges"))
Job = Any  # a JOB, in which the head's offsets have become addresses, and 0 where it lacks a field

BIAS, AGE, ATTENTION, COUNT, SCORE = range(len(STATS))
BIRTHS, MERGES, NERODE_MERGES, DEATHS, REFUSALS = range(len(EVENTS))
_OFFSETS, _HEAD, _STEP, _SPAN, _JOB = len(FIELDS), *(record.itemsize // 8 for record in (HEAD, STEP, SPAN, JOB))


@inner
def make_job(step: int, row: int, head: int, workspace: Workspace) -> int:
    address = reserve(workspace, 2 * _JOB)
    words, span = carray(pointer(address), _JOB, np.int64), step + 8 * (_STEP + row * _SPAN)
    mine, at = carray(pointer(span), 1, SPAN)[0], 0
    for source, count in ((mine.records + 8 * _HEAD * head, _HEAD), (step, _STEP), (span, _SPAN)):
        for word in carray(pointer(source), count, np.int64):
            words[at] = word
            at += 1
    for field in range(_OFFSETS):
        words[field] = 0 if words[field] == ABSENT else mine.arena + words[field]
    return address


@inner
def open_job(address: int) -> Job:
    return carray(pointer(address), 1, JOB)[0]


@inner
def numbers(address: int, count: int) -> Floats:
    """None, of a field that the head lacks."""
    return carray(pointer(address), count if address else 0, np.float32)


@inner
def stat(job: Job, which: int) -> Floats:
    return numbers((job.bias, job.age, job.attention, job.count, job.score)[which], job.bank)


@inner
def events(job: Job) -> Integers:
    return carray(pointer(job.events), REFUSALS + 1, np.int64)


@inner
def exact(job: Job, address: int) -> Vectors:
    """Vectors in the model's own type."""
    return Vectors(address, job.exact_bytes, job.dtype)


@inner
def banked(job: Job, values: int) -> tuple[Vectors, Floats]:
    """The bank's keys (0) or values (1), and their ranges."""
    ranges = matrix(job.wide_ranges + 8 * job.width * values, 2, job.width)
    if values:
        return Vectors(job.bank_values, job.value_bytes, job.value_codec), ranges
    return Vectors(job.bank_keys, job.key_bytes, job.key_codec), ranges


@inner
def exact_slot(job: Job, position: int) -> int:
    return position if position < job.pins else job.pins + (position - job.pins) % (job.ring + job.block)


@inner
def bank_used(job: Job, position: int) -> int:
    return min(job.bank, max(0, position - position % job.block - job.ring - job.pins))


@inner
def occupied(job: Job, slot: int) -> bool:
    return numbers(job.bias, job.bank)[slot] > FREE / 2


@inner
def free(job: Job, slot: int) -> None:
    stat(job, BIAS)[slot] = FREE
    for which in range(ATTENTION, SCORE + 1):
        if len(stat(job, which)):
            stat(job, which)[slot] = 0
