"""Takes tokens back where the C++ core does not: a copy of the row reads those that stay, without the weights."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from tieredkv.memory.row import Row
from tieredkv.memory.step import Projections


class Replay:
    """The tape of a row that is at its mark. `batch_of(rows, ids)` makes a Batch."""

    def __init__(self, row: Row, batch_of: Callable[[list[Row], list[range]], Any]) -> None:
        self._row = weakref.proxy(row)  # which holds this
        self._copy, self._batch_of = row.copy(), batch_of
        self._inputs: dict[int, list[list[Any]]] = defaultdict(list)  # by layer, and then by step

    def note(self, layer: int, inputs: Projections, tokens: slice) -> None:
        own = (each[tokens].detach().clone() for each in inputs[:3])
        self._inputs[layer].append([*own, *inputs[3:]])

    @torch.no_grad()
    def take_back(self, position: int) -> None:
        if kept := position - self._copy.history.length:
            batch = self._batch_of([self._copy], [range(kept)])
            for layer, steps in self._inputs.items():
                joined = (torch.cat([step[part] for step in steps])[:kept] for part in range(3))
                batch.attend(layer, Projections._make([*joined, *steps[0][3:]]))
        self._row.shards = self._copy.shards
