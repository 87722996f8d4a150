"""What a saved state holds, from the file alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tieredkv import spec
from tieredkv.errors import InputError, SpecError, StateError
from tieredkv.kernels.rules import EPOCH
from tieredkv.policies.budgeted import BudgetedPolicy
from tieredkv.policies.kmeans import KMeans
from tieredkv.state import files
from tieredkv.state.quantise import SCALE_BYTES
from tieredkv.state.slots import FREE
from tieredkv.state.validity import parts_of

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
    weights: Tensor  # what its score is multiplied by: about as many tokens as it stands for, less the leak
    is_single: Tensor  # it holds one token
    horizon: float  # the age past which pooled text has faded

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
        folded = torch.minimum(edges.diff() - exact, within(length - self.horizon, length)) * (self.kind == "merges")
        return torch.stack([exact, folded, edges.diff() - exact - folded], 1) / edges.diff()[:, None]


@dataclass(frozen=True)
class Inspection:
    header: files.Header
    length: int  # tokens that the row has read
    age_cap: float  # infinite unless it has come into force
    heads: list[Head]

    def edges(self, stretches: int) -> Tensor:
        return torch.linspace(0, self.length, 1 + min(stretches, self.length), dtype=torch.float64).round()

    def fates(self, stretches: int) -> Tensor:
        """[heads, stretches, FATES]."""
        return torch.stack([head.fates(self.edges(stretches), self.age_cap) for head in self.heads])


def inspect(path: files.FilePath, row: int = 0) -> Inspection:
    header, tensors = files.read(path)
    if header.rows and not 0 <= row < len(header.rows):
        raise InputError(f"{path} has rows from 0 to {len(header.rows) - 1}, and no row {row}")
    if not header.rows or not header.rows[row]["length"]:
        raise InputError(f"{path} has read nothing yet" + f" in row {row}" * (len(header.rows) > 1))
    try:
        policy = spec.parse(header.spec)
        length, trained = header.rows[row]["length"], header.trained_length or math.inf
        cap = trained // 2 if isinstance(policy, BudgetedPolicy) and length >= trained else math.inf
        parts = {place[1:]: state for place, state in parts_of(tensors).items() if place[0] == row}
        heads = []
        for (layer, part), state in sorted(parts.items()):
            retrieving = header.allotment["retrieval_heads"][layer] if header.allotment else []
            count = len(state["keys"])
            retrieves = bool(retrieving) and part == 0 and "bank_stats" in state
            others = [index for index in range(count + len(retrieving)) if index not in retrieving]
            for at, index in enumerate(retrieving if retrieves else others[:count]):
                own = {name: tensor[at] for name, tensor in state.items()}
                heads.append(_head(layer, index, own, policy, retrieves, length, cap, header.kept))
    except SpecError as error:
        raise StateError(f"{path} cannot be opened: {error}") from error
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its tensors do not match its header ({error})") from error
    return Inspection(header, length, cap, sorted(heads, key=lambda head: (head.layer, head.index)))


def _head(
    layer: int, index: int, state: dict[str, Tensor], policy: Any, retrieves: bool, length: int, cap: float, kept: int
) -> Head:
    nbytes, (exact, width) = sum(each.nbytes for each in state.values()), state["keys"].shape
    pins = getattr(policy, "pins", 0)
    if "bank_stats" not in state:
        if exact != pins + getattr(policy, "window", -1):  # it is the layer's own sliding window
            pins = min(kept, exact)
        pinned, none = min(pins, length), torch.zeros(0)
        return Head(layer, index, "window", nbytes, pinned, min(exact, length) - pinned, 0, "", none, none, none > 0, 0)

    if exact <= pins + isinstance(policy, BudgetedPolicy):
        raise ValueError(f"{exact} exact slots cannot hold {pins} pinned tokens and a ring")
    bias, ages = state["bank_stats"][:2, state["bank_stats"][0] > FREE / 2].float()
    block = (exact - pins) // 2 if isinstance(policy, BudgetedPolicy) else 1
    ring, pinned = exact - pins - block, min(pins, length)
    kind = "retrieves" if retrieves else "merges" if getattr(policy, "merges", True) else "evicts"
    if isinstance(policy, KMeans):
        bias = bias - policy.leak_rate * (length % EPOCH)
        is_single = (bias + policy.leak_rate * (ages - ring - 1)).abs() < ROUNDING
        horizon = ring + math.log(2) / policy.leak_rate if policy.leak else math.inf
    else:
        is_single, horizon = (bias.abs() < 1e-9) | (kind != "merges"), cap
    banks = (state["bank_keys"], state["bank_values"])
    bits = (8 * (x.shape[1] - SCALE_BYTES) // width if x.dtype == torch.uint8 else 8 * x.itemsize for x in banks)
    sizes = (nbytes, pinned, min(ring + length % block, length - pinned), state["bank_stats"].shape[1])
    ages = ages + length % block  # they are counted from the end of the last whole block
    return Head(layer, index, kind, *sizes, "/".join(map(str, bits)), ages, bias.exp(), is_single, horizon)
