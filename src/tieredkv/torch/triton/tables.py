"""What the kernels need on the device besides states and inputs, and how long each is kept.

All of it is kept by stream, so memory that torch's allocator takes back is only ever reused by later work.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tieredkv.memory.layout import LayerShape, Rotary
from tieredkv.torch.arena import torch_dtype
from tieredkv.torch.triton.chunks import Cuts, Round, schedule
from tieredkv.torch.triton.head import COLUMNS
from tieredkv.torch.triton.rotation import rotation_rates
from tieredkv.torch.triton.variant import Variant

Kind = tuple[Variant, Rotary]  # heads of one kind share their launches
_BANK, _ATTENTION, _MERGES, _ROW = map(COLUMNS.value.index, ("bank", "attention", "merges", "row"))


class Heads:
    """A layer's HEAD records, by the variant of the kernels that each needs."""

    def __init__(self, shape: LayerShape, records: np.ndarray) -> None:
        heads, by_variant = (
            [dict(zip(records.dtype.names or (), each, strict=True)) for each in records.tolist()],
            defaultdict(list),
        )
        for index, head in enumerate(heads):
            by_variant[Variant.of(head), shape.rotary].append(index)
        words = records.view(np.int64).reshape(len(records), -1)  # NumPy is slow to join arrays that have fields
        self.records = {kind: words[indices] for kind, indices in by_variant.items()}
        self.last_jobs: dict[tuple[Place, Kind], tuple[tuple, Jobs]] = {}
        self.dtype, self.cuts = torch_dtype(shape.dtype), Cuts(*(heads[0][name] for name in Cuts._fields))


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
    on_host: np.ndarray  # the same
    bank: int  # the largest
    tracked: int  # the largest that tracks attention

    @classmethod
    def of(cls, place: Place, table: np.ndarray) -> "Jobs":
        tracked = table[:, _BANK] * (table[:, _ATTENTION] >= 0)
        return cls(place.upload(torch.from_numpy(table)), table, int(table[0, _BANK]), int(tracked.max()))

    def of_rows(self, place: Place, is_wanted: np.ndarray) -> "Jobs":
        return Jobs.of(place, self.on_host[is_wanted[self.on_host[:, _ROW]]])

    def banks_from(self, first: int) -> tuple[int, int]:
        """The largest bank among the jobs from `first` on, and the largest that merges."""
        banks = self.on_host[first:, _BANK]
        return int(banks[0]), int((banks * self.on_host[first:, _MERGES]).max())


def jobs_table(place: Place, kind: Kind, heads: tuple[Heads | None, ...], addresses: tuple[int, ...]) -> Jobs:
    """Each row has its heads, if some are of this kind, and its arena's address.

    A decode step finds the table of the step before. No older one is kept: a server's rows seldom come round again.
    """
    kept = next(filter(None, heads)).last_jobs
    key, jobs = kept.get((place, kind), (None, None))
    if jobs is None or key != (heads, addresses):
        records = {each: each.records[kind] for each in set(heads) if each}
        rows = [row for row, each in enumerate(heads) if each]
        parts = [records[each] for each in heads if each]
        own = np.array([[addresses[row] for row in rows], rows], np.int64).T.repeat(list(map(len, parts)), 0)
        table = np.hstack([np.concatenate(parts), own])
        jobs = Jobs.of(place, table[np.argsort(-table[:, _BANK], kind="stable")])
        kept[place, kind] = (heads, addresses), jobs
    return jobs


@lru_cache(maxsize=64)
def rates_table(place: Place, rotary: Rotary, lanes: int) -> Tensor:
    return place.upload(rotation_rates(rotary, lanes))


class Shared:
    """What the layers of one step share on one device."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._schedules: dict[tuple, tuple[Tensor, list[Round]]] = {}
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}

    def scheduled(
        self,
        cuts: tuple[Cuts | None, ...],
        positions: tuple[int, ...],
        firsts: tuple[int, ...],
        counts: tuple[int, ...],
    ) -> tuple[Tensor, list[Round]]:
        """The table of spans that `stage` takes, and the rounds. A row with no `cuts` rests."""
        if not (found := self._schedules.get(key := (cuts, positions, firsts, counts))):
            rows = tuple(
                each and (each, at, range(first, first + count)) for each, at, first, count in zip(*key, strict=True)
            )
            table, notes = schedule(rows)
            spans = [(row[1], row[2].start, len(row[2])) if row else (0, 0, 0) for row in rows]
            rounds = [Round(each, *note) for each, note in zip(self.place.upload(table), notes, strict=True)]
            found = self._schedules[key] = self.place.upload(torch.tensor(spans, device="cpu")), rounds
        return found

    def scratch(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """At least `size` numbers, holding anything."""
        if (name, dtype) not in self._scratch or self._scratch[name, dtype].numel() < size:
            self._scratch[name, dtype] = torch.empty(max(1, size), dtype=dtype, device=self.place.device)
        return self._scratch[name, dtype]
