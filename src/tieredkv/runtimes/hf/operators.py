"""The memory as operators that torch.compile leaves closed.

Positions, folds and the repack all happen inside them, so a graph never depends on how much has been read. They find
their cache by its `handle`, which they claim to change: that keeps them in order.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.runtimes.hf.passes import Piece
from tieredkv.runtimes.hf.products import best_product
from tieredkv.state.call import Call, Projections

_LIBRARY = torch.library.Library("tieredkv", "DEF")
_OPEN: WeakKeyDictionary[TieredCache, tuple[Piece, Call]] = WeakKeyDictionary()


def _operator(schema: str, function: Any, fake: Any) -> Any:
    """`torch.library.custom_op` would cost several times as much for each call."""
    name = schema.partition("(")[0]
    # Their Python must run on every step, so a CUDA graph stops before each and another starts after it.
    _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tieredkv::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tieredkv, name).default


def _begin(handle: Tensor, tokens: Tensor, mask: Tensor | None, wants_positions: bool) -> Tensor:
    cache = TieredCache.of(handle)
    piece = Piece.of(cache, tokens, mask)
    call = piece.begin(cache)
    _OPEN[cache] = piece._replace(ids=piece.ids.clone()), call  # a graph may reuse the buffer of its ids
    if wants_positions:
        return piece.positions(call).contiguous().to(tokens.device)
    return tokens.new_zeros(piece.ids.shape, dtype=torch.long)


def _attend(
    handle: Tensor, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float, out: Tensor
) -> None:
    cache = TieredCache.of(handle)
    (piece, call), memory = _OPEN[cache], cache.memory
    memory.step(layer, call, Projections(queries, keys, values, scale, softcap), out=out)
    if layer == len(memory.plans) - 1:
        memory.finish(call, piece.ids)
        del _OPEN[cache]


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = best_product(weight.dtype, inputs.numel() // weight.shape[1]) or F.linear
    return product(inputs, weight, bias).contiguous()


begin = _operator(
    "begin(Tensor(a!) handle, Tensor tokens, Tensor? mask, bool wants_positions) -> Tensor",
    _begin,
    lambda handle, tokens, *_: tokens.new_empty(tokens.shape[:2], dtype=torch.long),
)
attend = _operator(
    "attend(Tensor(a!) handle, int layer, Tensor queries, Tensor keys, Tensor values, float scale, float softcap,"
    " Tensor(b!) out) -> ()",
    _attend,
    lambda *_: None,
)
linear = _operator(
    "linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor",
    _linear,
    lambda inputs, weight, bias: inputs.new_empty((*inputs.shape[:-1], weight.shape[0])),
)
