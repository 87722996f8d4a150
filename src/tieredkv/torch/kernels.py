"""Finds a device's kernels, and says what they are given.

A device's module has `prepare(shape, heads)`, which is called once for a layer's HEAD records and gives None if it
cannot serve them, and `attend(spans, inputs, out, shared)`, in which `shared` is a dict that lasts for one step.
"""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor

from tieredkv.memory.layout import Layout
from tieredkv.memory.program import Program


class Span(NamedTuple):
    """One row's tokens in one layer."""

    heads: Any  # what `prepare` gave
    arena: Tensor
    position: int  # of its first token
    first: int  # among the tokens of all rows
    tokens: int
    scores: Tensor | None = None  # float32 [heads, tokens that it demotes], if any head selects by a score
    tape: int = 0  # the handle of a native.Tape, which only the C++ core is given

    def split(self, position: int, layout: Layout) -> tuple["Span", "Span"]:
        """The tokens before `position`, and the rest."""
        count, demoted = position - self.position, len(layout.demoted(self.position, position))
        scores = None if self.scores is None else self.scores[:, demoted:]
        rest = self._replace(position=position, first=self.first + count, tokens=self.tokens - count, scores=scores)
        return self._replace(tokens=count), rest


@cache
def kernels_for(device: str) -> Any:
    """A device's module, if it has one. Triton is slow to import."""
    if device == "cuda" and find_spec("triton"):
        try:
            return import_module("tieredkv.torch.triton.launch")
        except (AttributeError, ImportError, OSError, RuntimeError) as error:
            warnings.warn(f"Triton cannot be loaded, so the memory runs in PyTorch: {error}", stacklevel=1)
    return import_module("tieredkv.torch.cpu") if device == "cpu" else None


def is_core(device: str) -> bool:
    """Whether the device's kernels are the C++ core's, which also score and repack."""
    return hasattr(kernels_for(device), "repack")


def prepared(program: Program, layer: int, device: str) -> Any:
    """The layer's heads as a device's kernels take them, or None if they cannot."""
    if is_core(device):
        return program.core_layers[layer]
    if (layer, device) not in program.prepared:
        kernels, records, (plan, *_) = kernels_for(device), program.records(layer), program.groups[layer].values()
        program.prepared[layer, device] = None if records is None else kernels and kernels.prepare(plan.shape, records)
    return program.prepared[layer, device]


def runs_on(program: Program, device: str) -> bool:
    return all(prepared(program, layer, device) for layer in program.layers)
