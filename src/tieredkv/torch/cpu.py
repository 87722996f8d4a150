"""The C++ core, on tensors and on PyTorch's threads."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tieredkv import native
from tieredkv.memory.formats import FLOATS
from tieredkv.memory.layout import LayerShape
from tieredkv.memory.program import core_layer
from tieredkv.memory.row import Shard, repack_in_core
from tieredkv.memory.step import Projections
from tieredkv.torch.arena import torch_dtype
from tieredkv.torch.kernels import Span

_FORMATS = {torch_dtype(dtype): number for dtype, number in FLOATS.items()}
_POOL = native.Threads.pool_of(ctypes.CDLL(torch._C.__file__))


def prepare(shape: LayerShape, records: np.ndarray) -> native.Layer | None:
    return core_layer(shape, records)


def attend(spans: list[Span], inputs: Projections, out: Tensor, shared: dict[Any, Any]) -> None:
    tensors = [each if each.stride(2) == 1 else each.contiguous() for each in (*inputs[:3], out)]
    sink_logits = None if inputs.sink_logits is None else inputs.sink_logits.float().contiguous()
    sinks_at = 0 if sink_logits is None else sink_logits.data_ptr()
    described = [_described(each) for each in tensors]
    native.attend([_fields(span) for span in spans], described, inputs.scale, inputs.softcap, sinks_at, threads())


def repack(source: Shard, target: Shard, layer: int) -> None:
    repack_in_core(threads(), source, target, layer)


def threads() -> native.Threads:
    return native.Threads(torch.get_num_threads(), _POOL)


def _described(tensor: Tensor) -> native.Tensor:
    size, (of_token, of_head, _) = tensor.element_size(), tensor.stride()
    return tensor.data_ptr(), _FORMATS[tensor.dtype], size * of_token, size * of_head


def _fields(span: Span) -> tuple[int, ...]:
    scores = (0, 0) if span.scores is None else (span.scores.data_ptr(), span.scores.stride(0))
    return span.heads.handle, span.arena.data_ptr(), span.position, span.first, span.tokens, *scores, span.tape
