"""A few tokens through all the layers of a Llama-like model in one launch. In a small model most of a token's time is
otherwise Python. It gives way to the model's own code wherever a module is hooked, replaced or quantised.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tieredkv.kernels.cpu import pool
from tieredkv.kernels.cpu.linear import ADD, GATE, STORE, Norm, Product, can_multiply, is_dense
from tieredkv.runtimes.transformers.linear import PLAIN
from tieredkv.runtimes.transformers.routes import RoutedLinear
from tieredkv.torch.batch import Batch
from tieredkv.torch.convention import Projections

_UNCHANGED, _STOCK = (
    (type(None), RoutedLinear),
    ("transformers.", "kernels.", "torch.nn.modules."),
)


class _NotStock(Exception):
    pass


def run(decoder: Any, ids: Tensor, batch: Batch) -> Tensor | None:
    """The last hidden state [rows, columns, hidden], or None if the step has not been taken."""
    torch_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    is_stock = _is_stock(type(decoder)) and len(decoder.layers) == len(batch.shapes)
    if torch_hooks or not is_stock or decoder.rotary_emb.attention_scaling != 1 or not batch.is_native():
        return None
    shape, tokens, config = batch.shapes[0], ids.numel(), decoder.config

    def buffer(*size: int) -> Tensor:
        return torch.empty((tokens, *size), dtype=shape.dtype, device="cpu")

    hidden, normed, gated = buffer(config.hidden_size), buffer(config.hidden_size), buffer(config.intermediate_size)
    queries, attended = (buffer(shape.heads * shape.group, shape.width) for _ in range(2))
    keys, values = (buffer(shape.heads, shape.width) for _ in range(2))
    layers = []
    try:
        for layer in decoder.layers:
            parts = _parts(layer, "DecoderLayer")
            attention, mlp = _parts(parts["self_attn"], "Attention"), _parts(parts["mlp"], "MLP")
            _parts(mlp["act_fn"], ("SiLU", "SiLUActivation"))
            before = [
                _norm(parts["input_layernorm"], hidden, normed),
                _product(attention["q_proj"], normed, queries),
                _product(attention["k_proj"], normed, keys),
                _product(attention["v_proj"], normed, values),
            ]
            if "q_norm" in attention:
                before += _norm(attention["q_norm"], queries, queries), _norm(attention["k_norm"], keys, keys)
            after = [
                _product(attention["o_proj"], attended, hidden, ADD),
                _norm(parts["post_attention_layernorm"], hidden, normed),
                _product(mlp["gate_proj"], normed, gated),
                _product(mlp["up_proj"], normed, gated, GATE),
                _product(mlp["down_proj"], gated, hidden, ADD),
            ]
            layers.append((before, Projections(queries, keys, values, parts["self_attn"].scaling), after))
    except _NotStock:
        return None

    hidden.copy_(decoder.embed_tokens(ids).flatten(0, 1))
    tasks: list[Any] = []
    for index, (before, inputs, after) in enumerate(layers):
        tasks += *before, batch.native_step(index, inputs, attended), *after
    pool.run(tasks)
    return decoder.norm(hidden.view(*ids.shape, -1))


def _is_stock(kind: type[nn.Module]) -> bool:
    """A patch can copy a function's name and module, but not its globals."""
    return getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith(_STOCK)


def _parts(module: nn.Module, kind: str | tuple[str, ...]) -> dict[str, Any]:
    """The children of a module that runs its stock code."""
    own, stock = vars(module), type(module)
    is_changed = own["_forward_hooks"] or own["_forward_pre_hooks"] or type(own.get("forward")) not in _UNCHANGED
    if is_changed or not (stock.__name__.endswith(kind) and _is_stock(stock)):
        raise _NotStock
    return own["_modules"]


def _weight(module: nn.Module, kind: str) -> Tensor:
    if _parts(module, kind) or type(weight := module._parameters.get("weight")) not in PLAIN:
        raise _NotStock
    return weight  # type: ignore[return-value]


def _norm(module: Any, inputs: Tensor, out: Tensor) -> Norm:
    weight = _weight(module, "RMSNorm")
    if "variance_epsilon" not in vars(module) or not is_dense(weight, inputs.dtype, inputs.shape[-1]):
        raise _NotStock
    return Norm(inputs, weight, module.variance_epsilon, out)


def _product(module: Any, inputs: Tensor, out: Tensor, mode: int = STORE) -> Product:
    weight, bias = _weight(module, "Linear"), module._parameters.get("bias")
    if type(module) is not nn.Linear or not can_multiply(weight, bias, inputs.dtype, out.stride(0), inputs.stride(0)):
        raise _NotStock
    return Product(inputs, weight, bias, out, mode)
