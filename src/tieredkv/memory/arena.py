"""One sequence's state, packed in one buffer, and the table that says where each field of each head lies in it."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any

import numpy as np

from tieredkv.checked import Count
from tieredkv.memory.formats import CODECS, FLOATS
from tieredkv.memory.layout import FREE, Layout

CACHE_LINE = 64  # bytes
FIELDS = tuple(Layout(0, 0).fields(1, np.dtype(np.float32)))
ABSENT = -1  # the offset of a field with no elements
_SIZES = ("pins", "ring", "block", "bank", "reindex", "pins_held_from", "pins_held_at")
_FORMATS = ("dtype", "key_codec", "value_codec", "exact_bytes", "key_bytes", "value_bytes")
ENTRY = np.dtype([(name, "i8") for name in (*FIELDS, "layer", "index", "width", "probe_count", *_SIZES, *_FORMATS)])


@dataclass(frozen=True)
class HeadGroup:
    """Heads of one layer that are stored alike. It may be a single head."""

    layer: Count
    heads: tuple[Count, ...]
    rule: str  # the name and version of what fills their banks
    width: Count
    layout: Layout


class Table:
    """Fields lie in order of falling alignment, so that none needs padding, and then of groups and of FIELDS."""

    def __init__(self, groups: tuple[HeadGroup, ...], dtype: np.dtype) -> None:
        self.groups, self.dtype = groups, dtype
        self.fields = [group.layout.fields(group.width, dtype) for group in groups]
        self.offsets = [dict.fromkeys(FIELDS, ABSENT) for _ in groups]  # of each group's first head
        self.nbytes = 0
        present = [(index, name) for index in range(len(groups)) for name in FIELDS if self.head_bytes(index, name)]
        for index, name in sorted(present, key=lambda field: -gcd(self._unit(*field), CACHE_LINE)):
            self.offsets[index][name] = self.nbytes
            self.nbytes += len(groups[index].heads) * self.head_bytes(index, name)

    def head_bytes(self, index: int, name: str) -> int:
        size, dtype = self.fields[index][name]
        return prod(size) * dtype.itemsize

    def _unit(self, index: int, name: str) -> int:
        """The bytes of one vector or number."""
        size, dtype = self.fields[index][name]
        return prod(size[1:]) * dtype.itemsize

    @cached_property
    def entries(self) -> list[np.ndarray]:
        """For each group, an ENTRY for each of its heads."""
        return [self._entries(index, group) for index, group in enumerate(self.groups)]

    def _entries(self, index: int, group: HeadGroup) -> np.ndarray:
        layout, own = group.layout, FLOATS[self.dtype]
        codecs = [CODECS[name].id if name else own for name in (layout.key_codec, layout.value_codec)]
        formats = own, *codecs, *(self._unit(index, name) for name in ("keys", "bank_keys", "bank_values"))
        sizes = group.width, layout.probes, *(getattr(layout, name) for name in _SIZES)
        places = [(self.offsets[index][name], self.head_bytes(index, name)) for name in FIELDS]
        rows = [
            (*(offset + rank * size for offset, size in places), group.layer, head, *sizes, *formats)
            for rank, head in enumerate(group.heads)
        ]
        return np.array(rows, ENTRY)


@dataclass(eq=False)
class Arena:
    """It holds no address, so its bytes can be copied, saved or moved as they are.

    This one is a NumPy array. torch/arena.py has the same in a tensor, on any device.
    """

    table: Table
    data: Any  # uint8 [table.nbytes]

    @staticmethod
    def empty(table: Table) -> "Arena":
        return Arena(table, zero_bytes(table.nbytes)).with_free_slots()

    def with_free_slots(self) -> "Arena":
        """Makes an arena of zero bytes an empty one."""
        for group in range(len(self.table.groups)):
            self.field(group, "bias")[...] = FREE
        return self

    def like(self, table: Table) -> "Arena":
        """An empty arena on the same device."""
        return Arena.empty(table)

    def copy(self) -> "Arena":
        data = zero_bytes(self.table.nbytes)
        data[:] = self.data
        return Arena(self.table, data)

    def in_numpy(self) -> "Arena":
        """The same bytes, which are copied only if they are on another device."""
        return self

    @property
    def address(self) -> int:
        return self.data.ctypes.data

    def field(self, group: int, name: str) -> Any:
        """A view [heads, ...]."""
        table, start = self.table, max(0, self.table.offsets[group][name])
        heads, (size, dtype) = len(table.groups[group].heads), table.fields[group][name]
        data = self.data[start : start + heads * table.head_bytes(group, name)]
        return self._viewed(data, dtype).reshape(heads, *size)

    def fields(self, group: int) -> dict[str, Any]:
        return {name: self.field(group, name) for name in FIELDS}

    def _viewed(self, data: Any, dtype: np.dtype) -> Any:
        return data.view(dtype)

    def discard(self, group: int) -> None:
        """Gives the pages of a group's bank back to the system. The group must not be read again."""
        if sys.platform == "linux":  # elsewhere they go with the whole arena
            for name in ("bank_keys", "bank_values"):
                field = self.field(group, name)
                skipped = -field.ctypes.data % mmap.PAGESIZE
                nbytes = max(0, field.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
                start = ctypes.c_void_p(field.ctypes.data + skipped)
                ctypes.CDLL(None).madvise(start, ctypes.c_size_t(nbytes), mmap.MADV_DONTNEED)


Allocator = Callable[[Table], Arena]


def zero_bytes(count: int) -> np.ndarray:
    """They start on a cache line. A page of them takes no memory until it is written to."""
    data = np.zeros(count + CACHE_LINE, np.uint8)
    return data[-data.ctypes.data % CACHE_LINE :][:count]
