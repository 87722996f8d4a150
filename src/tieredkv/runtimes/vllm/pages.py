"""A step of the memory over arenas that lie in pages. A page's bytes, its Part and a position are all the state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tieredkv.memory.history import History
from tieredkv.memory.layout import LayerShape
from tieredkv.memory.row import Row, Shard
from tieredkv.memory.step import Projections
from tieredkv.runtimes.vllm.parts import Part
from tieredkv.torch import cpu, kernels
from tieredkv.torch.arena import TensorArena
from tieredkv.torch.batch import Batch
from tieredkv.torch.repack import repack_layer


class Request(NamedTuple):
    """Its share of one step."""

    slot: int  # its place in vLLM's table of requests
    position: int  # of its first token
    tokens: int
    page: int
    source: int  # the page that holds its state. The prefix cache keeps that, and gives it another to go on in


class Pager:
    """Set a request's entry in `parts` when it arrives. In each step, call `attend` for each layer in order."""

    def __init__(self, shapes: tuple[LayerShape, ...]) -> None:
        self.shapes = shapes
        self.parts: dict[int, Part] = {}  # by slot. They differ in the tokens that they pin
        self._batch: Batch | None = None

    def attend(self, layer: int, requests: Sequence[Request], pages: Tensor, inputs: Projections, out: Tensor) -> None:
        """`pages` is uint8 [pages, bytes]. Any tokens after those of the `requests` are padding."""
        if layer == 0:
            rows = [self._row(request, pages) for request in requests]
            self._batch = Batch(self.shapes, rows, [np.empty(request.tokens) for request in requests])
        assert (batch := self._batch)
        real = [each[: batch.tokens] for each in inputs[:3]]
        batch.attend(layer, Projections._make([*real, *inputs[3:]]), out[: batch.tokens])
        out[batch.tokens :] = 0
        if layer == len(self.shapes) - 1:
            for request, row in zip(requests, batch.rows, strict=True):
                self._settle(row, pages[request.page])
            self._batch = None

    def _row(self, request: Request, pages: Tensor) -> Row:
        page, part = pages[request.page], self.parts[request.slot]
        repack_at = part.opening.repack_at
        if request.position == 0:
            page[: part.opening.table.nbytes] = TensorArena.on(page.device, part.opening.table).data
        elif request.source != request.page:
            page.copy_(pages[request.source])
        program = part.packed if request.position > repack_at else part.opening
        row = Row(part.plans, History(request.position))
        row.hold(Shard(program, TensorArena(program.table, page[: program.table.nbytes])))
        if request.position == repack_at:  # a whole batch of answers may get here at once, so they take turns
            in_core = kernels.is_core(page.device.type) and row.is_served_by_core(program, repack_at + 1)
            for layer in program.layers:
                row.repack(layer, cpu.repack if in_core else repack_layer)
            self._settle(row, page)
        return row

    @staticmethod
    def _settle(row: Row, page: Tensor) -> None:
        """A repack writes a new arena beside the old one."""
        if (arena := row.shards[0].arena).data.data_ptr() != page.data_ptr():
            arena.data = page[: len(arena.data)].copy_(arena.data)
