"""Rows of tokens through llama.cpp's weights and the memory. To llama.cpp they are all one sequence."""

import ctypes
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tieredkv import interrupts
from tieredkv.errors import StateError
from tieredkv.memory.memory import Memory
from tieredkv.memory.step import Arrival, whole_step
from tieredkv.runtimes.gguf.hook import Hook
from tieredkv.runtimes.gguf.library import F32, Node
from tieredkv.runtimes.gguf.model import Context, Model
from tieredkv.runtimes.gguf.probe import Layer
from tieredkv.torch.batch import Batch
from tieredkv.torch.convention import Projections

Rows = Sequence[tuple[Memory, Sequence[int]]]


class _Piece(NamedTuple):
    memory: Memory
    ids: Sequence[int]


class Stepper:
    def __init__(self, model: Model, layers: Sequence[Layer], threads: int) -> None:
        self.threads, self._model, self._hook, self._turn = threads, model, Hook(len(layers)), threading.Lock()
        self._context = Context(model, 0, threads, self._hook.callback, self._hook.argument)
        self._arrivals = tuple(Arrival(each.heads, each.scale, each.softcap, each.neighbours) for each in layers)

    def step(self, rows: Rows, places: Sequence[int]) -> Tensor:
        """The logits [places, vocabulary]. `places` rise, and count among the rows' ids laid end to end."""
        logits, done, first = np.empty((len(places), self._model.vocab_size), np.float32), 0, 0
        with self._turn:
            self._context.use_threads(self.threads)
            for pieces in _batches(rows, self._model.batch):
                ids = [token for piece in pieces for token in piece.ids]
                until = bisect_left(places, first + len(ids))
                logits[done:until] = self._decode(pieces, ids, [place - first for place in places[done:until]])
                done, first = until, first + len(ids)
        return torch.from_numpy(logits)

    def _decode(self, pieces: list[_Piece], ids: list[int], places: list[int]) -> np.ndarray:
        memory = pieces[0].memory
        if len(pieces) > 1:
            memory = memory.with_rows([piece.memory.only_row() for piece in pieces])
        batch = memory.begin([np.array(piece.ids, np.int64) for piece in pieces])
        self._context.clear()
        if (step := whole_step(batch, self._arrivals)) is None:
            with interrupts.put_off():  # in a callback, ctypes would print Ctrl-C and drop it
                return self._decode_in_python(batch, ids, places)
        self._hook.natively(step.words, step.workspace_bytes, len(ids), self.threads)
        try:
            logits = self._context.decode(ids, places)
        finally:  # Ctrl-C is raised as llama.cpp returns, and need not cost the rows
            if step.is_done:
                batch.finish(natively=True)
        if batch.rows[0].is_stepping:
            raise StateError("a layer's attention did not run, or ran out of its workspace")
        return logits

    def _decode_in_python(self, batch: Batch, ids: list[int], places: list[int]) -> np.ndarray:
        """For calibration, and for a policy that the kernels cannot run alone."""
        layers, failures = iter(enumerate(self._arrivals)), list[BaseException]()

        def attend(node: Node) -> bool:
            try:
                layer, arrival = next(layers)
                queries, keys, values = (_tensor(node.src[at].contents).transpose(0, 1)[: len(ids)] for at in range(3))
                queries, keys = (_as_halves(each, arrival.neighbours) for each in (queries, keys))
                batch.attend(layer, Projections(queries, keys, values, arrival.scale, arrival.softcap), _tensor(node))
            except BaseException as error:  # it cannot pass through llama.cpp
                failures.append(error)
            return not failures

        with self._hook.in_python(attend), torch.no_grad():
            logits = self._context.decode(ids, places)
        if failures:
            raise failures[0]
        batch.finish()
        return logits


def _batches(rows: Rows, most: int) -> Iterator[list[_Piece]]:
    """In order. A batch ends where a row must repack, which is known only once the batch before it has run."""
    pieces, room = list[_Piece](), most
    for memory, ids in rows:
        start = 0
        while start < len(ids):
            count = min(len(ids) - start, room, memory.only_row().tokens_to_repack)
            pieces.append(_Piece(memory, ids[start : start + count]))
            start, room = start + count, room - count
            if start < len(ids) or not room:
                yield pieces
                pieces, room = [], most
    if pieces:
        yield pieces


def _tensor(node: Node) -> Tensor:
    """A view of its first three dimensions, slowest first."""
    sizes, strides = node.ne[2::-1], node.nb[2::-1]
    nbytes = node.nb[0] + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    data = (ctypes.c_char * nbytes).from_address(node.data)
    return torch.from_numpy(np.ndarray(sizes, np.float32 if node.type == F32 else np.float16, data, 0, strides))


def _as_halves(vectors: Tensor, pairs: int) -> Tensor:
    if not pairs:
        return vectors
    return torch.cat([vectors[..., 0 : 2 * pairs : 2], vectors[..., 1 : 2 * pairs : 2], vectors[..., 2 * pairs :]], -1)
