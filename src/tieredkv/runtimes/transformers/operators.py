"""The memory as operators that torch.compile leaves closed.

Positions, folds and the repack all happen inside them, so a graph never depends on how much has been read. They find
their cache by its `handle`, which they claim to change: that keeps them in order.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.calibration import calibrate_for
from tieredkv.runtimes.transformers.steps import Columns, Step

_LIBRARY = torch.library.Library("tieredkv", "DEF")
_OPEN: WeakKeyDictionary[TieredCache, Step] = WeakKeyDictionary()
# Those of the attached models. A graph knows only its cache, and a calibration needs the model too.
FORWARDS: WeakSet[Any] = WeakSet()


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
    for forward in list(FORWARDS) if cache.memory.needs_calibration(tokens.shape[1]) else ():
        if cache.architecture.weights in forward.fingerprints and vars(forward.module).get("forward") is forward:
            calibrate_for(forward.module, cache, tokens.shape[1])
    step = _OPEN[cache] = Step(cache, Columns.of(cache, tokens, mask))
    return (
        step.positions().to(tokens.device) if wants_positions else tokens.new_zeros(tokens.shape[:2], dtype=torch.long)
    )


def _attend(
    handle: Tensor,
    layer: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    softcap: float,
    sink_logits: Tensor | None,
    out: Tensor,
) -> None:
    cache = TieredCache.of(handle)
    out.copy_(_OPEN[cache].attend(layer, queries, keys, values, scale, softcap, sink_logits))
    if layer == cache.architecture.attention_layers[-1]:
        _OPEN.pop(cache).finish()


begin = _operator(
    "begin(Tensor(a!) handle, Tensor tokens, Tensor? mask, bool wants_positions) -> Tensor",
    _begin,
    lambda handle, tokens, *_: tokens.new_empty(tokens.shape[:2], dtype=torch.long),
)
attend = _operator(
    "attend(Tensor(a!) handle, int layer, Tensor queries, Tensor keys, Tensor values, float scale, float softcap,"
    " Tensor? sink_logits, Tensor(b!) out) -> ()",
    _attend,
    lambda *_: None,
)
