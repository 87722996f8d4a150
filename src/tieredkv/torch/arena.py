"""An arena in a tensor, and the way between NumPy's types and PyTorch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tieredkv.memory.arena import Arena, Table
from tieredkv.memory.formats import DTYPES

_IN_NUMPY = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
_IN_NUMPY |= {torch.uint8: np.dtype(np.uint8), torch.int64: np.dtype(np.int64)}
_IN_TORCH = {theirs: ours for ours, theirs in _IN_NUMPY.items()}


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return _IN_TORCH[dtype]


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return _IN_NUMPY[dtype]


# A tensor made in inference mode could not be written to outside it, hence the decorators.
@torch.inference_mode(False)
def as_tensor(array: np.ndarray) -> Tensor:
    """A view. NumPy has no bfloat16, so the numbers cross as integers."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))


def as_array(tensor: Tensor) -> np.ndarray:
    """A view, if the tensor is on the CPU."""
    integers = getattr(torch, f"int{8 * tensor.itemsize}")
    return tensor.detach().cpu().view(integers).numpy().view(numpy_dtype(tensor.dtype))


class TensorArena(Arena):
    """Its `data` and its fields are tensors."""

    @staticmethod
    def of(arena: Arena) -> "TensorArena":
        """The same bytes, which are not copied."""
        return arena if isinstance(arena, TensorArena) else TensorArena(arena.table, as_tensor(arena.data))

    @staticmethod
    @torch.inference_mode(False)
    def on(device: torch.device, table: Table) -> Arena:
        """An empty one."""
        if device.type == "cpu":
            return TensorArena.of(Arena.empty(table))
        return TensorArena(table, torch.zeros(table.nbytes, dtype=torch.uint8, device=device)).with_free_slots()

    def like(self, table: Table) -> Arena:
        return TensorArena.on(self.data.device, table)

    @torch.inference_mode(False)
    def copy(self) -> Arena:
        return TensorArena(self.table, self.data.clone())

    def in_numpy(self) -> Arena:
        return Arena(self.table, as_array(self.data))

    @property
    def address(self) -> int:
        return self.data.data_ptr()

    def discard(self, group: int) -> None:
        """The tensor may be on another device, or a part of someone else's."""

    def _viewed(self, data: Any, dtype: np.dtype) -> Tensor:
        return data.view(torch_dtype(dtype))
