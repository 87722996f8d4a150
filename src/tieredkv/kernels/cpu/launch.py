"""From tensors to the kernels' tables of addresses."""

import struct
from array import array
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from tieredkv.kernels.cpu import cluster, fold, pool
from tieredkv.kernels.cpu.ageing import age_phases
from tieredkv.kernels.cpu.head import describe_heads
from tieredkv.kernels.cpu.scratch import Floats
from tieredkv.kernels.cpu.step import POLICY, step_head
from tieredkv.kernels.cpu.storage import FORMATS
from tieredkv.kernels.rules import ClusterRule, FoldRule, WindowRule
from tieredkv.state.call import Call, Projections, Span
from tieredkv.state.layout import LayerShape, Layout
from tieredkv.state.rotary import Rotary

_POLICY_KERNELS = {FoldRule: fold.after_span, ClusterRule: cluster.after_span}


def serves(rule: Any, shape: LayerShape, layout: Layout) -> bool:
    """The kernels check no bounds, so a layout must hold all that its rule's kernel reaches for."""
    if type(rule) is FoldRule:
        stats, probes, registers = (4, 2, 0) if rule.merges else (3, 1, 4) if rule.retains else (3, 0, 0)
        fits = layout.slot_stats >= stats and layout.probes >= probes and layout.registers >= registers
        return fits and layout.bank > 0 and layout.novelty == rule.retains
    if type(rule) is ClusterRule:
        fits = layout.slot_stats >= 2 and layout.registers > 0 and (layout.probes > 0 or not rule.nerode)
        return fits and layout.bank > 0 and layout.block == 1 and not layout.quantised
    return type(rule) is WindowRule and not layout.bank


def launch(spans: list[Span], call: Call, inputs: Projections, phases: tuple[Tensor, Tensor], out: Tensor) -> "Launch":
    """Read `spans`, which are all of one layer, into `out` [rows, columns, query heads, width]."""
    queries, keys, values = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs[:3])
    inputs = inputs._replace(queries=queries, keys=keys, values=values)
    prepared = Launch(spans, inputs, out)
    prepared.run(call, inputs, phases, out)
    return prepared


class Launch:
    """It can run again, on the same states and on inputs that are laid out alike."""

    def __init__(self, spans: list[Span], inputs: Projections, out: Tensor) -> None:
        table = [*struct.unpack("2q", struct.pack("2d", inputs.scale, inputs.softcap)), *out.shape[:2]]
        for tensor in (*inputs[:3], out.transpose(1, 2)):
            table += (FORMATS[tensor.dtype], *(stride * tensor.element_size() for stride in tensor.stride()[:3]))
        self._jobs, self._kept = 0, []  # what the table's addresses lead to
        for span in spans:
            layout, kernel = span.layout, _POLICY_KERNELS.get(type(span.rule))
            tables = _tables(span.shape.rotary, layout.oldest(span.shape) if layout.reindex else None)
            heads = describe_heads(span, *tables, POLICY.address(kernel) if kernel else 0)
            self._kept.append((heads, tables, *vars(span.state).values()))
            first = heads.ctypes.data
            for index, head in enumerate(span.heads):
                table += (span.row, span.tokens.start, span.tokens.stop, head, first + index * heads.strides[0])
            self._jobs += len(span.heads)
        self._table = array("q", table)
        self._table_address, self._task = self._table.buffer_info()[0], pool.task(step_head)

    def run(self, call: Call, inputs: Projections, phases: tuple[Tensor, Tensor], out: Tensor) -> None:
        tensors = (inputs[0], inputs[1], inputs[2], out, call.columns, call.positions, *phases)
        pool.run(self._task, self._jobs, (*map(Tensor.data_ptr, tensors), self._table_address))


@lru_cache(maxsize=64)
def _tables(rotary: Rotary, oldest: int | None) -> tuple[Floats, Floats]:
    phases = np.zeros((0, 2, 0), np.float32) if oldest is None else age_phases(rotary, oldest)
    return np.array(rotary.frequencies, np.float32), phases
