"""Faster linear layers on x86 processors. They change results by no more than the order of a sum does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import binding
from torch import Tensor, nn

FEW = 8  # up to here a product waits on memory, and our kernel is the faster
FEW_IF_EMULATED = 32  # past here widening the weights costs less than it saves
NATIVE = {torch.bfloat16: ("avx512bf16", "amx-bf16"), torch.float16: ("avx512fp16", "amx-fp16")}
_PLAIN = (Tensor, nn.Parameter)  # quantised weights are subclasses, with products of their own

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@cache
def is_x86() -> bool:
    return binding.get_host_cpu_features().get("avx2", False)


@cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether products in this 16-bit type are several times slower than in float32."""
    return dtype in NATIVE and is_x86() and not any(map(binding.get_host_cpu_features().get, NATIVE[dtype]))


def best_product(dtype: torch.dtype, tokens: int) -> Product | None:
    """For a CPU. None leaves it to torch."""
    few = tokens <= (FEW_IF_EMULATED if is_emulated(dtype) else FEW)
    if few and is_x86() and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
        from tieredkv.kernels.cpu.linear import linear  # Numba is slow to import, and a GPU does not need it

        return linear
    return _widened if is_emulated(dtype) and not few else None


@contextmanager
def fastest_products(layers: list[nn.Linear], dtype: torch.dtype, device: torch.device, tokens: int) -> Iterator[None]:
    """A context for one pass of `tokens` tokens. A layer whose `forward` someone has replaced is left alone."""
    product = best_product(dtype, tokens) if device.type == "cpu" else None
    ours = [layer for layer in layers if "forward" not in vars(layer)] if product else []
    try:
        for layer in ours:
            vars(layer)["forward"] = partial(_forward, product, layer)
        yield
    finally:
        for layer in ours:
            vars(layer).pop("forward", None)


def linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [each for each in module.modules() if type(each) is nn.Linear]


def _forward(product: Any, layer: nn.Linear, input: Tensor) -> Tensor:
    weight: Any
    try:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]  # the quick way
    except KeyError:  # pruned or parametrised
        weight, bias = layer.weight, layer.bias
    plain = type(weight) in _PLAIN and type(input) in _PLAIN and weight.is_cpu
    return (product if plain else F.linear)(input, weight, bias)


def _widened(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)
