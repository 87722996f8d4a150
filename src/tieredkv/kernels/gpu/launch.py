"""From a layer's spans to launches: `stage` once, then for each round `read`, `finish` and, if a block ends, a fold."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from tieredkv.kernels.gpu.admit import admit
from tieredkv.kernels.gpu.desk import desk_size
from tieredkv.kernels.gpu.finish import finish
from tieredkv.kernels.gpu.form import DTYPES, LEAST_DOT, Form, form_of
from tieredkv.kernels.gpu.head import Part
from tieredkv.kernels.gpu.merge import merge
from tieredkv.kernels.gpu.pieces import Cuts, Round
from tieredkv.kernels.gpu.read import read
from tieredkv.kernels.gpu.settle import settle
from tieredkv.kernels.gpu.stage import stage
from tieredkv.kernels.gpu.tables import Heads, Pass, heads_table, rates_table
from tieredkv.kernels.rules import FoldRule, WindowRule
from tieredkv.state.call import Call, Projections, Span
from tieredkv.state.layout import LayerShape, Layout

MOST_WIDTH = 256
BLOCKS = (16, 32)
PROGRAMS = 4096  # that a read aims at: banks differ in size, so it takes many to keep a large GPU evenly busy
LEAST_CHUNK = 128  # slots in a split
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


def serves(rule: Any, shape: LayerShape, layout: Layout) -> bool:
    if type(rule) is FoldRule:
        fits = layout.ring == layout.block in BLOCKS and (layout.reindex or not layout.quantised)
    else:
        fits = type(rule) is WindowRule and not (layout.bank or layout.reindex)
    return fits and shape.width <= MOST_WIDTH and shape.dtype in DTYPES and _runs_here()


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


def launch(spans: list[Span], call: Call, inputs: Projections, phases: tuple[Tensor, Tensor], out: Tensor) -> None:
    """Read `spans`, which are all of one layer, into `out` [rows, columns, query heads, width]."""
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():  # Triton launches on the current device
        for each in launches(spans, call, inputs, phases, out):
            each.run()


def launches(
    spans: list[Span], call: Call, inputs: Projections, phases: tuple[Tensor, Tensor], out: Tensor
) -> Iterator[Launch]:
    # A row that has been repacked and one that has not need different kernels.
    groups = defaultdict(list)
    for span in spans:
        if span.tokens:
            groups[span.layout.key_bits, span.layout.value_bits].append(span)
    if not groups:
        return
    shared, (rows, heads, length, _) = Pass.of(call, out.device), inputs.keys.shape
    shape, layout = spans[0].shape, spans[0].layout
    tensors = [each.detach() if each.stride(-1) == 1 else each.detach().contiguous() for each in inputs[:3]]
    queries = shared.scratch("queries", 2 * inputs.queries.numel())
    fresh = shared.scratch("fresh", 2 * inputs.keys.numel(), shape.dtype)
    strides = [stride for each in tensors for stride in each.stride()[:3]]
    staging = shared.columns, shared.phases(phases), queries, fresh, length, float(inputs.scale)
    form = form_of(shape, layout, float(inputs.softcap))
    tokens = 1024 // form.half
    yield Launch(stage, (-(-length // tokens), heads, rows), (*tensors, *strides, *staging, form.unquantised, tokens))

    for group in groups.values():
        rule, shape, layout = group[0].rule, group[0].shape, group[0].layout
        form = form_of(shape, layout, float(inputs.softcap))
        table = heads_table(shared.place, tuple(map(_part, group)), shape.window, layout.oldest(shape))
        rates = rates_table(shared.place, shape.rotary, form.half)
        by_row = {span.row: span.tokens for span in group}
        for turn in shared.rounds(Cuts.of(rule, layout), tuple(by_row.get(row, range(0)) for row in range(rows))):
            yield from _reads(form, shared, table, turn, rates, (queries, fresh), heads, out)
            if turn.folds:
                yield from _folds(form, shared, table, turn, rates)


def _part(span: Span) -> Part:
    addresses = tuple(map(Tensor.data_ptr, vars(span.state).values()))
    return Part(span.row, span.heads, span.rule, span.layout, span.state.keys.shape[1], addresses)


def _waves(heads: Heads, need: int) -> list[Tensor]:
    """Runs of the table, each of which fits the scratch if a head needs `need` numbers."""
    size = min(max(1, SCRATCH // need), MOST_JOBS)
    return [heads.table] if heads.table.shape[0] <= size else list(heads.table.split(size))


def _read_tiles(form: Form, lanes: int) -> tuple[int, int]:
    """The lanes and the slots that a program takes at a time: as many as its registers hold."""
    size = form.half * form.dtype.primitive_bitwidth // 8
    lane_tile = LEAST_DOT if lanes <= LEAST_DOT or size > 128 else 2 * LEAST_DOT
    return lane_tile, max(LEAST_DOT, min(1024 // lane_tile, 4096 // size))


def _reads(
    form: Form,
    shared: Pass,
    heads: Heads,
    turn: Round,
    rates: Tensor,
    staged: tuple[Tensor, Tensor],
    layer_heads: int,
    out: Tensor,
) -> Iterator[Launch]:
    most = turn.most
    lanes = most.tokens * form.group
    lane_tile, slot_tile = _read_tiles(form, lanes)
    tiles = -(-lanes // lane_tile)
    tiers = most.pinned, most.recent, most.tokens, min(most.banked, heads.bank)
    wanted = min(-(-PROGRAMS // (heads.table.shape[0] * tiles)), MOST_SPLITS)
    chunk = -(-max(LEAST_CHUNK, max(tiers) // wanted) // slot_tile) * slot_tile
    splits = sum(-(-slots // chunk) for slots in tiers)
    scored = heads.heated and 2 * form.block + min(most.banked, heads.heated)
    # Codes are too loosely aligned to be fetched ahead, and a third stage of the widest tiles would not fit every card.
    stages = 2 if form.key_bits or form.half * form.dtype.primitive_bitwidth > 2048 else 3
    joined_lanes, heated_slots = LEAST_DOT, 256
    finishers = max(-(-lanes // joined_lanes), -(-scored // heated_slots))

    for wave in _waves(heads, lanes * (splits * (form.width + 1) + scored)):
        jobs = wave.shape[0]
        partials = shared.scratch("partials", jobs * splits * lanes * form.width)
        masses, scores = (
            shared.scratch("masses", jobs * splits * lanes),
            shared.scratch("scores", jobs * lanes * scored),
        )
        sizes = layer_heads, out.shape[1], chunk, splits, lanes, scored
        both = wave, turn.pieces, *staged, partials, masses, scores, *sizes
        yield Launch(read, (tiles, splits, jobs), (*both, rates, form, lane_tile, slot_tile), stages=stages)
        target = shared.columns, out, *out.stride()[:3]
        yield Launch(finish, (finishers, jobs), (*both, *target, form.unquantised, joined_lanes, heated_slots))


def _folds(form: Form, shared: Pass, heads: Heads, turn: Round, rates: Tensor) -> Iterator[Launch]:
    slots, widened = (-(-min(turn.most.banked, bank) // 16) * 16 + form.block for bank in (heads.bank, heads.merged))
    need = desk_size(slots, widened, form.width, form.block)
    for wave in _waves(heads, need):
        grid, desks = (
            (wave.shape[0],),
            (wave, turn.pieces, shared.scratch("desks", wave.shape[0] * need), slots, widened),
        )
        yield Launch(admit, grid, (*desks, rates, form, FOLDED, STATS), warps=8)
        if heads.merged:
            yield Launch(merge, grid, (*desks, form.unquantised, FOLDED, STATS), warps=8)
        yield Launch(settle, grid, (*desks, rates, form, STATS), warps=8)
