"""A hybrid's recurrent state, which llama.cpp computes and our rows own.

Each row in a batch is one of llama.cpp's sequences, and its state stays there from step to step. It is copied out only
when it is saved, or when a fork or another row needs it or its place.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tieredkv.errors import StateError, UnsupportedError
from tieredkv.memory.recurrent import Part
from tieredkv.memory.row import Row
from tieredkv.runtimes.gguf.library import F32, api
from tieredkv.runtimes.gguf.model import Context

MOST_ROWS = 8  # in one batch. llama.cpp sets a whole state aside for each
_ONLY_RECURRENT = api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_TENSOR = struct.Struct("=iQ")  # its type and its bytes, which come before its numbers


@dataclass(frozen=True)
class StateFormat:
    """How llama.cpp serialises one state. A row keeps only the numbers, so a user's file gives it no more."""

    opening: str  # in hexadecimal: what comes before the first tensor
    sizes: tuple[int, ...]  # the numbers in each tensor

    @classmethod
    def of(cls, context: Context) -> "StateFormat":
        """From a context that has read something."""
        empty_attention(context, 0)
        data = serialised(context, 0).tobytes()
        # Seven 32-bit fields, and two more for the empty cache of a sliding window.
        start = at = 36 if api.llama_model_n_swa(context.model.handle) else 28
        sizes = []
        while at + _TENSOR.size <= len(data):
            kind, nbytes = _TENSOR.unpack_from(data, at)
            if kind != F32:
                break
            sizes.append(nbytes // 4)
            at += _TENSOR.size + nbytes
        if at != len(data) or not any(sizes):
            raise UnsupportedError("it has a recurrent state in an unknown layout")
        return cls(data[:start].hex(), tuple(sizes))

    @property
    def part(self) -> Part:
        return Part(0, "recurrent", 0, (sum(self.sizes),), np.dtype(np.float32))

    def packed(self, numbers: np.ndarray) -> bytes:
        pieces: list[Any] = [bytes.fromhex(self.opening)]
        for tensor in np.split(numbers, np.cumsum(self.sizes[:-1])):
            pieces += [_TENSOR.pack(F32, tensor.nbytes), tensor]
        return b"".join(pieces)

    def unpacked(self, data: np.ndarray) -> np.ndarray:
        tensors, at = [], len(self.opening) // 2
        for size in self.sizes:
            tensors.append(data[at + _TENSOR.size :][: 4 * size])
            at += _TENSOR.size + 4 * size
        if at != len(data):  # a step failed, and llama.cpp dropped the sequence
            return np.full(self.part.size, np.nan, np.float32)
        return np.concatenate(tensors).view(np.float32)


class State:
    """Stands in a row for the numbers that llama.cpp holds, and copies them out the first time that they are read."""

    def __init__(self, owner: "Sequences", sequence: int) -> None:
        self.nbytes, self._turn, self._sequence = owner.part.nbytes, owner.turn, sequence
        self._source: Sequences | np.ndarray = owner

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with self._turn:
            if isinstance(self._source, Sequences):
                self._source = self._source.read(self._sequence)
            return self._source


class Sequences:
    """Which state each sequence of a context holds. The last sequence is a spare."""

    def __init__(self, context: Context, form: StateFormat, turn: "threading.RLock") -> None:
        """Whoever uses the context holds `turn`."""
        self.part, self.turn, self._context, self._form = form.part, turn, context, form
        self._held: list[weakref.ref[State] | None] = [None] * (context.sequences - 1)

    @property
    def room(self) -> int:
        return len(self._held)

    def read(self, sequence: int) -> np.ndarray:
        empty_attention(self._context, sequence)
        return self._form.unpacked(serialised(self._context, sequence))

    def prepare(self, rows: Sequence[Row]) -> list[int]:
        """Gives each row a sequence that holds its state, for a step that will change it."""
        name, places = self.part.name, dict[Row, int]()
        for row, sequence in product(rows, range(self.room)):
            # A row and its fork share a state, and only one of them can go on in its place.
            if (
                name in row.recurrent
                and row.recurrent[name] is self._state(sequence)
                and sequence not in places.values()
            ):
                places[row] = sequence
        for row in rows:
            if row not in places:
                places[row] = min(set(range(self.room)) - set(places.values()), key=lambda at: bool(self._state(at)))
                self._release(places[row])
                self._write(places[row], row.recurrent.get(name))
        for row, sequence in places.items():
            row.recurrent = {}  # so that only a fork makes the old state worth copying
            self._release(sequence)
            row.recurrent = {name: (changed := State(self, sequence))}
            self._held[sequence] = weakref.ref(changed)
        for sequence in range(self.room):
            empty_attention(self._context, sequence)
        return [places[row] for row in rows]

    def release_all_but(self, rows: Sequence[Row]) -> None:
        staying = [row.recurrent[self.part.name] for row in rows]
        for sequence in range(self.room):
            if self._state(sequence) not in staying:
                self._release(sequence)

    def _state(self, sequence: int) -> State | None:
        held = self._held[sequence]
        return held() if held else None

    def _release(self, sequence: int) -> None:
        """Copies its state out if anything still refers to it."""
        if state := self._state(sequence):
            np.asarray(state)
        self._held[sequence] = None

    def _write(self, sequence: int, state: Any) -> None:
        api.llama_memory_seq_rm(self._context.memory, sequence, -1, -1)
        numbers = np.zeros(self.part.size, np.float32) if state is None else np.ascontiguousarray(state)
        restore(self._context, sequence, self._form.packed(numbers))


def empty_attention(context: Context, sequence: int) -> None:
    """Drops a sequence's keys and values, and keeps its recurrent state, which no call of llama.cpp's does alone.

    A copy of no positions takes along only the recurrent state, and moves no data. So that goes to the spare and back.
    """
    spare = context.sequences - 1
    for source, target in ((sequence, spare), (spare, sequence)):
        api.llama_memory_seq_cp(context.memory, source, target, 0, 0)
        api.llama_memory_seq_rm(context.memory, source, -1, -1)


def serialised(context: Context, sequence: int) -> np.ndarray:
    data = np.empty(api.llama_state_seq_get_size_ext(context.handle, sequence, _ONLY_RECURRENT), np.uint8)
    address = data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
    api.llama_state_seq_get_data_ext(context.handle, address, len(data), sequence, _ONLY_RECURRENT)
    return data


def restore(context: Context, sequence: int, data: bytes) -> None:
    address = ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))
    if not api.llama_state_seq_set_data_ext(context.handle, address, len(data), sequence, _ONLY_RECURRENT):
        raise StateError("llama.cpp did not take a recurrent state")
