"""From transformers' padded batches to the memory's ragged rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from tieredkv.errors import UnsupportedError
from tieredkv.memory.history import EMBEDDING
from tieredkv.memory.step import Projections
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.torch import recurrent
from tieredkv.torch.batch import Batch


class Columns(NamedTuple):
    """Some columns of an input, on the CPU."""

    ids: Tensor  # [rows, columns]
    real: Tensor | None  # false at padding
    lengths: list[int] | None  # of the rows, if they are packed into one

    @classmethod
    def of(cls, cache: TieredCache, tokens: Tensor, mask: Tensor | None, lengths: list[int] | None = None) -> "Columns":
        """`tokens` are ids or embeddings. Refuses, before any state changes, what would pass the model's limit."""
        rows, columns = tokens.shape[:2]
        real, model = None if mask is None else mask[:, -columns:].cpu().bool(), cache.architecture
        if cache.tokens_seen + columns > model.limit:
            counts = lengths or ([columns] * rows if real is None else real.sum(1).tolist())
            starts = [row.history.length for row in cache.memory.rows] or [0] * rows
            if max(map(sum, zip(starts, counts, strict=False))) > model.limit:
                raise UnsupportedError(f"{model.limit_reason}, so it stops at {model.limit:,} tokens")
        # Embeddings have no ids to recognise a history by. A compiled graph may reuse the buffer of its ids.
        ids = tokens.to("cpu", copy=True) if tokens.dim() == 2 else torch.full((rows, columns), EMBEDDING, device="cpu")
        return cls(ids, real, lengths)

    def within(self, span: slice) -> "Columns":
        return self._replace(ids=self.ids[:, span], real=None if self.real is None else self.real[:, span])


class Step:
    """What the model hands on to each layer's attention, and to a hybrid's mixers."""

    def __init__(self, cache: TieredCache, columns: Columns) -> None:
        ids, real, lengths = self.columns = columns
        self.batch = Batch.of(
            cache.memory, ids[0].split(lengths) if lengths else ids.unbind(), None if real is None else real.unbind()
        )
        self.is_padded = self.batch.tokens < ids.numel()
        self._places = real.flatten().nonzero()[:, 0] if real is not None and self.is_padded else None
        self.mixers, self._mixers_done = cache.architecture.mixers, 0
        self._attention_layers = cache.architecture.attention_layers

    def finish(self) -> None:
        if self._mixers_done != len(self.mixers):
            raise UnsupportedError(f"only {self._mixers_done} of the model's {len(self.mixers)} mixers used the cache")
        self.batch.finish()

    def mix(self, number: int, mix: recurrent.Mix, inputs: Tensor) -> Tensor:
        """[rows, columns, hidden] -> the same, with zeros at padding, which the mixer never sees."""
        if number != self._mixers_done or inputs.shape[:2] != self.columns.ids.shape:
            raise UnsupportedError(f"mixer {number} does not run once, in its order, on the step's tokens")
        self._mixers_done += 1
        flat = inputs.flatten(0, 1)
        if self._places is None:
            return recurrent.step(self.batch, self.mixers[number], mix, flat).view(inputs.shape)
        places = self._places.to(inputs.device)
        out = recurrent.step(self.batch, self.mixers[number], mix, flat[places])
        return out.new_zeros(flat.shape).index_copy(0, places, out).view(inputs.shape)

    def positions(self) -> Tensor:
        """Of each column, counted in its row's real tokens."""
        (ids, real, lengths), starts = self.columns, [row.history.length for row in self.batch.rows]
        if lengths:
            return torch.cat([torch.arange(at, at + n, device="cpu") for at, n in zip(starts, lengths, strict=True)])[
                None
            ]
        counted = (torch.ones_like(ids) if real is None else real).cumsum(1)
        return (torch.tensor(starts, device="cpu")[:, None] + counted - 1).clamp(min=0)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        softcap: float,
        sink_logits: Tensor | None,
    ) -> Tensor:
        """[rows, heads, columns, width] -> [rows, columns, heads, width], with zeros at padding."""
        layer = self._attention_layers.index(layer)  # the memory counts those that attend, and no others
        rows, heads, columns, width = queries.shape
        flat = [
            each[0].transpose(0, 1) if rows == 1 else each.transpose(1, 2).flatten(0, 1)
            for each in (queries, keys, values)
        ]
        scoring = scale, softcap, sink_logits
        if self._places is None:
            out = self.batch.attend(layer, Projections._make([*flat, *scoring]))
        else:
            places = self._places = self._places.to(queries.device)
            out = self.batch.attend(layer, Projections._make([*(each[places] for each in flat), *scoring]))
            out = out.new_zeros(rows * columns, heads, width).index_copy(0, places, out)
        return out.view(rows, columns, heads, width)
