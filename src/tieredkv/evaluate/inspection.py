"""What a saved state holds, from the file alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tieredkv.errors import InputError, SpecError, StateError
from tieredkv.memory import files, spec
from tieredkv.memory.arena import Arena
from tieredkv.memory.layout import FREE
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.papers import KMeans
from tieredkv.memory.rules import EPOCH

FATES = ("exact", "folded", "faded")
MOST_BIAS = 80.0  # an edited file could hold one whose weight would overflow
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
    ages: np.ndarray  # of each occupied slot
    weights: np.ndarray  # what its attention is multiplied by: about as many tokens as it stands for, less the leak
    is_single: np.ndarray  # it holds one token
    horizon: float  # the age past which pooled text has faded; 0 if nothing is pooled

    def fates(self, edges: np.ndarray, cap: float) -> np.ndarray:
        """[stretches, FATES]: the share of each in the text between two `edges`, the last of which is its end."""
        length, sizes = int(edges[-1]), np.diff(edges)

        def within(start: float, stop: float) -> np.ndarray:
            return np.diff(edges.clip(start, max(start, stop)))

        single = self.ages[self.is_single].astype(np.float64)
        exact = within(0, self.pinned) + within(length - self.recent, length)
        exact += np.histogram((length - single[single < cap]).clip(0, length), edges)[0]
        # A slot that is held at the age cap no longer knows its place.
        older = within(self.pinned, length - cap)
        exact = np.minimum(exact + older * (single >= cap).sum() / max(1, older.sum()), sizes)
        folded = np.minimum(sizes - exact, within(length - self.horizon, length))
        return np.stack([exact, folded, sizes - exact - folded], 1) / sizes[:, None]


@dataclass(frozen=True)
class Inspection:
    header: files.Header
    length: int  # tokens that the row has read
    age_cap: float  # infinite unless it has come into force
    heads: list[Head]
    recurrent_bytes: int = 0  # of a hybrid's other layers

    def edges(self, stretches: int) -> np.ndarray:
        return np.linspace(0, self.length, 1 + min(stretches, self.length)).round()

    def fates(self, stretches: int) -> np.ndarray:
        """[heads, stretches, FATES]."""
        return np.stack([head.fates(self.edges(stretches), self.age_cap) for head in self.heads])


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
    merges = bool(layout.probes) or not layout.stats
    kind = "retrieves" if "score" in layout.stats else "merges" if merges else "evicts"
    bits = "/".join(codec or str(8 * arena.table.dtype.itemsize) for codec in (layout.key_codec, layout.value_codec))
    recent = layout.ring + length % layout.block if layout.bank else layout.recent
    kind, bits = (kind, bits) if layout.bank else ("window", "")
    for rank, number in enumerate(group.heads):
        occupied = stored["bias"][rank] > FREE / 2
        bias, ages = stored["bias"][rank, occupied].astype(np.float64), stored["age"][rank, occupied].astype(np.float64)
        is_single, horizon = (abs(bias) < 1e-9) | (not merges), cap
        if isinstance(policy, KMeans):
            bias = bias - policy.leak_rate * (length % EPOCH)
            is_single = abs(bias + policy.leak_rate * (ages - layout.ring - 1)) < ROUNDING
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
            np.exp(bias.clip(max=MOST_BIAS)),
            is_single,
            horizon if layout.bank and merges else 0,
        )
