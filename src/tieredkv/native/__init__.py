"""The C++ core's kernels. They take addresses, so the same calls serve NumPy, PyTorch and llama.cpp."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tieredkv.native import library

LONGEST_BLOCK = 32  # that the kernels serve

# The structures of csrc/tieredkv.h. In a span, `layer` is a Layer's handle, and `tape` is a Tape's or 0.
SPAN = np.dtype(
    [(name, "i8") for name in ("layer", "arena", "position", "first", "tokens", "scores", "scores_step", "tape")]
)
TENSOR = np.dtype([(name, "i8") for name in ("data", "format", "token_bytes", "head_bytes")])
STEP = np.dtype(
    [("spans", "i8"), ("rows", "i8")]
    + [(name, TENSOR) for name in ("queries", "keys", "values", "out")]
    + [("sink_logits", "i8"), ("scale", "f8"), ("softcap", "f8"), ("neighbours", "i8")]
)

Tensor = tuple[int, int, int, int]  # the fields of a TENSOR


class Threads(NamedTuple):
    """The threads that run a kernel. A `pool` is the address of OpenMP's GOMP_parallel; without one they are new."""

    size: int = 1
    pool: int = 0

    @staticmethod
    def pool_of(linked: ctypes.CDLL) -> int:
        """The OpenMP that a library links, or 0. Sharing it keeps two pools from spinning on the same cores."""
        return ctypes.cast(getattr(linked, "GOMP_parallel", 0), ctypes.c_void_p).value or 0


class Layer:
    """A layer's HEAD records, made ready for the kernels. Heads start in the order given, so the largest go first."""

    def __init__(self, heads: np.ndarray, frequencies: Sequence[float]) -> None:
        rates = np.array(frequencies, np.float64)
        self.handle: int = library.core.tkv_layer_new(heads.ctypes.data, len(heads), rates.ctypes.data)
        require_memory(self.handle)
        weakref.finalize(self, library.core.tkv_layer_free, self.handle).atexit = False

    def score(self, head: int, novelty_weight: float, scorer: Sequence[np.ndarray] = ()) -> None:
        """Has the kernels score this head's tokens wherever a span brings no scores.

        A `scorer` is one head's weights [2 * width, 1 + hidden], biases [1 + hidden] and gains [hidden].
        """
        arrays = [np.ascontiguousarray(each, np.float32) for each in scorer]
        addresses = [each.ctypes.data for each in arrays] or [0] * 3
        hidden = len(arrays[2]) if arrays else 0
        require_memory(library.core.tkv_layer_score(self.handle, head, novelty_weight, hidden, *addresses))


class Tape:
    """Keeps the inputs of one row's steps and the bytes that they overwrite, so that tokens can be taken back."""

    def __init__(self, layers: int, heads: int, threads: Threads) -> None:
        """`heads` is the most of any layer."""
        self.handle: int = library.core.tkv_tape_new(layers, heads)
        require_memory(self.handle)
        weakref.finalize(self, library.core.tkv_tape_free, self.handle).atexit = False
        self._threads = threads

    def take_back(self, position: int) -> None:
        require_memory(library.core.tkv_take_back(self.handle, position, *self._threads))


def attend(
    spans: Sequence[tuple[int, ...]],
    tensors: Sequence[Tensor],
    scale: float,
    softcap: float,
    sink_logits: int,
    threads: Threads,
) -> None:
    """Takes one layer's step. `spans` have a SPAN's fields, and `tensors` are the queries, keys, values and output.

    `sink_logits` is the address of a float32 for each query head, or 0.
    """
    rows = np.array(spans, np.int64)
    step = np.array([(rows.ctypes.data, len(rows), *tensors, sink_logits, scale, softcap, 0)], STEP)
    require_memory(library.core.tkv_attend(step.ctypes.data, *threads))


def repack(source: Layer, source_arena: int, target: Layer, target_arena: int, position: int, threads: Threads) -> None:
    """Moves one layer of a row with `position` tokens from its opening into an empty arena of its lasting layout."""
    places = source.handle, source_arena, target.handle, target_arena
    require_memory(library.core.tkv_repack(*places, position, *threads))


def require_memory(succeeded: object) -> None:
    """The core's functions fail only when they cannot allocate."""
    if not succeeded:
        raise MemoryError("the memory's kernels ran out of memory")
