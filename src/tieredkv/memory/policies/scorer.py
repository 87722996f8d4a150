"""A small network for each KV head, which tells from a token's key and value how much it will be wanted."""

from dataclasses import dataclass
from functools import lru_cache

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from tieredkv.memory.rules import HIGHEST_SCORE, LOWEST_SCORE

LOWEST, HIGHEST, LEVELS = LOWEST_SCORE, 4.0, 81  # the scores at which `shares` is tabulated


@dataclass(frozen=True, eq=False)
class Scorer:
    """A linear term, and beside it one hidden layer. It predicts the log of the most attention a token will get."""

    weights: Tensor  # [heads, 2 * width, 1 + hidden], for an unrotated key and its value
    biases: Tensor  # [heads, 1 + hidden]
    gains: Tensor  # [heads, hidden]
    shares: Tensor  # [heads, LEVELS]: of the tokens that it was fitted on, those above each level

    def __call__(self, vectors: Tensor) -> Tensor:
        """[heads, tokens, 2 * width] -> [heads, tokens]."""
        sums = torch.baddbmm(self.biases[:, None], vectors, self.weights)
        return (sums[..., 0] + (F.gelu(sums[..., 1:]) * self.gains[:, None]).sum(-1)).clamp(LOWEST, HIGHEST_SCORE)

    def of(self, heads: Tensor) -> "Scorer":
        return Scorer(**{name: tensor[heads] for name, tensor in vars(self).items()})

    def serialised(self) -> bytes:
        tensors = vars(self) | {"weights": self.weights.bfloat16(), "shares": self.shares.half()}
        return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def opened(data: bytes, heads: int, width: int, device: str = "cpu") -> Scorer:
    """Raises ValueError unless `data` is a whole scorer of this size."""
    try:
        tensors = {name: tensor.float() for name, tensor in safetensors.torch.load(data).items()}
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"its scorer cannot be read: {error}") from None
    hidden = tensors.get("gains", torch.empty(0, device="cpu")).numel() // max(1, heads)
    sizes = {"weights": (2 * width, 1 + hidden), "biases": (1 + hidden,), "gains": (hidden,), "shares": (LEVELS,)}
    if {name: each.shape for name, each in tensors.items()} != {name: (heads, *size) for name, size in sizes.items()}:
        raise ValueError("its scorer is not of this model's size")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("its scorer holds NaN or infinity")
    return Scorer(**{name: tensor.to(device) for name, tensor in tensors.items()})
