"""A record of each change to a bank during one span, from which training rebuilds the span as one parallel read.

Its items are numbered: the slots as the span found them, the exact buffer, the span's tokens, and then one version of a
slot for each change. A version is a mean of two earlier items, the slot's last version and another.
"""

import numpy as np
import torch
from numba import carray
from torch import Tensor

from tieredkv.kernels.cpu.head import AGE, BIAS, JOURNAL, Head, exact_slot
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.scratch import Integers
from tieredkv.state.layout import UNLIMITED, Layout

_START, _FIRST_VERSION, _COUNT, _HOLDERS = range(4)  # then the item that each slot holds, then the versions
_FIELDS = 6


class Journal:
    def __init__(self, heads: int, layout: Layout, start: int, tokens: int) -> None:
        self._versions_at = _HOLDERS + layout.bank
        # A token makes one version. A slot that is freed makes at most three: its own and two of its survivor.
        most = tokens + 3 * (tokens + layout.bank)
        self.table = torch.zeros((heads, self._versions_at + most * _FIELDS), dtype=torch.float64, device="cpu")
        self.table[:, _START] = start
        self.table[:, _FIRST_VERSION] = layout.bank + layout.pins + layout.recent + tokens
        self.table[:, _HOLDERS : self._versions_at] = torch.arange(layout.bank, device="cpu")
        self.table[:, self._versions_at :: _FIELDS] = UNLIMITED  # no token sees a version that was never made

    @property
    def holders(self) -> Tensor:
        """[heads, slots]: the item in each slot."""
        return self.table[:, _HOLDERS : self._versions_at].long()

    @property
    def versions(self) -> tuple[Tensor, ...]:
        """Each [heads, versions]: the first position to see it, its two items, the other's share, its bias and age."""
        count = int(self.table[:, _COUNT].max())
        return self.table[:, self._versions_at :].unflatten(1, (-1, _FIELDS))[:, :count].unbind(2)


@inner
def note_token(description: Integers, head: Head, position: int, slot: int, share: float) -> None:
    """The token that was demoted just before `position` went into `slot`."""
    if description[JOURNAL]:
        start, token = int(carray(pointer(description[JOURNAL]), 1, np.float64)[_START]), position - head.ring - 1
        index = exact_slot(head, token) if token < start else head.pins + head.ring + head.block + token - start
        _note(description[JOURNAL], head, position, slot, head.stats.shape[1] + index, share)


@inner
def note_slot(description: Integers, head: Head, position: int, slot: int, other: int, share: float) -> None:
    """The slot `other` went into `slot`. With no share, only the statistics of `slot` changed."""
    if description[JOURNAL]:
        holders = carray(pointer(description[JOURNAL] + 8 * _HOLDERS), head.stats.shape[1], np.float64)
        _note(description[JOURNAL], head, position, slot, int(holders[other]), share)


@inner
def _note(address: int, head: Head, position: int, slot: int, item: int, share: float) -> None:
    size = _HOLDERS + head.stats.shape[1]
    table = carray(pointer(address), size, np.float64)
    entry = carray(pointer(address + 8 * (size + int(table[_COUNT]) * _FIELDS)), _FIELDS, np.float64)
    entry[0], entry[1], entry[2], entry[3] = position, table[_HOLDERS + slot], item, share
    entry[4], entry[5] = head.stats[BIAS, slot], head.stats[AGE, slot]
    table[_HOLDERS + slot] = table[_FIRST_VERSION] + table[_COUNT]
    table[_COUNT] += 1
