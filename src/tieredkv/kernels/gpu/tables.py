"""What the kernels need on the device besides states and inputs, and how long each is kept.

All of it is kept by stream, so memory that torch's allocator takes back is only ever reused by later work.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tieredkv.kernels.gpu.head import Part, describe
from tieredkv.kernels.gpu.pieces import Cuts, Round, schedule
from tieredkv.kernels.gpu.rotation import turn_rates
from tieredkv.state.call import Call
from tieredkv.state.rotary import Rotary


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


class Heads(NamedTuple):
    table: Tensor  # [jobs, fields], the largest banks first
    bank: int  # the largest
    heated: int  # the largest whose heat is tracked
    merged: int  # the largest that merges


@lru_cache(maxsize=512)
def heads_table(place: Place, parts: tuple[Part, ...], window: int, oldest: int) -> Heads:
    """A decode step finds the table of the step before."""
    rows = [row for part in sorted(parts, key=lambda part: -part.layout.bank) for row in describe(part, window, oldest)]
    return Heads(
        place.upload(torch.tensor(rows, dtype=torch.int64, device="cpu")),
        bank=max(part.layout.bank for part in parts),
        heated=max(part.layout.bank * part.layout.tracks_heat for part in parts),
        merged=max(part.layout.bank and part.layout.bank * part.rule.merges for part in parts),
    )


@lru_cache(maxsize=64)
def rates_table(place: Place, rotary: Rotary, lanes: int) -> Tensor:
    return place.upload(turn_rates(rotary, lanes))


class Pass:
    """What the layers of one pass share on one device. It lives as long as their `Call`."""

    def __init__(self, place: Place, call: Call) -> None:
        self.place, self.starts, self.columns = place, call.starts, place.upload(call.columns)
        self._phases: dict[int, tuple[object, Tensor]] = {}
        self._rounds: dict[tuple[Cuts, tuple[range, ...]], list[Round]] = {}
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}

    @classmethod
    def of(cls, call: Call, device: torch.device) -> "Pass":
        place = Place.of(device)
        shared: dict = call.phases
        if place not in shared:
            shared[place] = cls(place, call)
        return shared[place]

    def phases(self, phases: tuple[Tensor, Tensor]) -> Tensor:
        key = id(phases[0])  # holding `phases` keeps its id from being given to another
        if key not in self._phases:
            self._phases[key] = phases, self.place.upload(torch.stack(phases, 2))
        return self._phases[key][1]

    def rounds(self, cuts: Cuts, tokens: tuple[range, ...]) -> list[Round]:
        if (cuts, tokens) not in self._rounds:
            table, notes = schedule(cuts, self.starts, tokens)
            pieces = self.place.upload(table)
            self._rounds[cuts, tokens] = [Round(each, *note) for each, note in zip(pieces, notes, strict=True)]
        return self._rounds[cuts, tokens]

    def scratch(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """At least `size` numbers, holding anything."""
        if (name, dtype) not in self._scratch or self._scratch[name, dtype].numel() < size:
            self._scratch[name, dtype] = torch.empty(max(1, size), dtype=dtype, device=self.place.device)
        return self._scratch[name, dtype]
