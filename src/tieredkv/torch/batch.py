"""One step of some rows. Each has its own layout, position and number of tokens, so prefill and decoding mix."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tieredkv.errors import UnsupportedError
from tieredkv.memory.history import Ids
from tieredkv.memory.layout import LayerShape
from tieredkv.memory.program import kernels_for
from tieredkv.memory.row import Row
from tieredkv.torch import reference, trial
from tieredkv.torch.convention import Projections, Span
from tieredkv.torch.gradients import Refused, Replayed, replay, without_autocast
from tieredkv.torch.tiers import Tiers

KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


class Batch:
    """Call `attend` for each layer in order, and then `finish`. The rows' real tokens lie end to end."""

    def __init__(
        self,
        shapes: tuple[LayerShape, ...],
        rows: list[Row],
        ids: Sequence[Ids],
        real: Sequence[Tensor] | None = None,
        use_kernels: bool = True,
        watcher: Callable[[int, Projections], None] | None = None,
    ) -> None:
        """Each row has its `ids` [columns] on the CPU, and may have a mask that is false at padding."""
        self.shapes, self.rows, self.use_kernels, self.watcher = shapes, rows, use_kernels, watcher
        self.differentiable = self.repeats = False  # `repeats`: gradient checkpointing will run each layer again
        self.device_map: Sequence[Any] = ()  # a label for each layer's device, so that none is given the others' share
        self._ids, self._real = ids, [None] * len(rows) if real is None else real
        counts = [len(each) for each in ids] if real is None else [int(each.sum()) for each in real]
        *firsts, self.tokens = accumulate(counts, initial=0)
        # Each row's position, its first token among those of all rows, and its count.
        self.places = list(zip([row.history.length for row in rows], firsts, counts, strict=True))
        self._scores: list[dict[int, Any]] = [{} for _ in rows]  # [row][layer]
        self._found: dict[int, list[Row]] = {}  # the rows as each layer found them
        self._shared: dict[Any, Any] = {}
        self._layers_done = 0

    def attend(self, layer: int, inputs: Projections, out: Tensor | None = None) -> Tensor:
        """The layer's output [tokens, query heads, width]. An `out` to hold it must be contiguous."""
        rows = [row.copy() for row in self._found[layer]] if layer in self._found else self._enter(layer, inputs)
        out = inputs.queries.new_empty(inputs.queries.shape) if out is None else out
        if not torch.is_grad_enabled():
            self._step(layer, rows, inputs, out)
            return out
        fast, tensors = self._fits_kernels(layer, inputs), [each for each in inputs if isinstance(each, Tensor)]
        if fast and not self.differentiable and rows[0].shards[layer].program.runs_on(out.device.type):
            with torch.no_grad():
                self._step(layer, rows, inputs, out)
            return Refused.apply(out, *tensors)
        found = self._found.get(layer) or [row.layer_alone(layer) for row in rows]
        with torch.no_grad():
            self._step(layer, rows, inputs, out)
        spans = self._spans(layer, found, None)
        replays = [
            partial(replay, plan, index, span, row.shards[layer], inputs[3:5], fast)
            for row, span in zip(found, spans, strict=True)
            for index, plan in row.shards[layer].program.groups[layer].items()
            if span.tokens
        ]
        return Replayed.apply(out, replays, *tensors)

    def is_native(self) -> bool:
        """Whether no layer needs Python: the CPU's kernels serve them all, no row repacks or grows, and every token
        that needs a score is in the ring already, as it is in a step no longer than the ring.
        """
        for row, (start, _, count) in zip(self.rows, self.places, strict=True):
            row.make_room(start, torch.device("cpu"))
            for program in {shard.program for shard in row.shards.values()}:
                demoted, is_served = program.to_score(start, start + count), program.runs_on("cpu")
                if (
                    not is_served
                    or start + count > min(program.repack_at, program.room)
                    or (demoted and demoted.stop > start)
                ):
                    return False
        return self.use_kernels and not (self.differentiable or self.watcher)

    def native_step(self, layer: int, inputs: Projections, out: Tensor) -> Any:
        """In place of `attend`, if `is_native`: the layer's step, to be run later by its C address, in order."""
        return kernels_for("cpu").LayerStep(self._spans(layer, self._enter(layer, inputs), "cpu"), inputs, out)

    def finish(self, natively: bool = False) -> None:
        """`natively`: the layers were run by a WholeStep."""
        if not natively and self._layers_done != len(self.shapes):
            raise UnsupportedError(f"only {self._layers_done} of the model's {len(self.shapes)} layers used the cache")
        for row, ids, real in zip(self.rows, self._ids, self._real, strict=True):
            row.history = row.history.extended(ids, real, row.columns_seen)
            row.columns_seen += len(ids)
            row.is_stepping = False

    def _enter(self, layer: int, inputs: Projections) -> list[Row]:
        shape, device = self.shapes[layer], inputs.keys.device
        keys = (self.tokens, shape.heads, shape.width)
        sizes = (self.tokens, shape.heads * shape.group, shape.width), keys, keys  # the kernels trust them
        if layer != self._layers_done or (inputs[0].shape, inputs[1].shape, inputs[2].shape) != sizes:
            raise UnsupportedError(f"layer {layer} does not run in the order or at the size that its config gives")
        if inputs.sink_logits is not None and inputs.sink_logits.shape != sizes[0][1:2]:
            raise UnsupportedError(f"layer {layer} does not have one sink logit for each query head")
        self._layers_done += 1
        for row, scores, (start, first, count) in zip(self.rows, self._scores, self.places, strict=True):
            if not layer:
                row.is_stepping = True
                row.make_room(start + count, device if len(set(self.device_map)) < 2 else torch.device("cpu"))
            if row.shards[layer].arena.data.device != device:
                row.move(layer, device, self.device_map)
            if layer not in scores:
                scores |= self._score(row, layer, inputs, start, first, count)
            elif scores[layer] is not None:
                scores[layer] = scores[layer].to(device)
        if self.watcher:
            self.watcher(layer, inputs)
        if self.repeats:
            self._found[layer] = [row.layer_alone(layer) for row in self.rows]
        return self.rows

    def _score(self, row: Row, layer: int, inputs: Projections, start: int, first: int, count: int) -> dict[int, Any]:
        """By layer. Tokens that are all in the ring already are scored for every layer at once."""
        (program, arena), end = row.shards[layer], start + count
        if not (demoted := program.to_score(start, end)):
            return dict.fromkeys(program.layers)
        ahead = demoted.stop <= start
        size = len(self.shapes) if ahead else 1, max(shape.heads for shape in self.shapes), len(demoted)
        scores = arena.data.new_zeros(size, dtype=self.shapes[layer].precise_dtype)
        fresh = [] if ahead else [each[first : first + count] for each in inputs[1:3]]
        with without_autocast(arena.data.device.type):
            for heads in program.scored:
                heads.score(arena.data, start, end, scores, None if ahead else layer, *fresh)
        return {each: scores[each] for each in program.layers} if ahead else {layer: scores[0]}

    def _spans(self, layer: int, rows: list[Row], device: str | None) -> list[Span]:
        spans = []
        for row, scores, place in zip(rows, self._scores, self.places, strict=True):
            program, arena = row.shards[layer]
            spans.append(Span(device and program.prepared(layer, device), arena.data, *place, scores[layer]))
        return spans

    def _fits_kernels(self, layer: int, inputs: Projections) -> bool:
        dtypes = {self.shapes[layer].dtype, inputs[0].dtype, inputs[1].dtype, inputs[2].dtype}
        return self.use_kernels and dtypes <= KERNEL_DTYPES

    def _step(self, layer: int, rows: list[Row], inputs: Projections, out: Tensor) -> None:
        device = out.device.type if self._fits_kernels(layer, inputs) else None
        spans, repacking = self._spans(layer, rows, device), []
        for number, (row, span) in enumerate(zip(rows, spans, strict=True)):
            program = row.shards[layer].program
            if span.position + span.tokens > program.repack_at:
                layout = next(iter(program.groups[layer].values())).layout
                spans[number], rest = span.split(program.repack_at, layout)
                repacking.append((row, rest))
        self._run(layer, rows, spans, inputs, out)
        for row, rest in repacking:
            with without_autocast(out.device.type):
                row.repack(layer)
            program, arena = row.shards[layer]
            rest = rest._replace(heads=device and program.prepared(layer, device), arena=arena.data)
            self._run(layer, [row], [rest], inputs, out)

    def _run(self, layer: int, rows: list[Row], spans: list[Span], inputs: Projections, out: Tensor) -> None:
        if programs := {row.shards[layer].program for row, span in zip(rows, spans, strict=True) if span.heads}:
            kernels = kernels_for(out.device.type)
            if not all(trial.passes(kernels, program, layer, inputs) for program in programs):
                spans = [span._replace(heads=None) for span in spans]
            elif served := [span for span in spans if span.heads and span.tokens]:
                kernels.attend(served, inputs, out, self._shared)
        for row, span in zip(rows, spans, strict=True):
            if span.tokens and not span.heads:
                program, arena = row.shards[layer]
                with without_autocast(out.device.type):
                    for index, plan in program.groups[layer].items():
                        tiers = Tiers.unpack(arena, index, plan.shape)
                        tiers.layer += plan.origin[0]
                        reference.step(plan, tiers, span, inputs, out)
                        tiers.pack(arena, index)
