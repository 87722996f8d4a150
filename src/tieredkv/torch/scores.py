"""Giving a rule the tokens that a step will demote, and its scores to the reference or the kernels."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.memory.policies.base import Plan
from tieredkv.memory.policies.budgeted import Tokens
from tieredkv.memory.table import Table


class ScoredHeads:
    """All the heads of an arena that one rule scores. They go together, since PyTorch's cost is by the call."""

    def __init__(self, plan: Plan, entries: np.ndarray) -> None:
        self.policy: Any = plan.policy
        self.layout, self._shape, self._entries = plan.layout, plan.shape, np.sort(entries, order=["layer", "index"])
        self._origin = plan.origin
        self._columns: dict[tuple[int | None, torch.device], Any] = {}  # an upload would stall a GPU

    @classmethod
    def all_of(cls, table: Table, plans: list[Plan]) -> list["ScoredHeads"]:
        alike = defaultdict(list)
        for index, plan in enumerate(plans):
            if "score" in plan.layout.stats:
                alike[plan.policy, plan.shape.width, plan.origin].append(index)
        return [
            cls(plans[each[0]], np.concatenate([table.entries[index] for index in each])) for each in alike.values()
        ]

    @torch.no_grad()
    def score(self, arena: Tensor, start: int, end: int, scores: Tensor, layer: int | None, *fresh: Tensor) -> None:
        """Fill in `scores` [layers, heads, demoted tokens] for a step from `start` to `end`, in one layer or in all.

        Those that are not in the ring yet come from that layer's `fresh` keys and values [tokens, heads, width].
        """
        if (layer, arena.device) not in self._columns:
            entries = self._entries if layer is None else self._entries[self._entries["layer"] == layer]
            columns = np.stack([entries[name] for name in ("layer", "index", "registers", "keys", "values")])
            self._columns[layer, arena.device] = columns if arena.is_cpu else torch.tensor(columns, device=arena.device)
        layers, heads, registers_at, *rings = torch.as_tensor(self._columns[layer, arena.device], device=arena.device)
        if not len(heads):
            return
        layout, shape, demoted = self.layout, self._shape, self.layout.demoted(start, end)
        held = torch.arange(min(demoted.start, start), min(demoted.stop, start), device=arena.device)
        stored, slots, vectors = _numbers(arena, shape.dtype), layout.exact_slots(held) * shape.width, []
        for offsets, new in zip(rings, fresh or (None, None), strict=True):
            found = stored.unfold(0, shape.width, 1)[offsets[:, None] // shape.dtype.itemsize + slots]
            if new is not None:
                new = new[max(0, demoted.start - start) : demoted.stop - start, heads].transpose(0, 1)
                found = torch.cat([found, new.to(shape.dtype)], 1)
            vectors.append(found.to(shape.precise_dtype))

        precise = _numbers(arena, shape.precise_dtype)
        places = registers_at[:, None] // precise.itemsize + torch.arange(layout.registers, device=arena.device)
        numbers = layers + self._origin[0], heads + self._origin[1]
        tokens = Tokens(vectors[0], vectors[1], demoted, *numbers, precise[places], layout)
        given = self.policy.score_tokens(tokens)
        if given.shape != (wanted := (len(heads), len(demoted))):
            raise SpecError(f"{self.policy.name} must give scores of size {list(wanted)}, not {list(given.shape)}")
        precise[places] = tokens.registers
        scores[layers if layer is None else 0, heads] = given.to(scores.dtype).nan_to_num()


def _numbers(arena: Tensor, dtype: torch.dtype) -> Tensor:
    return arena[: len(arena) // dtype.itemsize * dtype.itemsize].view(dtype)
