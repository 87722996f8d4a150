"""One step of some rows. Each has its own layout, position and number of tokens, so prefill and decoding mix."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tieredkv import native
from tieredkv.memory.row import Row, repack_in_core

Array = Any  # NumPy's or PyTorch's


class Projections(NamedTuple):
    """What a layer hands over: queries, keys and values [tokens, heads, width], none of them rotated."""

    queries: Array
    keys: Array
    values: Array
    scale: float
    softcap: float = 0.0
    sink_logits: Array | None = None  # [query heads]: one more term in each softmax's denominator, as in gpt-oss


Watcher = Callable[[int, Projections], None]  # is shown each layer's number and inputs, in NumPy


class Step:
    """The rows' real tokens lie end to end. Call `finish` once every layer has taken them."""

    def __init__(self, rows: list[Row], ids: Sequence[Array], real: Sequence[Array] | None = None) -> None:
        """Each row has its `ids` [columns] on the CPU, and may have a mask that is false at padding."""
        self.rows, self._ids, self._real = rows, ids, [None] * len(rows) if real is None else real
        counts = [len(each) for each in ids] if real is None else [int(each.sum()) for each in real]
        *firsts, self.tokens = accumulate(counts, initial=0)
        # Each row's position, its first token among those of all rows, and its count.
        self.places = list(zip([row.history.length for row in rows], firsts, counts, strict=True))
        for row, own in zip(rows, ids, strict=True):
            if row.mark and len(row.mark.ids) + len(own) > row.mark.most:
                row.mark = None

    def spans_for_core(self, threads: native.Threads) -> np.ndarray | None:
        """Makes the rows ready for the C++ core to run every layer, and gives its SPANs [layers, rows].

        Returns None if some rule or mark needs PyTorch. No row may take more than its `tokens_to_repack`.
        """
        for row, (start, _, count) in zip(self.rows, self.places, strict=True):
            row.make_room(start)
            if not all(row.is_served_by_core(program, start + count) for program, _ in set(row.shards.values())):
                return None
        tapes = [row.tape_in_core(threads) for row in self.rows]
        if None in tapes:
            return None
        spans = np.zeros((len(self.rows[0].plans), len(self.rows)), native.SPAN)
        for number, (row, (start, first, count)) in enumerate(zip(self.rows, self.places, strict=True)):
            row.is_stepping = True
            row.make_room(start + count)
            if start == row.shards[0].program.repack_at:
                for layer in row.shards:
                    row.repack(layer, partial(repack_in_core, threads))
            for program, arena in set(row.shards.values()):
                own = spans[program.layers.start : program.layers.stop, number]
                own[:] = 0, arena.address, start, first, count, 0, 0, tapes[number]
                own["layer"] = program.core_handles
        return spans

    def finish(self) -> None:
        for row, ids, real in zip(self.rows, self._ids, self._real, strict=True):
            row.history = row.history.extended(ids, real, row.columns_seen)
            row.columns_seen += len(ids)
            if row.mark:
                row.mark.ids += np.asarray(ids).tolist()
                row.mark.real += [True] * len(ids) if real is None else real.tolist()
            row.is_stepping = False
