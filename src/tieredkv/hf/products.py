"""16-bit matrix products on processors that would emulate them, several times slower than in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import binding
from torch import Tensor
from torch.overrides import TorchFunctionMode

LEAST_TOKENS = 32  # with few, widening the weights costs more than it saves
NATIVE = {torch.bfloat16: ("avx512bf16", "amx-bf16"), torch.float16: ("avx512fp16", "amx-fp16")}


def fastest_products(dtype: torch.dtype, device: torch.device, tokens: int) -> AbstractContextManager[Any]:
    """A context for one pass of `tokens` tokens. It changes results by no more than the order of a sum does."""
    return _Widened() if device.type == "cpu" and tokens >= LEAST_TOKENS and is_emulated(dtype) else nullcontext()


@cache
def is_emulated(dtype: torch.dtype) -> bool:
    features = binding.get_host_cpu_features()
    return dtype in NATIVE and features.get("avx2", False) and not any(map(features.get, NATIVE[dtype]))


class _Widened(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and all(map(_is_plain_half, args)):
            return function(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


def _is_plain_half(tensor: Tensor | None) -> bool:
    """Quantised weights are subclasses, with products of their own."""
    return tensor is None or (type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype in NATIVE)
