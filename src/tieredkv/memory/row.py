"""One sequence: its history, its arena, and the state of a hybrid's mixers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from tieredkv import interrupts, native
from tieredkv.errors import StateError
from tieredkv.memory.arena import Allocator, Arena
from tieredkv.memory.history import History
from tieredkv.memory.layout import UNLIMITED
from tieredkv.memory.policies.base import Plan, Plans
from tieredkv.memory.program import Program, program_of
from tieredkv.memory.recurrent import Recurrent


class Shard(NamedTuple):
    """The arena of a run of layers."""

    program: Program
    arena: Arena

    @classmethod
    def empty(cls, program: Program, allocate: Allocator) -> "Shard":
        return cls(program, allocate(program.table))

    def copy_to(self, other: "Shard", layer: int) -> None:
        """`other` has the same layout, or one with more slots."""
        for source, target in zip(self.program.groups[layer], other.program.groups[layer], strict=True):
            for name, old in self.arena.fields(source).items():
                if old.shape[1]:
                    other.arena.field(target, name)[:, : old.shape[1]] = old

    def discard(self, layer: int) -> None:
        """For a layer that has moved to another arena, so that a row never takes the memory of both."""
        for group in self.program.groups[layer]:
            self.arena.discard(group)


Repacker = Callable[[Shard, Shard, int], None]  # fills a layer of the second shard from the first


def repack_in_core(threads: native.Threads, source: Shard, target: Shard, layer: int) -> None:
    old, new = source.program.core_layers[layer], target.program.core_layers[layer]
    assert old and new
    native.repack(old, source.arena.address, new, target.arena.address, source.program.repack_at, threads)


class Tape(Protocol):
    """What is kept of a row's steps since its mark: by the C++ core, or else by torch/replay.py."""

    def take_back(self, position: int) -> None:
        """Makes the row's arenas what they would be if its steps had ended at `position`."""


@dataclass(eq=False)
class Mark:
    """A place that a row can go back to, and what it has read since."""

    history: History
    columns_seen: int
    most: int  # columns that can follow it
    ids: list[int] = field(default_factory=list)
    real: list[bool] = field(default_factory=list)  # false at padding
    tape: Tape | None = None  # from the first step on


@dataclass(eq=False)
class Row:
    """It has one shard, unless its layers are on several devices, or it is `exact`, which grows a layer at a time."""

    plans: Plans
    history: History = History()
    columns_seen: int = 0  # padding included
    shards: dict[int, Shard] = field(default_factory=dict)  # by layer, from the first step on
    is_stepping: bool = False
    recurrent: Recurrent = field(default_factory=dict)  # from the first step on
    mark: Mark | None = None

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

    @property
    def tokens_in_place(self) -> int:
        """How many more tokens it can take before it moves to another arena, to grow or to repack."""
        ends = (min(program.room, program.repack_at) for program, _ in self.shards.values())
        return min(ends, default=0) - self.history.length

    def set_mark(self, columns: int) -> None:
        """Lets `take_back` undo any of the next `columns`. If it reads more than those, the mark is dropped.

        A hybrid's row cannot have a mark, since its recurrent state is known only at the end of a step.
        """
        self.mark = Mark(self.history, self.columns_seen, columns)

    def take_back(self, columns: int) -> None:
        """Makes it exactly as if it had never read its last `columns`, and drops its mark."""
        self.require_whole()
        mark = self.mark or Mark(self.history, self.columns_seen, 0)
        if not 0 <= columns <= len(mark.ids):
            raise StateError(f"this cache can take back {len(mark.ids)} of its tokens, not {columns}")
        self.mark, kept = None, len(mark.ids) - columns
        if columns and mark.tape:
            history = mark.history.extended(mark.ids[:kept], np.array(mark.real[:kept], bool), mark.columns_seen)
            with interrupts.put_off():
                self.is_stepping = True
                mark.tape.take_back(history.length)
                self.history, self.columns_seen, self.is_stepping = history, mark.columns_seen + kept, False

    def tape_in_core(self, threads: native.Threads) -> int | None:
        """The handle of its tape, 0 if it has no mark, or None if the core cannot go back to the mark."""
        if not (mark := self.mark):
            return 0
        if not mark.tape and mark.most <= self.tokens_in_place:
            heads = max(sum(len(plan.heads) for plan in layer) for layer in self.plans)
            mark.tape = native.Tape(len(self.plans), heads, threads)
        return mark.tape.handle if isinstance(mark.tape, native.Tape) else None

    def require_whole(self) -> None:
        if self.is_stepping:
            raise StateError("this cache was interrupted between two layers; start a new one or load a saved one")

    def plans_after(self, tokens: int) -> Plans:
        return tuple(tuple(plan.after(tokens) for plan in layer) for layer in self.plans)

    def copy(self) -> "Row":
        shards = self.shards_with(lambda arena: arena.copy())
        return replace(self, shards=shards, recurrent=dict(self.recurrent), mark=None)

    def shards_with(self, change: Callable[[Arena], Arena]) -> dict[int, Shard]:
        """Its shards, with `change(arena)` in place of each arena."""
        changed = {arena: change(arena) for arena in self.arenas}
        return {layer: Shard(program, changed[arena]) for layer, (program, arena) in self.shards.items()}

    def layer_alone(self, layer: int) -> "Row":
        """A copy that can take this layer's step, and no other."""
        shard = self.gathered(range(layer, layer + 1), self.shards[layer].arena.like)
        return replace(self, shards={layer: shard}, mark=None)

    def make_room(self, tokens: int, allocate: Allocator = Arena.empty) -> None:
        """Before a step after which it will have this many tokens. `allocate` makes its first arena."""
        if not self.shards:
            self.hold(Shard.empty(program_of(0, self.plans_after(self.history.length)), allocate))
        for layer in self.shards:
            program, arena = self.shards[layer]
            if program.room < tokens:
                runs = [range(each, each + 1) for each in program.layers] if program.grows else [program.layers]
                for layers in runs:
                    self._grow(layers, tokens)

    def repacked(self, program: Program) -> Program:
        """What takes over from `program` at its repack."""
        plans = self.plans_after(program.repack_at + 1)
        return program_of(program.layers.start, plans[program.layers.start : program.layers.stop])

    def is_served_by_core(self, program: Program, tokens: int) -> bool:
        """Whether the C++ core alone can take the layers of `program` on, until the row has this many tokens."""
        return program.is_served_by_core and (tokens <= program.repack_at or self.repacked(program).is_served_by_core)

    def repack(self, layer: int, repacker: Repacker) -> None:
        """Take a layer from the opening to the arena that the row keeps. Layers must come in order."""
        old = self.shards[layer]
        is_first = layer == old.program.layers.start
        new = Shard.empty(self.repacked(old.program), old.arena.like) if is_first else self.shards[layer - 1]
        repacker(old, new, layer)
        old.discard(layer)
        self.shards[layer] = new

    def gathered(self, layers: range, allocate: Allocator) -> Shard:
        """A copy of these layers in one arena."""
        new = self._empty_shard(layers, allocate, 0)
        for layer in layers:
            self.shards[layer].copy_to(new, layer)
        return new

    def _grow(self, layers: range, tokens: int) -> None:
        new = self._empty_shard(layers, self.shards[layers.start].arena.like, tokens)
        for layer in layers:
            self.shards[layer].copy_to(new, layer)
            self.shards[layer].discard(layer)
        self.hold(new)

    def _empty_shard(self, layers: range, allocate: Allocator, tokens: int) -> Shard:
        plans = tuple(self._with_room(layer, tokens) for layer in layers)
        return Shard.empty(program_of(layers.start, plans), allocate)

    def _with_room(self, layer: int, tokens: int) -> tuple[Plan, ...]:
        """The plans that the layer has now, but larger where they have no room for `tokens`."""
        pairs = zip(self.shards[layer].program.groups[layer].values(), self.plans[layer], strict=True)
        return tuple(now if tokens <= now.room else full.with_room(tokens) for now, full in pairs)

    def hold(self, shard: Shard) -> None:
        self.shards.update(dict.fromkeys(shard.program.layers, shard))
