"""Where a pass begins and ends on the host: its padding, its positions and the model's limit on length."""

from typing import NamedTuple

import torch
from torch import Tensor

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.state.call import Call
from tieredkv.state.history import EMBEDDING


class Piece(NamedTuple):
    """Some columns of an input, on the CPU."""

    ids: Tensor
    real: Tensor | None  # false at padding

    @classmethod
    def of(cls, cache: TieredCache, tokens: Tensor, mask: Tensor | None) -> "Piece":
        """`tokens` are ids or embeddings. Refuses, before any state changes, what would pass the model's limit."""
        rows, columns = tokens.shape[:2]
        real = None if mask is None else mask[:, -columns:].cpu().bool()
        model = cache.architecture
        if cache.tokens_seen + columns > model.limit:
            lengths = [row.history.length for row in cache.memory.rows] or [0] * rows
            counts = [columns] * rows if real is None else real.sum(1).tolist()
            if max(map(sum, zip(lengths, counts, strict=False))) > model.limit:
                raise UnsupportedError(f"{model.limit_reason}, so it stops at {model.limit:,} tokens")
        # Embeddings have no ids to recognise a history by.
        return cls(tokens.cpu() if tokens.dim() == 2 else torch.full((rows, columns), EMBEDDING, device="cpu"), real)

    def columns(self, span: slice) -> "Piece":
        return Piece(self.ids[:, span], None if self.real is None else self.real[:, span])

    def begin(self, cache: TieredCache) -> Call:
        return cache.memory.begin_unpadded(*self.ids.shape) if self.real is None else cache.memory.begin(self.real)

    def positions(self, call: Call) -> Tensor:
        """Of each column, counted in its row's real tokens."""
        if self.real is None:
            return call.positions
        return (torch.tensor(call.starts, device="cpu")[:, None] + self.real.cumsum(1) - 1).clamp(min=0)
