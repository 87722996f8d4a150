"""From tensors to the kernels' tables of addresses."""

from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from tieredkv.kernels.cpu import cluster, fold
from tieredkv.kernels.cpu.ageing import age_phases
from tieredkv.kernels.cpu.head import Layer, describe_layout, describe_state
from tieredkv.kernels.cpu.step import POLICY, STEP, step_head, step_heads
from tieredkv.kernels.cpu.storage import FORMATS
from tieredkv.kernels.rules import ClusterRule, FoldRule
from tieredkv.memory.call import Call, Projections, Span
from tieredkv.memory.layout import LayerShape, Layout

_POLICY_KERNELS = {FoldRule: fold.after_span, ClusterRule: cluster.after_span}
_describe_layout = lru_cache(maxsize=256)(describe_layout)


def serves(rule: Any, shape: LayerShape, layout: Layout) -> bool:
    return rule is not None


def launch(spans: list[Span], call: Call, inputs: Projections, phases: tuple[Tensor, Tensor], out: Tensor) -> None:
    """Read `spans`, which are all of one layer, into `out` [rows, columns, query heads, width]."""
    queries, keys, values = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs[:3])
    tensors = np.array([_locate(tensor) for tensor in (queries, keys, values, out.transpose(1, 2))])
    jobs = []
    for rule, shape, layout, heads, state, row, tokens in sorted(spans, key=lambda span: -span.layout.bank):
        where = [call.starts[row], tokens.start, tokens.stop]
        description = _describe_layout(rule, shape, layout) + describe_state(state)
        jobs += [[row, head, *where, index, *description] for index, head in enumerate(heads)]
    layer = _layer(rule, shape, layout.reindex, layout.oldest(shape), float(inputs.scale), float(inputs.softcap))
    _follow_torch_threads()
    arrays = np.array(jobs), tensors, call.columns.numpy(), phases[0].numpy(), phases[1].numpy()
    if step_heads(STEP.address(step_head), layer, *arrays) != len(jobs):
        raise MemoryError("the kernels could not allocate their scratch memory")


def _locate(tensor: Tensor) -> list[int]:
    size = tensor.element_size()
    rows, heads, columns, _ = tensor.stride()
    return [tensor.data_ptr(), FORMATS[tensor.dtype], rows * size, heads * size, columns * size]


@lru_cache(maxsize=64)
def _layer(rule: Any, shape: LayerShape, reindex: bool, oldest: int, scale: float, softcap: float) -> Layer:
    rotary = shape.rotary
    phases = age_phases(rotary, oldest) if reindex else np.zeros((0, 2, 0), np.float32)
    frequencies = np.array(rotary.frequencies, np.float32)
    kernel = _POLICY_KERNELS.get(type(rule))
    return Layer(
        *(shape.width, shape.group, shape.window, scale, softcap, rotary.interleaved, frequencies, phases),
        oldest=oldest,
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
