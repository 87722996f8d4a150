"""Faster linear layers on x86 processors. They change results by no more than the order of a sum does."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from llvmlite import binding
from torch import Tensor, nn

FEW = 8  # up to here a product waits on memory, and our kernel is the faster
FEW_IF_EMULATED = 32  # past here widening the weights costs less than it saves
NATIVE = {torch.bfloat16: ("avx512bf16", "amx-bf16"), torch.float16: ("avx512fp16", "amx-fp16")}
PLAIN = (Tensor, nn.Parameter)  # quantised weights are subclasses, with products of their own

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@cache
def _features() -> dict[str, bool]:
    try:
        return binding.get_host_cpu_features()  # torch 2.9 has no public call for this
    except RuntimeError:  # LLVM cannot list them on every processor
        return {}


def is_x86() -> bool:
    return _features().get("avx2", False)


def is_native(dtype: torch.dtype) -> bool:
    return any(map(_features().get, NATIVE[dtype]))


def is_emulated(dtype: torch.dtype) -> bool:
    """Whether products in this 16-bit type are several times slower than in float32."""
    return dtype in NATIVE and is_x86() and not is_native(dtype)


def suits_kernel(dtype: torch.dtype, tokens: int) -> bool:
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and is_x86() and tokens <= (FEW_IF_EMULATED if is_emulated(dtype) else FEW)


def best_linear(dtype: torch.dtype, tokens: int) -> Linear:
    """For a CPU."""
    if suits_kernel(dtype, tokens):
        from tieredkv.kernels.cpu.linear import linear  # Numba is slow to import, and a GPU does not need it

        return linear
    return _widened if is_emulated(dtype) and tokens > FEW_IF_EMULATED else F.linear


def _widened(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)
