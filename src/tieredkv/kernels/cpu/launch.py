"""From tensors to the kernels' tables of addresses."""

from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from tieredkv.kernels.cpu.head import Layer, describe
from tieredkv.kernels.cpu.step import step
from tieredkv.kernels.cpu.storage import FORMATS
from tieredkv.memory.call import Call, Projections
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.state import State


def launch(
    rule: Any,
    shape: LayerShape,
    layout: Layout,
    states: list[State],
    call: Call,
    inputs: Projections,
    phases: tuple[Tensor, Tensor],
) -> Tensor:
    """Take every row of one layer through `call`. Returns the output [rows, columns, query heads, width]."""
    queries, keys, values = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs[:3])
    out = queries.new_zeros((len(states), queries.shape[2], queries.shape[1], shape.width))
    tensors = np.array([_locate(tensor) for tensor in (queries, keys, values, out.transpose(1, 2))])
    jobs = []
    for row, state in enumerate(states):
        rest = [call.starts[row], call.counts[row], *describe(state, shape, layout)]
        jobs += [[row, head, head, *rest] for head in range(shape.heads)]
    layer = _layer(shape, layout.reindex, float(inputs.scale), float(inputs.softcap))
    _follow_torch_threads()
    step(rule, layer, np.array(jobs), tensors, call.columns.numpy(), phases[0].numpy(), phases[1].numpy())
    return out


def _locate(tensor: Tensor) -> list[int]:
    size = tensor.element_size()
    rows, heads, columns, _ = tensor.stride()
    return [tensor.data_ptr(), FORMATS[tensor.dtype], rows * size, heads * size, columns * size]


@lru_cache(maxsize=64)
def _layer(shape: LayerShape, reindex: bool, scale: float, softcap: float) -> Layer:
    rotary = shape.rotary
    age_phases = rotary.phases(-torch.arange(shape.trained_length * reindex)).float().numpy()
    frequencies = np.array(rotary.frequencies, np.float32)
    return Layer(shape.width, shape.group, shape.window, scale, softcap, rotary.interleaved, frequencies, age_phases)


def _follow_torch_threads() -> None:
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if numba.get_num_threads() != threads:
        numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # Numba's start resets the OpenMP pool that the two share
        torch.set_num_threads(wanted)
