"""From tensors to the kernels' tables of addresses."""

import struct
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from tieredkv.kernels.cpu import cluster, fold, pool
from tieredkv.kernels.cpu.ageing import age_phases
from tieredkv.kernels.cpu.head import describe_heads
from tieredkv.kernels.cpu.scratch import Floats, Integers
from tieredkv.kernels.cpu.step import POLICY, step_head
from tieredkv.kernels.cpu.storage import FORMATS
from tieredkv.kernels.rules import ClusterRule, FoldRule
from tieredkv.memory.call import Call, Projections, Span
from tieredkv.memory.layout import LayerShape, Layout
from tieredkv.memory.rotary import Rotary
from tieredkv.memory.state import State

_POLICY_KERNELS = {FoldRule: fold.after_span, ClusterRule: cluster.after_span}


class _Described(NamedTuple):
    """Made once for each state, so that a step has little to do in Python."""

    keys: Tensor  # the one tensor that a state ever replaces, when it grows
    addresses: list[int]  # of each head's description
    kept: tuple[Integers, Floats, Floats]  # what those lead to


_DESCRIBED: WeakKeyDictionary[State, _Described] = WeakKeyDictionary()


def serves(rule: Any, shape: LayerShape, layout: Layout) -> bool:
    return rule is not None


def launch(spans: list[Span], call: Call, inputs: Projections, phases: tuple[Tensor, Tensor], out: Tensor) -> None:
    """Read `spans`, which are all of one layer, into `out` [rows, columns, query heads, width]."""
    projections = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs[:3]]
    arguments = [*struct.unpack("2q", struct.pack("2d", inputs.scale, inputs.softcap)), *call.columns.shape]
    arguments += (call.columns.data_ptr(), phases[0].data_ptr(), phases[1].data_ptr())
    for tensor in projections:
        arguments += _locate(tensor, *tensor.stride()[:3])
    row_stride, column_stride, head_stride, _ = out.stride()
    arguments += _locate(out, row_stride, head_stride, column_stride)
    jobs = 0
    for span in spans:
        where = (span.row, call.starts[span.row], span.tokens.start, span.tokens.stop)
        for head, address in zip(span.heads, _described(span).addresses, strict=True):
            arguments += (*where, head, address)
            jobs += 1
    pool.run(step_head, jobs, arguments)


def _locate(tensor: Tensor, row_stride: int, head_stride: int, column_stride: int) -> tuple[int, ...]:
    size = tensor.element_size()
    return tensor.data_ptr(), FORMATS[tensor.dtype], row_stride * size, head_stride * size, column_stride * size


def _described(span: Span) -> _Described:
    known = _DESCRIBED.get(span.state)
    if known is None or known.keys is not span.state.keys:
        kernel, layout = _POLICY_KERNELS.get(type(span.rule)), span.layout
        tables = _tables(span.shape.rotary, layout.oldest(span.shape) if layout.reindex else None)
        heads = describe_heads(span, *tables, POLICY.address(kernel) if kernel else 0)
        addresses = [head.ctypes.data for head in heads]
        known = _DESCRIBED[span.state] = _Described(span.state.keys, addresses, (heads, *tables))
    return known


@lru_cache(maxsize=64)
def _tables(rotary: Rotary, oldest: int | None) -> tuple[Floats, Floats]:
    phases = np.zeros((0, 2, 0), np.float32) if oldest is None else age_phases(rotary, oldest)
    return np.array(rotary.frequencies, np.float32), phases
