"""What the kernels need on the device besides states and inputs, and how long each is kept.

All of it is kept by stream, so memory that torch's allocator takes back is only ever reused by later work.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tieredkv.kernels.gpu.chunks import Cuts, Round, schedule
from tieredkv.kernels.gpu.rotation import rotation_rates
from tieredkv.kernels.gpu.variant import Variant
from tieredkv.state.layout import LayerShape
from tieredkv.state.rotary import Rotary


class Heads:
    """A layer's HEAD records, by the variant of the kernels that each needs."""

    def __init__(self, shape: LayerShape, records: np.ndarray) -> None:
        heads, by_variant = (
            [dict(zip(records.dtype.names or (), each, strict=True)) for each in records.tolist()],
            defaultdict(list),
        )
        for index, head in enumerate(heads):
            by_variant[Variant.of(head), shape.rotary].append(index)
        self.records = {variant: records[indices] for variant, indices in by_variant.items()}
        self.dtype, self.cuts = shape.dtype, Cuts(*(heads[0][name] for name in Cuts._fields))


class Place(NamedTuple):
    device: torch.device
    stream: int

    @classmethod
    def of(cls, device: torch.device) -> "Place":
        return cls(device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0)

    def upload(self, table: Tensor) -> Tensor:
        """The host does not wait. Torch keeps pinned memory from reuse until a copy from it has ended."""
        table = table.contiguous()
        return table.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else table


class Jobs(NamedTuple):
    table: Tensor  # [jobs, columns], the largest banks first
    bank: int  # the largest
    tracked: int  # the largest that tracks attention
    merged: int  # the largest that merges


@lru_cache(maxsize=512)
def jobs_table(place: Place, kind: tuple[Variant, Rotary], rows: tuple[tuple[Heads, int, int], ...]) -> Jobs:
    """Each row has its heads, its arena's address and its number. A decode step finds the table of the step before."""
    records = np.concatenate([heads.records[kind] for heads, _, _ in rows])
    own = np.array([row for heads, *row in rows for _ in heads.records[kind]], np.int64)
    table, bank = np.hstack([records.view(np.int64).reshape(len(records), -1), own]), records["bank"]
    largest = (int(each.max()) for each in (bank, bank * (records["attention"] >= 0), bank * records["merges"]))
    return Jobs(place.upload(torch.from_numpy(table[np.argsort(-bank, kind="stable")])), *largest)


@lru_cache(maxsize=64)
def rates_table(place: Place, rotary: Rotary, lanes: int) -> Tensor:
    return place.upload(rotation_rates(rotary, lanes))


class Shared:
    """What the layers of one step share on one device."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._schedules: dict[tuple, tuple[Tensor, list[Round]]] = {}
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}

    def scheduled(self, rows: tuple[tuple[Cuts, int, range] | None, ...]) -> tuple[Tensor, list[Round]]:
        """The table of spans that `stage` takes, and the rounds."""
        if rows not in self._schedules:
            table, notes = schedule(rows)
            spans = [(row[1], row[2].start, len(row[2])) if row else (0, 0, 0) for row in rows]
            rounds = [Round(each, *note) for each, note in zip(self.place.upload(table), notes, strict=True)]
            self._schedules[rows] = self.place.upload(torch.tensor(spans, device="cpu")), rounds
        return self._schedules[rows]

    def scratch(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """At least `size` numbers, holding anything."""
        if (name, dtype) not in self._scratch or self._scratch[name, dtype].numel() < size:
            self._scratch[name, dtype] = torch.empty(max(1, size), dtype=dtype, device=self.place.device)
        return self._scratch[name, dtype]
