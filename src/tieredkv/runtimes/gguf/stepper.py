"""Rows of tokens through llama.cpp's weights and the memory. Except in a hybrid, they are one sequence to llama.cpp."""

import ctypes
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tieredkv import interrupts, native
from tieredkv.errors import StateError, require_extra
from tieredkv.memory.formats import FLOATS
from tieredkv.memory.memory import Memory
from tieredkv.memory.row import Row
from tieredkv.memory.step import Projections, Step, Watcher
from tieredkv.runtimes.gguf.hook import Hook
from tieredkv.runtimes.gguf.library import F32, POOL, Node
from tieredkv.runtimes.gguf.model import Context, Model
from tieredkv.runtimes.gguf.probe import Layer
from tieredkv.runtimes.gguf.recurrent import MOST_ROWS, Sequences, StateFormat

Attend = Callable[[int, Projections, np.ndarray], None]  # takes a layer's step, and fills in its output
Rows = Sequence[tuple[Memory, Sequence[int]]]


class _Piece(NamedTuple):
    memory: Memory
    ids: Sequence[int]


class Stepper:
    def __init__(self, model: Model, layers: Sequence[Layer], threads: int, recurrent: StateFormat | None) -> None:
        self.threads, self._model, self._hook, self._turn = threads, model, Hook(layers), threading.RLock()
        self._layers, self._recurrent = layers, recurrent
        self._open_context(1)

    def _open_context(self, rows: int) -> None:
        """With room for the recurrent states of so many rows, if the model has any."""
        sequences, hook = rows + 1 if self._recurrent else 1, self._hook
        self._context = Context(self._model, 0, self.threads, hook.callback, hook.argument, sequences)
        self._sequences = self._recurrent and Sequences(self._context, self._recurrent, self._turn)

    def step(self, rows: Rows, places: Sequence[int]) -> np.ndarray:
        """The logits [places, vocabulary]. `places` rise, and count among the rows' ids laid end to end."""
        logits, done, first = np.empty((len(places), self._model.vocab_size), np.float32), 0, 0
        with self._turn:
            self._context.use_threads(self.threads)
            for pieces in _batches(rows, self._model.batch, bool(self._recurrent)):
                ids = [token for piece in pieces for token in piece.ids]
                until = bisect_left(places, first + len(ids))
                logits[done:until] = self._decode(pieces, ids, [place - first for place in places[done:until]])
                done, first = until, first + len(ids)
        return logits

    def _decode(self, pieces: list[_Piece], ids: list[int], places: list[int]) -> np.ndarray:
        memory = pieces[0].memory
        if len(pieces) > 1:
            memory = memory.with_rows([piece.memory.only_row() for piece in pieces])
        own_ids, threads = [piece.ids for piece in pieces], native.Threads(self.threads, POOL)
        step = Step(memory.rows_for_step(len(pieces)), own_ids)
        self._prepare_context(step.rows, own_ids)
        spans = step.spans_for_core(threads) if memory.use_kernels else None
        if spans is None:
            return self._decode_in_torch(memory, own_ids, ids, places)
        if memory.watcher:
            return self._decode_by_layer(step, partial(_attend_watched, memory.watcher, spans, threads), ids, places)
        self._hook.natively(spans, len(ids), self.threads)
        try:
            logits = self._context.decode(ids, places)
        finally:  # Ctrl-C is raised as llama.cpp returns, and need not cost the rows
            if self._hook.is_done:
                step.finish()
        if step.rows[0].is_stepping:
            raise StateError("a layer's attention did not run, or ran out of memory")
        return logits

    def _prepare_context(self, rows: list[Row], ids: list[Sequence[int]]) -> None:
        """Empties llama.cpp's cache of keys and values, and gives it the rows' recurrent states."""
        if not self._sequences:
            self._context.clear()
            return
        with interrupts.put_off():
            if len(rows) > self._sequences.room:
                self._sequences.release_all_but([])
                self._open_context(len(rows))
            sequences = np.repeat(self._sequences.prepare(rows), len(ids[0]))
            self._context.sequence_of[: len(sequences)] = sequences

    def _decode_in_torch(
        self, memory: Memory, own_ids: list[Sequence[int]], ids: list[int], places: list[int]
    ) -> np.ndarray:
        """For a policy that the core cannot run alone, such as a user's own."""
        require_extra("transformers", "torch")
        import torch

        from tieredkv.torch.batch import Batch

        def attend(layer: int, inputs: Projections, out: np.ndarray) -> None:
            tensors = Projections._make(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in inputs)
            batch.attend(layer, tensors, torch.from_numpy(out))

        batch = Batch.of(memory, own_ids)
        with torch.no_grad():
            return self._decode_by_layer(batch, attend, ids, places)

    def _decode_by_layer(self, step: Step, attend: Attend, ids: list[int], places: list[int]) -> np.ndarray:
        """llama.cpp pauses at each attention."""
        layers, failures = iter(enumerate(self._layers)), list[BaseException]()

        def fill(node: Node) -> bool:
            try:
                number, layer = next(layers)
                queries, keys, values = (_by_token(node.src[at].contents, len(ids), 1, 2) for at in range(3))
                queries, keys = (_as_halves(each, layer.neighbours) for each in (queries, keys))
                sinks = _by_token(node.src[4].contents, 1, 1, 2).ravel() if node.src[4] else None
                inputs = Projections(queries, keys, values, layer.scale, layer.softcap, sinks)
                attend(number, inputs, _by_token(node, len(ids), 2, 1))
            except BaseException as error:  # it cannot pass through llama.cpp
                failures.append(error)
            return not failures

        with interrupts.put_off():  # in a callback, ctypes would print Ctrl-C and drop it
            if self._sequences:  # llama.cpp moves other rows' states within a batch, which a failure would cut short
                self._sequences.release_all_but(step.rows)
                for row in step.rows:  # their recurrent layers run before any attention marks them
                    row.is_stepping = True
            with self._hook.in_python(fill, self.threads):
                logits = self._context.decode(ids, places)
            if failures:
                raise failures[0]
            if next(layers, None):
                raise StateError("a layer's attention did not run")
            step.finish()
        return logits


def _attend_watched(
    watcher: Watcher, spans: np.ndarray, threads: native.Threads, layer: int, inputs: Projections, out: np.ndarray
) -> None:
    watcher(layer, inputs)
    tensors = [(each.ctypes.data, FLOATS[each.dtype], each.strides[0], each.strides[1]) for each in (*inputs[:3], out)]
    sinks_at = 0 if inputs.sink_logits is None else inputs.sink_logits.ctypes.data
    native.attend(spans[layer].tolist(), tensors, inputs.scale, inputs.softcap, sinks_at, threads)


def _batches(rows: Rows, most: int, is_hybrid: bool) -> Iterator[list[_Piece]]:
    """In order. A batch ends where a row must repack, which is known only once the batch before it has run.

    llama.cpp's recurrent layers take the same number of tokens from each row of a batch.
    """
    pieces, room = list[_Piece](), most
    for memory, ids in rows:
        start = 0
        while start < len(ids):
            count = min(len(ids) - start, room, memory.only_row().tokens_to_repack)
            if is_hybrid and pieces and (count != len(pieces[0].ids) or len(pieces) == MOST_ROWS):
                yield pieces
                pieces, room = [], most
                continue
            pieces.append(_Piece(memory, ids[start : start + count]))
            start, room = start + count, room - count
            if start < len(ids) or not room:
                yield pieces
                pieces, room = [], most
    if pieces:
        yield pieces


def _by_token(node: Node, tokens: int, token_axis: int, head_axis: int) -> np.ndarray:
    """A view [tokens, heads, width]. The sequences of a hybrid, which ggml has on a fourth axis, follow each other."""
    sizes, strides = (tokens, node.ne[head_axis], node.ne[0]), (node.nb[token_axis], node.nb[head_axis], node.nb[0])
    nbytes = node.nb[0] + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    data = (ctypes.c_char * nbytes).from_address(node.data)
    return np.ndarray(sizes, np.float32 if node.type == F32 else np.float16, data, 0, strides)


def _as_halves(vectors: np.ndarray, pairs: int) -> np.ndarray:
    """A contiguous copy, in which the first `pairs` of neighbours have become two halves."""
    return vectors.take(np.r_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2, 2 * pairs : vectors.shape[-1]], -1)
