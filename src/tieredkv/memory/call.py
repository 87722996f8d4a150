"""One pass of some tokens through every layer."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Projections(NamedTuple):
    """What a layer hands over: queries, keys and values [rows, heads, columns, width], none of them turned."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    softcap: float = 0.0


@dataclass
class Call:
    """Which columns hold real tokens, and where each row stands. It lives on the CPU."""

    starts: list[int]  # each row's position before the call
    counts: list[int]  # its real tokens in the call
    columns: Tensor  # [rows, columns]: the real columns of each row first, in order
    phases: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # shared by layers with one plan

    @classmethod
    def of(cls, starts: list[int], real: Tensor) -> "Call":
        """`real` [rows, columns] is false at padding."""
        return cls(starts, real.sum(1).tolist(), (~real).argsort(dim=1, stable=True))

    @property
    def positions(self) -> Tensor:
        """The position of each entry of `columns`."""
        return torch.tensor(self.starts, device="cpu")[:, None] + torch.arange(self.columns.shape[1], device="cpu")
