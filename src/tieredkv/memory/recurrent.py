"""The state of a hybrid model's mixers: its convolutions and recurrent layers, whose size is fixed already."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tieredkv.memory.formats import FLOATS, is_finite

# One row's, by part. A step replaces a part and never writes to it, so forks share it. The functions here take NumPy
# arrays, but a runtime may keep its own tensors in a row between steps.
Recurrent = dict[str, Any]

_STORED = re.compile(r"recurrent\.(0|[1-9][0-9]{0,8})\.([0-9]+\.[a-z]+\.[0-9]+)")


class Part(NamedTuple):
    """One tensor of a row. It begins as zeros."""

    mixer: int  # counted over the model's mixers alone
    kind: str  # "conv": a convolution's last inputs, or "recurrent"
    number: int  # among the mixer's parts of this kind
    size: tuple[int, ...]
    dtype: np.dtype

    @property
    def name(self) -> str:
        return f"{self.mixer}.{self.kind}.{self.number}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


def stored(rows: Sequence[Recurrent]) -> dict[str, np.ndarray]:
    """As a file holds them."""
    return {f"recurrent.{number}.{name}": array for number, row in enumerate(rows) for name, array in row.items()}


def taken_from(tensors: dict[str, np.ndarray], rows: int) -> tuple[Recurrent, ...]:
    """Removes what `stored` made from a file's `tensors`. Raises ValueError unless its rows are alike and finite."""
    found: dict[int, Recurrent] = {}
    for match in filter(None, map(_STORED.fullmatch, list(tensors))):
        found.setdefault(int(match[1]), {})[match[2]] = tensors.pop(match[0])
    if found and (found.keys() != set(range(rows)) or any(_form(row) != _form(found[0]) for row in found.values())):
        raise ValueError("its rows do not all have the same recurrent state")
    for row in found.values():
        check_numbers(row)
    return tuple(row for _, row in sorted(found.items()))


def check_numbers(row: Recurrent) -> None:
    for name, tensor in row.items():
        if tensor.dtype not in FLOATS or not is_finite(tensor):
            raise ValueError(f"the recurrent state {name} holds a number that it cannot")


def check_parts(row: Recurrent, parts: Sequence[Part]) -> None:
    if _form(row) != {part.name: (part.size, part.dtype) for part in parts}:
        raise ValueError("a recurrent state is missing or surplus, or has the wrong size or type")


def _form(row: Recurrent) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in row.items()}
