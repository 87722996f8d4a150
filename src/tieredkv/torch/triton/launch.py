"""From a layer's spans to launches: `stage`, then for each round `attend`, `finish` and, if a block ends, a fold."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from tieredkv.memory.layout import LayerShape
from tieredkv.memory.rules import CLUSTER
from tieredkv.memory.step import Projections
from tieredkv.torch.kernels import Span
from tieredkv.torch.triton import codec
from tieredkv.torch.triton.admit import admit
from tieredkv.torch.triton.attend import attend_split
from tieredkv.torch.triton.chunks import Round
from tieredkv.torch.triton.finish import finish
from tieredkv.torch.triton.merge import merge
from tieredkv.torch.triton.settle import settle
from tieredkv.torch.triton.stage import stage
from tieredkv.torch.triton.tables import Heads, Jobs, Place, Shared, jobs_table, rates_table
from tieredkv.torch.triton.variant import DTYPES, LEAST_DOT, Variant
from tieredkv.torch.triton.workspace import workspace_size

MOST_WIDTH = 256
BLOCKS = (16, 32)
PROGRAMS = 4096  # that attention aims at: banks differ in size, so it takes many to keep a large GPU evenly busy
LEAST_SPLIT = 128  # slots in a split
MOST_SPLITS = 32  # of a tier, since `finish` joins them one by one
SCRATCH = 1 << 25  # numbers, 128 MiB. Heads that need more go in several waves.
MOST_JOBS = 65535  # a grid's limit
FOLDED, STATS = 32, 1024  # the vectors, and the numbers, that a fold takes at a time


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1

    def run(self) -> None:
        self.kernel[self.grid](*self.arguments, num_warps=self.warps, num_stages=self.stages)


def prepare(shape: LayerShape, records: np.ndarray) -> Heads | None:
    head = records[0]  # the heads of a layer differ only in their banks
    if head["kind"] == CLUSTER or head["dtype"] not in DTYPES or shape.width > MOST_WIDTH or not _runs_here():
        return None
    heads = Heads(shape, records)
    formats = {each for variant, _ in heads.records for each in (variant.key_codec, variant.value_codec)}
    fits = not head["bank"] or (head["ring"] == head["block"] in BLOCKS and (head["reindex"] or formats == {0}))
    return heads if fits and formats <= codec.FORMATS else None


@cache
def _runs_here() -> bool:
    """With no GPU the caller is a test, and Triton only interprets or compiles."""
    if not torch.cuda.is_available():
        return True
    if torch.version.hip or min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) < (8, 0):
        return False
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its driver with a C compiler, which many containers lack
        warnings.warn(f"Triton cannot start, so tieredkv runs on its slower PyTorch path: {error}", stacklevel=2)
        return False
    return True


def attend(spans: list[Span], inputs: Projections, out: Tensor, shared: dict[Any, Any]) -> None:
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():  # Triton launches on the current device
        place = Place.of(out.device)
        for each in launches(spans, inputs, out, shared.setdefault(place, Shared(place))):
            each.run()


def launches(spans: list[Span], inputs: Projections, out: Tensor, shared: Shared) -> Iterator[Launch]:
    tensors = [each.detach() if each.stride(-1) == 1 else each.detach().contiguous() for each in inputs[:3]]
    strides, scores = [stride for each in tensors for stride in each.stride()[:2]], _scores(spans, shared)
    sink_logits = None if inputs.sink_logits is None else inputs.sink_logits.detach().float().contiguous()
    heads, arenas, positions, firsts, counts, *_ = zip(*spans, strict=True)
    distinct, addresses = dict.fromkeys(heads), tuple(map(Tensor.data_ptr, arenas))
    # This runs for every layer, so what it does for each row is left to `map` and `zip`.
    for kind in dict.fromkeys(kind for each in distinct for kind in each.records):
        variant = _capped(kind[0], float(inputs.softcap))
        mine = {each: each for each in distinct if kind in each.records}
        jobs = jobs_table(shared.place, kind, tuple(map(mine.get, heads)), addresses)
        rates, cuts = rates_table(shared.place, kind[1], variant.half), {each: each.cuts for each in mine}
        table, rounds = shared.scheduled(tuple(map(cuts.get, heads)), positions, firsts, counts)
        queries = shared.scratch("queries", 2 * inputs.queries.numel())
        fresh = shared.scratch("fresh", 2 * inputs.keys.numel(), spans[0].heads.dtype)
        staging, tokens = (queries, fresh, len(out), float(inputs.scale), rates), 512 // variant.half
        for wave in _waves(jobs, 1):
            grid = -(-max(counts) // tokens), len(wave)
            yield Launch(stage, grid, (wave, table, *tensors, *strides, *staging, variant.unquantised, tokens))
        for each in rounds:
            yield from _attends(variant, shared, jobs, each, rates, (queries, fresh), sink_logits, out)
            if each.folding.any():
                yield from _folds(variant, shared, jobs, each, rates, scores)


@cache
def _capped(variant: Variant, softcap: float) -> Variant:
    return replace(variant, softcap=softcap)


def _scores(spans: list[Span], shared: Shared) -> Tensor:
    """[rows, heads, tokens]. Only the places of scored heads are read."""
    given = {row: span.scores for row, span in enumerate(spans) if span.scores is not None}
    size = len(spans), *(max([1] + [each.shape[axis] for each in given.values()]) for axis in (0, 1))
    scores = shared.scratch("scores", size[0] * size[1] * size[2])[: size[0] * size[1] * size[2]].view(size)
    for row, each in given.items():
        scores[row, :, : each.shape[1]] = each
    return scores


def _wave_size(need: int) -> int:
    """How many heads fit the scratch, if each needs `need` numbers."""
    return min(max(1, SCRATCH // need), MOST_JOBS)


def _waves(jobs: Jobs, need: int) -> list[Tensor]:
    size = _wave_size(need)
    return [jobs.table] if len(jobs.on_host) <= size else list(jobs.table.split(size))


def _attention_tiles(variant: Variant, lanes: int) -> tuple[int, int]:
    """The lanes and the slots that a program takes at a time: as many as its registers hold."""
    size = variant.half * variant.dtype.primitive_bitwidth // 8
    lane_tile = LEAST_DOT if lanes <= LEAST_DOT or size > 128 else 2 * LEAST_DOT
    return lane_tile, max(LEAST_DOT, min(1024 // lane_tile, 4096 // size))


def _attends(
    variant: Variant,
    shared: Shared,
    heads: Jobs,
    round_: Round,
    rates: Tensor,
    staged: tuple[Tensor, Tensor],
    sink_logits: Tensor | None,
    out: Tensor,
) -> Iterator[Launch]:
    most = round_.most
    lanes = most.tokens * variant.group
    lane_tile, slot_tile = _attention_tiles(variant, lanes)
    tiles = -(-lanes // lane_tile)
    tiers = most.pinned, most.recent, most.tokens, min(most.banked, heads.bank)
    wanted = min(-(-PROGRAMS // (heads.table.shape[0] * tiles)), MOST_SPLITS)
    split_size = -(-max(LEAST_SPLIT, max(tiers) // wanted) // slot_tile) * slot_tile
    splits = sum(-(-slots // split_size) for slots in tiers)
    logged = heads.tracked and 2 * variant.block + min(most.banked, heads.tracked)
    # Codes are too loosely aligned to be fetched ahead, and a third stage of the widest tiles would not fit every card.
    stages = 2 if variant.key_codec or variant.half * variant.dtype.primitive_bitwidth > 2048 else 3
    joined_lanes, tracked_slots = LEAST_DOT, 256
    finishers = max(-(-lanes // joined_lanes), -(-logged // tracked_slots))

    for wave in _waves(heads, lanes * (splits * (variant.width + 1) + logged)):
        jobs = wave.shape[0]
        partials = shared.scratch("partials", jobs * splits * lanes * variant.width)
        masses, logits = (
            shared.scratch("masses", jobs * splits * lanes),
            shared.scratch("logits", jobs * lanes * logged),
        )
        sizes = len(out), split_size, splits, lanes, logged
        both = wave, round_.chunks, *staged, partials, masses, logits, *sizes
        yield Launch(attend_split, (tiles, splits, jobs), (*both, rates, variant, lane_tile, slot_tile), stages=stages)
        target = out, *out.stride()[:2], sink_logits
        yield Launch(finish, (finishers, jobs), (*both, *target, variant.unquantised, joined_lanes, tracked_slots))


def _folds(
    variant: Variant, shared: Shared, heads: Jobs, round_: Round, rates: Tensor, scores: Tensor
) -> Iterator[Launch]:
    def sizes(first: int) -> tuple[int, int, int, bool]:
        """A workspace that suits the jobs from `first` on: its slots, widened slots and numbers. And if any merges."""
        banks = heads.banks_from(first)
        slots, widened = (-(-min(round_.most.banked, bank) // 16) * 16 + variant.block for bank in banks)
        return slots, widened, workspace_size(slots, widened, variant.width, variant.block), banks[1] > 0

    # Rows that decode end their blocks at different steps. Leaving the others out costs an upload, and saves waves.
    if not round_.folding.all() and len(heads.on_host) * sizes(0)[2] > SCRATCH:
        heads = heads.of_rows(shared.place, round_.folding)
    first = 0
    while first < len(heads.on_host):
        slots, widened, need, merges = sizes(first)
        wave = heads.table[first : first + _wave_size(need)]
        grid, first = (wave.shape[0],), first + wave.shape[0]
        workspaces = wave, round_.chunks, shared.scratch("workspaces", wave.shape[0] * need), slots, widened
        yield Launch(admit, grid, (*workspaces, scores, *scores.stride()[:2], rates, variant, FOLDED, STATS), warps=8)
        if merges:
            yield Launch(merge, grid, (*workspaces, variant.unquantised, FOLDED, STATS), warps=8)
        yield Launch(settle, grid, (*workspaces, rates, variant, STATS), warps=8)
