"""Slots and tokens as policies see them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tieredkv.memory.layout import FREE, Layout


@dataclass(frozen=True)
class Slots:
    """Keys and values are [heads, slots, width]; the rest are [heads, slots]."""

    keys: Tensor
    values: Tensor
    bias: Tensor  # added to the logit
    age: Tensor  # positions back from the next token
    attention: Tensor  # received recently
    count: Tensor  # tokens held, decayed
    score: Tensor  # what `score_tokens` gave it, faded

    def __len__(self) -> int:
        return self.bias.shape[1]

    @property
    def heat(self) -> Tensor:
        """Another name for `attention`, which the manual gives."""
        return self.attention

    @property
    def occupied(self) -> Tensor:
        return self.bias > FREE / 2

    def map(self, change: Callable[[Tensor], Tensor]) -> "Slots":
        return Slots(**{name: change(tensor) for name, tensor in vars(self).items()})

    def first(self, count: int) -> "Slots":
        return self.map(lambda tensor: tensor[:, :count])

    def after(self, count: int) -> "Slots":
        return self.map(lambda tensor: tensor[:, count:])

    def take(self, index: Tensor) -> "Slots":
        """The slots at `index` [heads, n]."""
        return self.map(lambda tensor: take(tensor, index))

    def join(self, other: "Slots") -> "Slots":
        return Slots(**{name: torch.cat([mine, getattr(other, name)], 1) for name, mine in vars(self).items()})

    def free(self, which: Tensor) -> "Slots":
        """These slots, with those marked in `which` [heads, slots] emptied."""
        zeroed = {name: getattr(self, name).masked_fill(which, 0) for name in ("attention", "count", "score")}
        return replace(self, bias=self.bias.masked_fill(which, FREE), **zeroed)


def take(tensor: Tensor, index: Tensor) -> Tensor:
    """Pick `index` [heads, n] along the slots of `tensor` [heads, slots, ...]."""
    return tensor[torch.arange(len(index), device=index.device)[:, None], index]


@dataclass(frozen=True)
class Tokens:
    """Whole blocks of one row's tokens, as they leave the ring. The heads may be those of several layers."""

    keys: Tensor  # [heads, tokens, width], unrotated
    values: Tensor
    positions: range
    layers: Tensor  # [heads]: each one's layer,
    heads: Tensor  # and its number there
    registers: Tensor  # [heads, register_count]: what is written here is kept for the next call. They start at 0
    layout: Layout
