"""A group of heads unpacked from its arena, as the reference and the policies work on it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.memory.arena import Arena
from tieredkv.memory.layout import EVENTS, STATS, LayerShape, Layout
from tieredkv.torch.arena import TensorArena, torch_dtype
from tieredkv.torch.codecs import CODECS
from tieredkv.torch.rotary import rotate_by, whole_age
from tieredkv.torch.slots import Slots

_AS_STORED = ("keys", "values", "ring_attention", "probes", "registers", "ranges")


@dataclass
class Tiers:
    """In at least float32. Its numbers are replaced, never written to, so gradients can flow."""

    layer: int
    shape: LayerShape
    layout: Layout
    bank: Slots
    events: Tensor
    keys: Tensor
    values: Tensor
    ring_attention: Tensor
    probes: Tensor
    registers: Tensor
    ranges: Tensor

    @classmethod
    def unpack(cls, arena: Arena, group: int, shape: LayerShape) -> "Tiers":
        stored, layout = TensorArena.of(arena).fields(group), arena.table.groups[group].layout
        copies = {name: stored[name].to(torch_dtype(shape.precise_dtype), copy=True) for name in _AS_STORED}
        stats = {name: F.pad(stored[name], (0, layout.bank - stored[name].shape[1])).clone() for name in STATS}
        bank = Slots(stored["bank_keys"], stored["bank_values"], **stats)
        tiers = cls(arena.table.groups[group].layer, shape, layout, bank, stored["events"].clone(), **copies)
        keys, values = tiers._decoded([bank.keys, bank.values])
        tiers.bank = replace(bank, keys=keys, values=values)
        return tiers

    @torch.no_grad()
    def pack(self, arena: Arena, group: int) -> None:
        """If the bank is shorter than the arena's, its last slot fills the rest."""
        keys, values = self._encoded()
        mine = vars(self.bank) | vars(self) | {"bank_keys": keys, "bank_values": values}
        for name, stored in TensorArena.of(arena).fields(group).items():
            if stored.numel():
                count = mine[name].shape[1]
                stored[:, :count], stored[:, count:] = mine[name], mine[name][:, -1:]

    def rotate_by_age(self, keys: Tensor, age: Tensor, direction: int = 1) -> Tensor:
        """Unrotated keys as an unrotated query sees them at `age`, rounded and clamped. `direction` -1 undoes it."""
        return rotate_by(
            self.shape.rotary, keys, -direction * whole_age(age).clamp(max=self.layout.max_age(self.shape))
        )

    def rounded(self, vectors: Tensor) -> Tensor:
        """`vectors` as they would come back from storage, so that results do not depend on where steps end."""
        return vectors.to(torch_dtype(self.shape.dtype)).to(vectors.dtype)

    def round_bank(self) -> None:
        """Gradients pass straight through."""
        (keys, values), bank = self._decoded(self._encoded()), self.bank
        if torch.is_grad_enabled():
            keys, values = keys + (bank.keys - bank.keys.detach()), values + (bank.values - bank.values.detach())
        self.bank = replace(bank, keys=keys, values=values)

    def record(self, event: str, times: Tensor | int) -> None:
        """Count one of EVENTS, `times` [heads] times."""
        self.events[:, EVENTS.index(event)] += times

    def _formats(self) -> list[tuple[str, Tensor]]:
        return [(self.layout.key_codec, self.ranges[:, :2]), (self.layout.value_codec, self.ranges[:, 2:])]

    def _encoded(self) -> list[Tensor]:
        pairs = zip((self.bank.keys.detach(), self.bank.values.detach()), self._formats(), strict=True)
        return [
            CODECS[name].encode(each, ranges) if name else each.to(torch_dtype(self.shape.dtype))
            for each, (name, ranges) in pairs
        ]

    def _decoded(self, stored: list[Tensor]) -> list[Tensor]:
        pairs, precise = zip(stored, self._formats(), strict=True), torch_dtype(self.shape.precise_dtype)
        return [CODECS[name].decode(x, ranges) if name else x.to(precise, copy=True) for x, (name, ranges) in pairs]


def exact_slots(layout: Layout, positions: Tensor) -> Tensor:
    """Where the tokens at these positions lie, among the pinned ones and the circular buffer."""
    return torch.where(positions < layout.pins, positions, layout.pins + (positions - layout.pins) % layout.recent)
