"""The table that describes an arena: each head's capacity and formats, and where its fields lie."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

import numpy as np
import torch

from tieredkv.checked import Count
from tieredkv.memory.codecs import CODECS, FLOATS
from tieredkv.memory.layout import Layout

FIELDS = tuple(Layout(0, 0).fields(1, torch.float32))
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

    def __init__(self, groups: tuple[HeadGroup, ...], dtype: torch.dtype) -> None:
        self.groups, self.dtype = groups, dtype
        self.fields = [group.layout.fields(group.width, dtype) for group in groups]
        self.offsets = [dict.fromkeys(FIELDS, ABSENT) for _ in groups]  # of each group's first head
        self.nbytes = 0
        present = [(index, name) for index in range(len(groups)) for name in FIELDS if self.head_bytes(index, name)]
        for index, name in sorted(present, key=lambda field: -gcd(self._unit(*field), 64)):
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
