"""A record of each change to a bank during one chunk, from which training rebuilds it as one parallel attention.

Its items are numbered: the slots as the chunk found them, the exact buffer, its tokens, and then one version of a
slot for each change. A version is a mean of two earlier items, the slot's last version and another.
"""

import numpy as np
import torch
from numba import carray
from torch import Tensor

from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.job import AGE, BIAS, Job, exact_slot, stat
from tieredkv.memory.layout import UNLIMITED, Layout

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
def note_token(job: Job, slot: int, share: float) -> None:
    """The token that was just demoted went into `slot`."""
    if job.journal:
        start, token = int(carray(pointer(job.journal), 1, np.float64)[_START]), job.position - job.ring - 1
        index = exact_slot(job, token) if token < start else job.pins + job.ring + job.block + token - start
        _note(job, slot, job.bank + index, share)


@inner
def note_slot(job: Job, slot: int, other: int, share: float) -> None:
    """The slot `other` went into `slot`. With no share, only the statistics of `slot` changed."""
    if job.journal:
        _note(job, slot, int(carray(pointer(job.journal + 8 * _HOLDERS), job.bank, np.float64)[other]), share)


@inner
def _note(job: Job, slot: int, item: int, share: float) -> None:
    table = carray(pointer(job.journal), _HOLDERS + job.bank, np.float64)
    entry = carray(pointer(job.journal + 8 * (len(table) + int(table[_COUNT]) * _FIELDS)), _FIELDS, np.float64)
    entry[0], entry[1], entry[2], entry[3] = job.position, table[_HOLDERS + slot], item, share
    entry[4], entry[5] = stat(job, BIAS)[slot], stat(job, AGE)[slot]
    table[_HOLDERS + slot] = table[_FIRST_VERSION] + table[_COUNT]
    table[_COUNT] += 1
