"""What a saved state holds, from the file alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tieredkv.errors import InputError, SpecError, StateError
from tieredkv.memory import files, spec
from tieredkv.memory.arena import Arena
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.kmeans import KMeans
from tieredkv.memory.rules import EPOCH
from tieredkv.torch.slots import FREE

FATES = ("exact", "folded", "faded")
ROUNDING = 1e-3  # in the log of a mass


@dataclass(frozen=True)
class Head:
    layer: int
    index: int
    kind: str  # "retrieves", "merges", "evicts" or "window"
    nbytes: int
    pinned: int
    recent: int
    capacity: int  # of the bank
    bits: str
    ages: Tensor  # of each occupied slot
    weights: Tensor  # what its attention is multiplied by: about as many tokens as it stands for, less the leak
    is_single: Tensor  # it holds one token
    horizon: float  # the age past which pooled text has faded; 0 if nothing is pooled

    def fates(self, edges: Tensor, cap: float) -> Tensor:
        """[stretches, FATES]: the share of each in the text between two `edges`, the last of which is its end."""
        length = int(edges[-1])

        def within(start: float, stop: float) -> Tensor:
            return edges.clamp(start, max(start, stop)).diff()

        single = self.ages[self.is_single].double()
        exact = within(0, self.pinned) + within(length - self.recent, length)
        exact += torch.histogram((length - single[single < cap]).clamp(0, length), edges).hist
        # A slot that is held at the age cap no longer knows its place.
        older = within(self.pinned, length - cap)
        exact = torch.minimum(exact + older * (single >= cap).sum() / older.sum().clamp(min=1), edges.diff())
        folded = torch.minimum(edges.diff() - exact, within(length - self.horizon, length))
        return torch.stack([exact, folded, edges.diff() - exact - folded], 1) / edges.diff()[:, None]


@dataclass(frozen=True)
class Inspection:
    header: files.Header
    length: int  # tokens that the row has read
    age_cap: float  # infinite unless it has come into force
    heads: list[Head]
    recurrent_bytes: int = 0  # of a hybrid's other layers

    def edges(self, stretches: int) -> Tensor:
        return torch.linspace(0, self.length, 1 + min(stretches, self.length), dtype=torch.float64).round()

    def fates(self, stretches: int) -> Tensor:
        """[heads, stretches, FATES]."""
        return torch.stack([head.fates(self.edges(stretches), self.age_cap) for head in self.heads])


def inspect(path: files.FilePath, row: int = 0) -> Inspection:
    header, arenas = files.read(path)
    if header.rows and not 0 <= row < len(header.rows):
        raise InputError(f"{path} has rows from 0 to {len(header.rows) - 1}, and no row {row}")
    if not header.rows or not header.rows[row]["length"]:
        raise InputError(f"{path} has read nothing yet" + f" in row {row}" * (len(header.rows) > 1))
    try:
        policy = spec.parse(header.spec)
    except SpecError as error:
        raise StateError(f"{path} cannot be opened: {error}") from error
    length, trained = header.rows[row]["length"], header.trained_length or math.inf
    cap = trained // 2 if isinstance(policy, BudgetedPolicy) and length >= trained else math.inf
    groups = range(len(arenas[row].table.groups))
    heads = [head for group in groups for head in _heads(arenas[row], group, policy, length, cap)]
    recurrent = sum(each.nbytes for each in header.recurrent[row].values()) if header.recurrent else 0
    return Inspection(header, length, cap, sorted(heads, key=lambda head: (head.layer, head.index)), recurrent)


def _heads(arena: Arena, index: int, policy: Policy, length: int, cap: float) -> Iterator[Head]:
    group, stored = arena.table.groups[index], arena.fields(index)
    layout, pinned = group.layout, min(group.layout.pins, length)
    merges = "count" in layout.stats or not layout.stats
    kind = "retrieves" if "score" in layout.stats else "merges" if merges else "evicts"
    bits = "/".join(codec or str(8 * arena.table.dtype.itemsize) for codec in (layout.key_codec, layout.value_codec))
    recent = layout.ring + length % layout.block if layout.bank else layout.recent
    kind, bits = (kind, bits) if layout.bank else ("window", "")
    for rank, number in enumerate(group.heads):
        occupied = stored["bias"][rank] > FREE / 2
        bias, ages = stored["bias"][rank, occupied].float(), stored["age"][rank, occupied].float()
        is_single, horizon = (bias.abs() < 1e-9) | (not merges), cap
        if isinstance(policy, KMeans):
            bias = bias - policy.leak_rate * (length % EPOCH)
            is_single = (bias + policy.leak_rate * (ages - layout.ring - 1)).abs() < ROUNDING
            horizon = layout.ring + math.log(2) / policy.leak_rate if policy.leak else math.inf
        sizes = sum(each[rank].nbytes for each in stored.values()), pinned, min(recent, length - pinned), layout.bank
        ages = ages + length % layout.block  # they are counted from the end of the last whole block
        yield Head(
            group.layer,
            number,
            kind,
            *sizes,
            bits,
            ages,
            bias.exp(),
            is_single,
            horizon if layout.bank and merges else 0,
        )
