"""The shape of a model's layer, and how its memory is divided."""

from dataclasses import dataclass
from math import prod

import torch

from tieredkv.state.quantise import packed_bytes
from tieredkv.state.rotary import Rotary

UNLIMITED = 1 << 40
AGE_ROUNDING = 0.49  # not a half, at which the mean of two whole ages would be a tie
SLOT_STATS = ("bias", "age", "heat", "count")
EVENTS = ("births", "merges", "nerode_merges", "deaths", "refusals")


@dataclass(frozen=True)
class LayerShape:
    """What the memory needs to know about one attention layer."""

    heads: int  # KV heads
    group: int  # queries for each KV head
    width: int
    dtype: torch.dtype
    rotary: Rotary
    trained_length: int
    window: int = UNLIMITED  # the model's own sliding window

    @property
    def token_bytes(self) -> int:
        """What one token takes in this layer of the ordinary cache."""
        return 2 * self.heads * self.width * self.dtype.itemsize

    @property
    def precise_dtype(self) -> torch.dtype:
        """The type of scores, biases and statistics."""
        return torch.promote_types(self.dtype, torch.float32)


def whole_age(age: torch.Tensor) -> torch.Tensor:
    return (age + AGE_ROUNDING).floor()


@dataclass(frozen=True)
class Layout:
    """The slots of one head, and the bookkeeping that its policy asks for."""

    pins: int
    ring: int
    block: int = 1
    bank: int = 0
    slot_stats: int = 0  # how many of SLOT_STATS a bank slot stores
    probes: int = 0  # vectors that describe recent queries
    registers: int = 0  # numbers for the policy's own use
    novelty: bool = False  # a slot's heat is its novelty, which no read adds to
    key_bits: int = 0  # of a number in the bank; 0 is the model's own type
    value_bits: int = 0
    # Keys are stored unturned. A read turns them, and its queries, as if their block ended at position 0.
    reindex: bool = False
    pins_held_from: int = UNLIMITED  # if so, from this position on the pinned tokens are seen...
    pins_held_at: int = 0  # ...as from this one

    @property
    def recent(self) -> int:
        """The ring and the open block, which share one circular buffer."""
        return self.ring + self.block

    @property
    def grows(self) -> bool:
        return self.ring >= UNLIMITED

    @property
    def tracks_heat(self) -> bool:
        return "heat" in SLOT_STATS[: self.slot_stats] and not self.novelty

    @property
    def quantised(self) -> bool:
        return self.key_bits > 0

    def oldest(self, shape: LayerShape) -> int:
        """The greatest age that a key is turned by: the trained length, seen from the end of a block."""
        return shape.trained_length + self.block - 2

    def bank_used(self, position: int) -> int:
        """How many bank slots can be occupied when the token at `position` is read."""
        return min(self.bank, max(0, position - position % self.block - self.ring - self.pins))

    def tensors(self, shape: LayerShape) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The size and type of each tensor of an empty state."""
        heads, width, precise = shape.heads, shape.width, shape.precise_dtype
        exact = 0 if self.grows else self.pins + self.recent

        def bank(bits: int) -> tuple[tuple[int, ...], torch.dtype]:
            stored, dtype = (packed_bytes(width, bits), torch.uint8) if bits else (width, shape.dtype)
            return (heads, self.bank, stored), dtype

        return {
            "keys": ((heads, exact, width), shape.dtype),
            "values": ((heads, exact, width), shape.dtype),
            "heat": ((heads, self.recent * self.tracks_heat), precise),
            "bank_keys": bank(self.key_bits),
            "bank_values": bank(self.value_bits),
            "bank_stats": ((heads, self.slot_stats, self.bank), precise),
            "probes": ((heads, self.probes, width), precise),
            "registers": ((heads, self.registers), precise),
            "events": ((heads, len(EVENTS) if self.bank else 0), torch.int64),
            "ranges": ((heads, 4 * self.quantised, width), shape.dtype),
        }

    def nbytes(self, shape: LayerShape) -> int:
        return sum(prod(size) * dtype.itemsize for size, dtype in self.tensors(shape).values())
