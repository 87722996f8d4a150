"""One sequence's state, packed in one buffer."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tieredkv.memory.table import FIELDS, Table
from tieredkv.torch.slots import FREE


@dataclass(eq=False)
class Arena:
    """It holds no address, so its bytes can be copied, saved or moved as they are."""

    table: Table
    data: Tensor  # uint8 [table.nbytes]

    # A tensor made in inference mode could not be written to outside it, hence the decorators.
    @classmethod
    @torch.inference_mode(False)
    def empty(cls, table: Table, device: torch.device) -> Self:
        arena = cls(table, torch.zeros(table.nbytes, dtype=torch.uint8, device=device))
        for group in range(len(table.groups)):
            arena.field(group, "bias").fill_(FREE)
        return arena

    @torch.inference_mode(False)
    def copy(self) -> Self:
        return type(self)(self.table, self.data.clone())

    def field(self, group: int, name: str) -> Tensor:
        """A view [heads, ...]."""
        table, start = self.table, max(0, self.table.offsets[group][name])
        heads, (size, dtype) = len(table.groups[group].heads), table.fields[group][name]
        return self.data[start : start + heads * table.head_bytes(group, name)].view(dtype).view(heads, *size)

    def fields(self, group: int) -> dict[str, Tensor]:
        return {name: self.field(group, name) for name in FIELDS}
