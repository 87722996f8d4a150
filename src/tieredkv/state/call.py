"""One pass of some tokens through every layer."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tieredkv.state.layout import LayerShape, Layout
from tieredkv.state.state import State


class Projections(NamedTuple):
    """What a layer hands over: queries, keys and values [rows, heads, columns, width], none of them turned."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    softcap: float = 0.0

    @property
    def form(self) -> tuple[Any, ...]:
        """All about them but their values."""
        return *[(each.shape, each.stride(), each.dtype, each.is_cpu) for each in self[:3]], self.scale, self.softcap


class Span(NamedTuple):
    """Some of a call's tokens, for one row and one part of a layer."""

    rule: Any
    shape: LayerShape
    layout: Layout
    heads: tuple[int, ...]
    state: State
    row: int
    tokens: range  # among the row's real tokens in the call
    journal: Tensor | None = None  # where to record the changes to each head's bank, for training


@dataclass
class Call:
    """Which columns hold real tokens, and where each row stands. It lives on the CPU."""

    starts: list[int]  # each row's position before the call
    counts: list[int]  # its real tokens in the call
    columns: Tensor  # [rows, columns]: the real columns of each row first, in order
    phases: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)  # shared by layers that turn alike

    @classmethod
    def of(cls, starts: list[int], real: Tensor) -> "Call":
        """`real` [rows, columns] is false at padding."""
        return cls(starts, real.sum(1).tolist(), (~real).contiguous().argsort(dim=1, stable=True))

    @classmethod
    def unpadded(cls, starts: list[int], columns: int) -> "Call":
        return cls(starts, [columns] * len(starts), torch.arange(columns, device="cpu").repeat(len(starts), 1))

    @property
    def is_padded(self) -> bool:
        return min(self.counts) < self.columns.shape[1]

    @cached_property
    def positions(self) -> Tensor:
        """The position of each entry of `columns`."""
        return torch.tensor(self.starts, device="cpu")[:, None] + torch.arange(self.columns.shape[1], device="cpu")
