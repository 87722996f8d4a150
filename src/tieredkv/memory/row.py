"""One sequence: its history, its arena, and the state of a hybrid's mixers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tieredkv.errors import StateError
from tieredkv.memory.arena import Arena
from tieredkv.memory.history import History
from tieredkv.memory.layout import UNLIMITED
from tieredkv.memory.policies.base import Plan, Plans
from tieredkv.memory.program import Program, program_of
from tieredkv.memory.recurrent import Recurrent
from tieredkv.torch.repack import kept_slots
from tieredkv.torch.tiers import Tiers


class Shard(NamedTuple):
    """The arena of a run of layers."""

    program: Program
    arena: Arena

    @classmethod
    def empty(cls, first_layer: int, plans: Plans, device: torch.device) -> "Shard":
        program = program_of(first_layer, plans)
        return cls(program, Arena.empty(program.table, device))


@dataclass(eq=False)
class Row:
    """It has one shard, unless its layers are on several devices, or it is `exact`, which grows a layer at a time."""

    plans: Plans
    history: History = History()
    columns_seen: int = 0  # padding included
    shards: dict[int, Shard] = field(default_factory=dict)  # by layer, from the first step on
    is_stepping: bool = False
    recurrent: Recurrent = field(default_factory=dict)  # from the first step on

    @property
    def nbytes(self) -> int:
        return sum(arena.table.nbytes for arena in self.arenas) + sum(each.nbytes for each in self.recurrent.values())

    @property
    def arenas(self) -> list[Arena]:
        return list(dict.fromkeys(shard.arena for shard in self.shards.values()))

    @property
    def tokens_to_repack(self) -> int:
        """The most that a step can take if it may repack only as it begins."""
        at = (
            self.shards[0].program.repack_at
            if self.shards
            else min(plan.repack_at for each in self.plans for plan in each)
        )
        return at - self.history.length if self.history.length < at else UNLIMITED

    def require_whole(self) -> None:
        if self.is_stepping:
            raise StateError("this cache was interrupted between two layers; start a new one or load a saved one")

    def plans_after(self, tokens: int) -> Plans:
        return tuple(tuple(plan.after(tokens) for plan in layer) for layer in self.plans)

    def copy(self) -> "Row":
        copies = {arena: arena.copy() for arena in self.arenas}
        shards = {at: Shard(each.program, copies[each.arena]) for at, each in self.shards.items()}
        return replace(self, shards=shards, recurrent=dict(self.recurrent))

    def layer_alone(self, layer: int) -> "Row":
        """A copy that can take this layer's step, and no other."""
        device = self.shards[layer].arena.data.device
        return replace(self, shards={layer: self.gathered(range(layer, layer + 1), device)})

    def make_room(self, tokens: int, device: torch.device) -> None:
        """Before a step after which it will have this many tokens."""
        if not self.shards:
            self.hold(Shard.empty(0, self.plans_after(self.history.length), device))
        for layer in self.shards:
            program, arena = self.shards[layer]
            if program.room < tokens:
                runs = [range(each, each + 1) for each in program.layers] if program.grows else [program.layers]
                for layers in runs:
                    self.hold(self.gathered(layers, arena.data.device, tokens))

    def move(self, layer: int, device: torch.device, device_map: Sequence[Any]) -> None:
        """Take a layer to its device. Those that follow go along, unless `device_map` labels them otherwise."""
        program, arena = self.shards[layer]
        first, last = program.layers.start, program.layers.stop
        stop = next(
            (at for at in range(layer, min(last, len(device_map))) if device_map[at] != device_map[layer]), last
        )
        for layers in filter(None, (range(first, layer), range(layer, stop), range(stop, last))):
            self.hold(self.gathered(layers, device if layers.start == layer else arena.data.device))

    def repack(self, layer: int) -> None:
        """Take a layer from the opening to the arena that the row keeps. Layers must come in order."""
        program, arena = self.shards[layer]
        if layer > program.layers.start:
            new = self.shards[layer - 1]
        else:
            plans = self.plans_after(program.repack_at + 1)[layer : program.layers.stop]
            new = Shard.empty(layer, plans, arena.data.device)
        for (index, plan), target in zip(program.groups[layer].items(), new.program.groups[layer], strict=True):
            tiers = Tiers.unpack(arena, index, plan.shape)
            (kept_slots(plan, tiers) if plan.packed else tiers).pack(new.arena, target)
        self.shards[layer] = new

    def gathered(self, layers: range, device: torch.device, tokens: int = 0) -> Shard:
        """A copy of these layers in one arena. If they grow, it has room for `tokens`."""
        groups = [self.shards[layer].program.groups[layer] for layer in layers]
        plans = tuple(self._with_room(layer, tokens) for layer in layers)
        new = Shard.empty(layers.start, plans, device)
        for layer, old in zip(layers, groups, strict=True):
            for source, target in zip(old, new.program.groups[layer], strict=True):
                for name, tensor in self.shards[layer].arena.fields(source).items():
                    if tensor.numel():
                        new.arena.field(target, name)[:, : tensor.shape[1]] = tensor
        return new

    def _with_room(self, layer: int, tokens: int) -> tuple[Plan, ...]:
        """The plans that the layer has now, but larger where they have no room for `tokens`."""
        pairs = zip(self.shards[layer].program.groups[layer].values(), self.plans[layer], strict=True)
        return tuple(now if tokens <= now.room else full.with_room(tokens) for now, full in pairs)

    def hold(self, shard: Shard) -> None:
        self.shards.update(dict.fromkeys(shard.program.layers, shard))
