"""A step on tensors, a layer at a time: on a device's kernels where they serve, and else on the reference."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tieredkv import native
from tieredkv.errors import UnsupportedError
from tieredkv.memory.layout import LayerShape
from tieredkv.memory.memory import Memory
from tieredkv.memory.row import Row
from tieredkv.memory.step import Array, Projections, Step, Watcher
from tieredkv.torch import cpu, kernels, reference, trial
from tieredkv.torch.arena import TensorArena, torch_dtype
from tieredkv.torch.gradients import Refused, Replayed, replay, without_autocast
from tieredkv.torch.kernels import Span
from tieredkv.torch.repack import repack_layer
from tieredkv.torch.replay import Replay
from tieredkv.torch.scores import scored_heads
from tieredkv.torch.tiers import Tiers

KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


class Batch(Step):
    """Call `attend` for each layer in order, and then `finish`."""

    def __init__(
        self,
        shapes: tuple[LayerShape, ...],
        rows: list[Row],
        ids: Sequence[Array],
        real: Sequence[Array] | None = None,
        use_kernels: bool = True,
        watcher: Watcher | None = None,
    ) -> None:
        super().__init__(rows, ids, real)
        self.shapes, self.use_kernels, self.watcher = shapes, use_kernels, watcher
        self.differentiable = self.repeats = False  # `repeats`: gradient checkpointing will run each layer again
        self.device_map: Sequence[Any] = ()  # a label for each layer's device, so that none is given the others' share
        self._scores: list[dict[int, Any]] = [{} for _ in rows]  # [row][layer]
        self._found: dict[int, list[Row]] = {}  # the rows as each layer found them
        self._shared: dict[Any, Any] = {}
        self._layers_done = 0

    @staticmethod
    def of(memory: Memory, ids: Sequence[Array], real: Sequence[Array] | None = None) -> "Batch":
        """A step in which each of the memory's rows takes its `ids` [columns]. `real` is false at padding."""
        return Batch(memory.shapes, memory.rows_for_step(len(ids)), ids, real, memory.use_kernels, memory.watcher)

    def attend(self, layer: int, inputs: Projections, out: Tensor | None = None) -> Tensor:
        """The layer's output [tokens, query heads, width]. An `out` to hold it must be contiguous."""
        rows = [row.copy() for row in self._found[layer]] if layer in self._found else self._enter(layer, inputs)
        out = inputs.queries.new_empty(inputs.queries.shape) if out is None else out
        if not torch.is_grad_enabled():
            self._step(layer, rows, inputs, out)
            return out
        fast, tensors = self._fits_kernels(layer, inputs), [each for each in inputs if isinstance(each, Tensor)]
        if fast and not self.differentiable and kernels.runs_on(rows[0].shards[layer].program, out.device.type):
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

    def finish(self) -> None:
        if self._layers_done != len(self.shapes):
            raise UnsupportedError(f"only {self._layers_done} of the model's {len(self.shapes)} layers used the cache")
        super().finish()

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
                self._begin_tape(row, inputs)
                row.is_stepping = True
                first_device = device if len(set(self.device_map)) < 2 else torch.device("cpu")
                row.make_room(start + count, partial(TensorArena.on, first_device))
                if not isinstance(row.shards[0].arena, TensorArena):  # it comes from a file, or from the core
                    row.shards = row.shards_with(TensorArena.of)
            if row.shards[layer].arena.data.device != device:
                self._move(row, layer, device)
            if row.mark and isinstance(row.mark.tape, Replay):
                row.mark.tape.note(layer, inputs, slice(first, first + count))
            if layer not in scores:
                scores |= self._score(row, layer, inputs, start, first, count)
            elif scores[layer] is not None:
                scores[layer] = scores[layer].to(device)
        if self.watcher:
            self.watcher(layer, Projections._make(map(_in_numpy, inputs)))
        if self.repeats:
            self._found[layer] = [row.layer_alone(layer) for row in self.rows]
        return self.rows

    def _begin_tape(self, row: Row, inputs: Projections) -> None:
        """For a row's first step after its mark. Where the C++ core cannot keep the tape, the row is copied."""
        if not row.mark or row.mark.tape:
            return
        end, layers = row.history.length + row.mark.most, range(len(self.shapes))
        is_left_to_core = bool(row.shards) and all(self._is_left_to_core(row, at, inputs, end) for at in layers)
        stays_on_cpu = len(set(self.device_map)) < 2 and all(TensorArena.of(each).data.is_cpu for each in row.arenas)
        if not (is_left_to_core and stays_on_cpu and row.tape_in_core(cpu.threads())):
            row.mark.tape = Replay(row, partial(Batch, self.shapes, use_kernels=self.use_kernels))

    def _move(self, row: Row, layer: int, device: torch.device) -> None:
        """Takes a layer to its device. Those that follow go along, unless `device_map` labels them otherwise."""
        (program, arena), labels = row.shards[layer], self.device_map
        first, last = program.layers.start, program.layers.stop
        stop = next((at for at in range(layer, min(last, len(labels))) if labels[at] != labels[layer]), last)
        for layers in filter(None, (range(first, layer), range(layer, stop), range(stop, last))):
            row.hold(row.gathered(layers, partial(TensorArena.on, device) if layers.start == layer else arena.like))

    def _is_left_to_core(self, row: Row, layer: int, inputs: Projections, end: int) -> bool:
        """Whether the C++ core also scores and repacks. A backward pass needs the reference to have done both."""
        is_core = self._fits_kernels(layer, inputs) and kernels.is_core(inputs.keys.device.type)
        return is_core and not self.differentiable and row.is_served_by_core(row.shards[layer].program, end)

    def _score(self, row: Row, layer: int, inputs: Projections, start: int, first: int, count: int) -> dict[int, Any]:
        """By layer. Tokens that are all in the ring already are scored for every layer at once."""
        (program, arena), end = row.shards[layer], start + count
        if self._is_left_to_core(row, layer, inputs, end):
            return {layer: None}
        scored = scored_heads(program)
        if not (scored and (demoted := scored[0].layout.demoted(start, end))):
            return dict.fromkeys(program.layers)
        ahead = demoted.stop <= start
        size = len(self.shapes) if ahead else 1, max(shape.heads for shape in self.shapes), len(demoted)
        scores = arena.data.new_zeros(size, dtype=torch_dtype(self.shapes[layer].precise_dtype))
        fresh = [] if ahead else [each[first : first + count] for each in inputs[1:3]]
        with without_autocast(arena.data.device.type):
            for heads in scored:
                heads.score(arena.data, start, end, scores, None if ahead else layer, *fresh)
        return {each: scores[each] for each in program.layers} if ahead else {layer: scores[0]}

    def _spans(self, layer: int, rows: list[Row], device: str | None) -> list[Span]:
        spans = []
        for row, scores, place in zip(rows, self._scores, self.places, strict=True):
            program, arena = row.shards[layer]
            tape = row.mark.tape.handle if row.mark and isinstance(row.mark.tape, native.Tape) else 0
            heads = device and kernels.prepared(program, layer, device)
            spans.append(Span(heads, arena.data, *place, scores[layer], tape))
        return spans

    def _fits_kernels(self, layer: int, inputs: Projections) -> bool:
        dtypes = {torch_dtype(self.shapes[layer].dtype), inputs[0].dtype, inputs[1].dtype, inputs[2].dtype}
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
            in_core = self._is_left_to_core(row, layer, inputs, rest.position + rest.tokens)
            with without_autocast(out.device.type):
                row.repack(layer, cpu.repack if in_core else repack_layer)
            program, arena = row.shards[layer]
            rest = rest._replace(heads=device and kernels.prepared(program, layer, device), arena=arena.data)
            self._run(layer, [row], [rest], inputs, out)

    def _run(self, layer: int, rows: list[Row], spans: list[Span], inputs: Projections, out: Tensor) -> None:
        if programs := {row.shards[layer].program for row, span in zip(rows, spans, strict=True) if span.heads}:
            module = kernels.kernels_for(out.device.type)
            if not all(trial.passes(module, program, layer, inputs) for program in programs):
                spans = [span._replace(heads=None) for span in spans]
            elif served := [span for span in spans if span.heads and span.tokens]:
                module.attend(served, inputs, out, self._shared)
        for row, span in zip(rows, spans, strict=True):
            if span.tokens and not span.heads:
                program, arena = row.shards[layer]
                with without_autocast(out.device.type):
                    for index, plan in program.groups[layer].items():
                        tiers = Tiers.unpack(arena, index, plan.shape)
                        tiers.layer += plan.origin[0]
                        reference.step(plan, tiers, span, inputs, out)
                        tiers.pack(arena, index)


def _in_numpy(value: Any) -> Any:
    return value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value
