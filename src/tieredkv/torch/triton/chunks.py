"""A row's tokens, cut where torch/reference.py cuts them. A round takes the next chunk of every row."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tieredkv.torch.triton.head import FAR, Head

CHUNK = 256  # the most tokens that attend at once where no bank needs blocks


class Chunk(NamedTuple):
    """Integers on the host, and scalars in a kernel. The host does all that needs a position of 64 bits."""

    first: Any  # among the tokens of all rows
    tokens: Any
    position: Any  # at most FAR
    offset: Any  # in its block
    cursor: Any  # where its first token goes in the circular buffer
    pin_age: Any  # what the first pinned token is rotated back by
    caps: Any  # the age cap is applied at its end
    scored: Any  # the tokens that the row's earlier chunks have demoted
    pinned: Any  # the slots that it attends to: pinned,
    recent: Any  # in the circular buffer,
    banked: Any  # and in the bank, which on the host has no limit


class Round(NamedTuple):
    chunks: Tensor  # [rows, fields]
    most: Chunk  # the greatest of each field
    folding: np.ndarray  # [rows]: whether it ends the row's block


class Cuts(NamedTuple):
    """What the heads of a layer, and most layers, have in common."""

    pins: int
    ring: int
    block: int
    pins_held_from: int
    pins_held_at: int
    first_cap: int
    cap_period: int  # 0 without a bank

    def cut(self, start: int, tokens: range) -> Iterator[Chunk]:
        first, recent = tokens.start, self.ring + self.block
        while first < tokens.stop:
            position = start + first - tokens.start
            offset, past_pins, near = position % self.block, position - self.pins, min(position, FAR.value)
            count = min(tokens.stop - first, self.block - offset if self.cap_period else CHUNK)
            count = min(count, -past_pins) if past_pins < 0 else count
            end = position + count
            yield Chunk(
                first=first,
                tokens=count,
                position=near,
                offset=offset,
                cursor=max(0, past_pins) % recent,
                pin_age=self.pins_held_at if position >= self.pins_held_from else near + self.block - 1 - offset,
                caps=bool(self.cap_period and end >= self.first_cap and (end - self.first_cap) % self.cap_period == 0),
                scored=max(0, past_pins - offset - self.ring)
                - max(0, start - start % self.block - self.ring - self.pins),
                pinned=min(position, self.pins),
                recent=min(max(0, past_pins), recent),
                banked=min(max(0, past_pins - offset - self.ring), FAR.value) if self.cap_period else 0,
            )
            first += count


def schedule(rows: tuple[tuple[Cuts, int, range] | None, ...]) -> tuple[Tensor, list[tuple[Chunk, np.ndarray]]]:
    """The chunks [rounds, rows, fields], and for each round the greatest of each field and the rows that fold."""
    idle, cuts = Chunk(*[0] * len(Chunk._fields)), next(filter(None, rows))[0]
    rounds = list(zip_longest(*(Cuts.cut(*row) if row else () for row in rows), fillvalue=idle))
    ends = np.array([[chunk.offset + chunk.tokens == cuts.block for chunk in each] for each in rounds])
    ends &= cuts.cap_period > 0
    greatest = [Chunk(*map(max, zip(*each, strict=True))) for each in rounds]
    return torch.tensor(rounds, dtype=torch.int32, device="cpu"), list(zip(greatest, ends, strict=True))


@triton.jit
def open_chunk(chunks: tl.tensor, head: Head) -> Chunk:
    at = chunks + head.row * 11
    return Chunk(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6) != 0,
        tl.load(at + 7),
        tl.load(at + 8),
        tl.load(at + 9),
        tl.minimum(tl.load(at + 10), head.bank),
    )


@triton.jit
def split_ends(chunk: Chunk, split_size: tl.tensor) -> tuple:
    """A split is at most `split_size` slots of one tier. Where those of the pins, ring, chunk and bank end."""
    pins = (chunk.pinned + split_size - 1) // split_size
    ring = pins + (chunk.recent + split_size - 1) // split_size
    own = ring + (chunk.tokens + split_size - 1) // split_size
    return pins, ring, own, own + (chunk.banked + split_size - 1) // split_size
