"""The shape of a model's layer, and how one head's memory is divided."""

from bisect import bisect_right
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from tieredkv.checked import Count
from tieredkv.memory.formats import CODECS, precise, widened

UNLIMITED = 1 << 40
AGE_ROUNDING = 0.49  # not a half, at which the mean of two whole ages would be a tie
FREE = -1e30  # the bias of a free slot. It is finite so that sums and softmaxes over free slots give no NaN
STATS = ("bias", "age", "attention", "count", "score")  # of a bank's slot
EVENTS = ("births", "merges", "nerode_merges", "deaths", "refusals")

Fields = dict[str, tuple[tuple[int, ...], np.dtype]]


@dataclass(frozen=True)
class Rotary:
    """A layer's rotary position embedding. With no frequencies it rotates nothing; with few, the first dimensions."""

    frequencies: tuple[float, ...] = ()
    interleaved: bool = False

    def rotated(self, vectors: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """A copy of `vectors` [..., width] in float32, rotated forward by `positions` [...]."""
        pairs, result = len(self.frequencies), widened(vectors)
        if self.interleaved:
            x, y = result[..., 0 : 2 * pairs : 2], result[..., 1 : 2 * pairs : 2]
        else:
            x, y = result[..., :pairs], result[..., pairs : 2 * pairs]
        angles = positions[..., None] * np.array(self.frequencies)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        x[...], y[...] = x * cos - y * sin, y * cos + x * sin
        return result


@dataclass(frozen=True)
class LayerShape:
    """What the memory needs to know about one attention layer."""

    heads: int  # KV heads
    group: int  # queries for each KV head
    width: int
    dtype: np.dtype
    rotary: Rotary
    trained_length: int
    window: int = UNLIMITED  # the model's own sliding window

    @property
    def token_bytes(self) -> int:
        """What one token takes in this layer of the ordinary cache."""
        return 2 * self.heads * self.width * self.dtype.itemsize

    @property
    def precise_dtype(self) -> np.dtype:
        """The type of logits, biases and statistics."""
        return precise(self.dtype)


def cache_bytes(shapes: tuple[LayerShape, ...], tokens: int) -> int:
    """What so many tokens take in the ordinary cache, whose sliding layers stop at their window."""
    return sum(min(tokens, shape.window) * shape.token_bytes for shape in shapes)


def tokens_in(shapes: tuple[LayerShape, ...], nbytes: float, most: int) -> int:
    """How many tokens the ordinary cache holds in `nbytes`, up to `most`."""
    return bisect_right(range(1, most + 1), nbytes, key=lambda tokens: cache_bytes(shapes, tokens))


@dataclass(frozen=True)
class Layout:
    """The slots of one head, their formats, and the bookkeeping that its rule asks for."""

    pins: Count
    ring: Count
    block: Count = 1
    bank: Count = 0
    stats: tuple[Literal["attention", "count", "score"], ...] = ()  # that a slot has beside its bias and age
    probes: Count = 0  # vectors that describe recent queries
    registers: Count = 0  # numbers for the rule's own use
    key_codec: str = ""  # of the bank; none is the model's own type
    value_codec: str = ""
    # Keys are stored unrotated. Attention rotates them, and its queries, as if their block ended at position 0.
    reindex: bool = False
    pins_held_from: Count = UNLIMITED  # from this position on the pinned tokens are seen...
    pins_held_at: Count = 0  # ...as from this one
    packed_bank: Count = 0  # in an opening, the bank that it will be repacked into

    @property
    def recent(self) -> int:
        """The ring and the open block, which share one circular buffer."""
        return self.ring + self.block

    @property
    def capacity(self) -> int:
        """All its slots."""
        return self.pins + self.recent + self.bank

    @property
    def quantised(self) -> bool:
        return bool(self.key_codec or self.value_codec)

    def max_age(self, shape: LayerShape) -> int:
        """The greatest age that a key is rotated by: the trained length, seen from the end of a block."""
        return shape.trained_length + self.block - 2

    def demoted(self, start: int, end: int) -> range:
        """The positions that leave the ring while those from `start` to `end` come in."""
        return range(*(max(self.pins, position - position % self.block - self.ring) for position in (start, end)))

    def bank_used(self, position: int) -> int:
        """How many bank slots can be occupied when the token at `position` attends."""
        return min(self.bank, len(self.demoted(0, position)))

    def fields(self, width: int, dtype: np.dtype) -> Fields:
        """The size and type of all that one head stores. What it lacks has no elements."""
        wide, byte = precise(dtype), np.dtype(np.uint8)

        def bank(codec: str) -> tuple[tuple[int, ...], np.dtype]:
            return ((self.bank, CODECS[codec].nbytes(width)), byte) if codec else ((self.bank, width), dtype)

        return {
            "keys": ((self.pins + self.recent, width), dtype),  # the pinned tokens, then the circular buffer
            "values": ((self.pins + self.recent, width), dtype),
            "ring_attention": ((self.recent * ("attention" in self.stats),), wide),  # within this block
            "bank_keys": bank(self.key_codec),
            "bank_values": bank(self.value_codec),
            **{name: ((self.bank * (name in ("bias", "age", *self.stats)),), wide) for name in STATS},
            "probes": ((self.probes, width), wide),
            "registers": ((self.registers,), wide),
            "events": ((len(EVENTS) if self.bank else 0,), np.dtype(np.int64)),
            "ranges": ((4 * self.quantised, width), dtype),  # the centre and spread of keys, then of values
        }

    def nbytes(self, shape: LayerShape) -> int:
        """Of all the heads of `shape`."""
        sizes = self.fields(shape.width, shape.dtype).values()
        return shape.heads * sum(prod(size) * dtype.itemsize for size, dtype in sizes)
