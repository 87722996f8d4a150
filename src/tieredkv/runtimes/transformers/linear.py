"""Products in 16 bits, on an x86 processor that has no instructions for them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tieredkv.native.library import FEATURES, Feature

FEW = 32  # tokens. Past here, widening the weights costs less than it saves
NATIVE = {torch.bfloat16: Feature.BFLOAT16_PRODUCTS, torch.float16: Feature.FLOAT16_PRODUCTS}
PLAIN = (Tensor, nn.Parameter)  # quantised weights are subclasses, with products of their own


def is_x86() -> bool:
    return Feature.AVX2 in FEATURES


def is_native(dtype: torch.dtype) -> bool:
    return NATIVE[dtype] in FEATURES


def is_emulated(dtype: torch.dtype) -> bool:
    """Whether products in this 16-bit type are several times slower than in float32."""
    return dtype in NATIVE and is_x86() and not is_native(dtype)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a CPU. It changes results by no more than the order of a sum does."""
    if not is_emulated(weight.dtype) or inputs.numel() <= FEW * weight.shape[1]:
        return F.linear(inputs, weight, bias)
    return F.linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)
