"""A row's tokens, cut where engine/reference.py cuts them. A round takes the next piece of every row."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tieredkv.kernels.gpu.head import FAR, Head
from tieredkv.state.layout import Layout

SPAN = 256  # the most tokens read at once where no bank needs blocks


class Piece(NamedTuple):
    """Integers on the host, and scalars in a kernel. The host does all that needs a position of 64 bits."""

    first: Any  # among the row's real tokens in the call
    tokens: Any
    position: Any  # at most FAR
    offset: Any  # in its block
    cursor: Any  # where its first token goes in the circular buffer
    pin_age: Any  # what the first pinned token is turned back by
    caps: Any  # the age cap is applied at its end
    pinned: Any  # the slots that it reads: pinned,
    recent: Any  # in the circular buffer,
    banked: Any  # and in the bank, which on the host has no limit


class Round(NamedTuple):
    pieces: Tensor  # [rows, fields]
    most: Piece  # the greatest of each field
    folds: bool


class Cuts(NamedTuple):
    """What the parts of a layer, and most layers, have in common."""

    pins: int
    ring: int
    block: int
    pins_held_from: int
    pins_held_at: int
    turns: tuple[int, int] | None  # the age cap's first turn and its period, if there is a bank

    @classmethod
    def of(cls, rule: Any, layout: Layout) -> "Cuts":
        turns = (rule.first_turn, rule.turn_period) if layout.bank else None
        return cls(layout.pins, layout.ring, layout.block, layout.pins_held_from, layout.pins_held_at, turns)

    def cut(self, start: int, tokens: range) -> Iterator[Piece]:
        first, recent = tokens.start, self.ring + self.block
        while first < tokens.stop:
            position = start + first
            offset, past_pins, near = position % self.block, position - self.pins, min(position, FAR)
            count = min(tokens.stop - first, self.block - offset if self.turns else SPAN)
            count = min(count, -past_pins) if past_pins < 0 else count
            end = position + count
            yield Piece(
                first=first,
                tokens=count,
                position=near,
                offset=offset,
                cursor=max(0, past_pins) % recent,
                pin_age=self.pins_held_at if position >= self.pins_held_from else near + self.block - 1 - offset,
                caps=bool(self.turns and end >= self.turns[0] and (end - self.turns[0]) % self.turns[1] == 0),
                pinned=min(position, self.pins),
                recent=min(max(0, past_pins), recent),
                banked=min(max(0, past_pins - offset - self.ring), FAR) if self.turns else 0,
            )
            first += count


def schedule(cuts: Cuts, starts: list[int], tokens: tuple[range, ...]) -> tuple[Tensor, list[tuple[Piece, bool]]]:
    """The pieces [rounds, rows, fields], and for each round the greatest of each field and whether a block ends."""
    idle = Piece(*[0] * len(Piece._fields))
    rounds = list(zip_longest(*map(cuts.cut, starts, tokens), fillvalue=idle))
    ends = [bool(cuts.turns) and any(piece.offset + piece.tokens == cuts.block for piece in each) for each in rounds]
    greatest = [Piece(*map(max, zip(*each, strict=True))) for each in rounds]
    return torch.tensor(rounds, dtype=torch.int32, device="cpu"), list(zip(greatest, ends, strict=True))


@triton.jit
def open_piece(pieces: tl.tensor, head: Head) -> Piece:
    at = pieces + head.row * 10
    return Piece(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6) != 0,
        tl.load(at + 7),
        tl.load(at + 8),
        tl.minimum(tl.load(at + 9), head.bank),
    )


@triton.jit
def split_ends(piece: Piece, chunk: tl.tensor) -> tuple:
    """A split is at most `chunk` slots of one tier. Where those of the pins, ring, piece and bank end."""
    pins = (piece.pinned + chunk - 1) // chunk
    ring = pins + (piece.recent + chunk - 1) // chunk
    own = ring + (piece.tokens + chunk - 1) // chunk
    return pins, ring, own, own + (piece.banked + chunk - 1) // chunk
