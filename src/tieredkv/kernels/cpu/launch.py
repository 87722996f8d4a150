"""From tensors to the kernels' tables of addresses."""

from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from tieredkv.kernels.cpu import cluster, fold
from tieredkv.kernels.cpu.head import Layer, describe
from tieredkv.kernels.cpu.step import POLICY, STEP, step_head, step_heads
from tieredkv.kernels.cpu.storage import FORMATS
from tieredkv.kernels.rules import ClusterRule, FoldRule
from tieredkv.memory.call import Call, Projections
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.state import State

_POLICY_KERNELS = {FoldRule: fold.after_span, ClusterRule: cluster.after_span}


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
        description = describe(state, shape, layout)
        jobs += [[row, head, call.starts[row], call.counts[row], head, *description] for head in range(shape.heads)]
    layer = _layer(rule, shape, layout.reindex, float(inputs.scale), float(inputs.softcap))
    _follow_torch_threads()
    arrays = np.array(jobs), tensors, call.columns.numpy(), phases[0].numpy(), phases[1].numpy()
    if step_heads(STEP.address(step_head), layer, *arrays) != len(jobs):
        raise MemoryError("the kernels could not allocate their scratch memory")
    return out


def _locate(tensor: Tensor) -> list[int]:
    size = tensor.element_size()
    rows, heads, columns, _ = tensor.stride()
    return [tensor.data_ptr(), FORMATS[tensor.dtype], rows * size, heads * size, columns * size]


@lru_cache(maxsize=64)
def _layer(rule: Any, shape: LayerShape, reindex: bool, scale: float, softcap: float) -> Layer:
    rotary = shape.rotary
    age_phases = rotary.phases(-torch.arange(shape.trained_length * reindex)).float().numpy()
    frequencies = np.array(rotary.frequencies, np.float32)
    kernel = _POLICY_KERNELS.get(type(rule))
    return Layer(
        *(shape.width, shape.group, shape.window, scale, softcap, rotary.interleaved, frequencies, age_phases),
        rule=np.array(rule, np.float64),
        policy=POLICY.address(kernel) if kernel else 0,
        beta=getattr(rule, "beta", 1.0),
        leak_rate=getattr(rule, "leak_rate", 0.0),
    )


def _follow_torch_threads() -> None:
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if numba.get_num_threads() != threads:
        numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # Numba's start resets the OpenMP pool that the two share
        torch.set_num_threads(wanted)
