"""A small network for each KV head, which tells from a token's key and value how much it will be wanted."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from io import BytesIO

import numpy as np

from tieredkv.memory.formats import BF16, narrowed, widened
from tieredkv.memory.rules import HIGHEST_SCORE, LOWEST_SCORE
from tieredkv.memory.tensors import TensorFile, tensor_blocks

LOWEST, HIGHEST, LEVELS = LOWEST_SCORE, 4.0, 81  # the scores at which `shares` is tabulated


@dataclass(frozen=True, eq=False)
class Scorer:
    """A linear term, and beside it one hidden layer. It predicts the log of the most attention a token will get."""

    weights: np.ndarray  # [heads, 2 * width, 1 + hidden], for an unrotated key and its value
    biases: np.ndarray  # [heads, 1 + hidden]
    gains: np.ndarray  # [heads, hidden]
    shares: np.ndarray  # [heads, LEVELS]: of the tokens that it was fitted on, those above each level
    # [heads]: how far a logit moves if each dimension of a key moves by its standard deviation. Older files lack it.
    sensitivities: np.ndarray | None = None

    def of(self, heads: list[int]) -> "Scorer":
        """What a state needs to score these heads."""
        return Scorer(self.weights[heads], self.biases[heads], self.gains[heads], self.shares[heads])

    def serialised(self) -> bytes:
        narrow = {"weights": narrowed(self.weights, BF16), "shares": self.shares.astype(np.float16)}
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        return b"".join(tensor_blocks(arrays | narrow))


def predicted(vectors: np.ndarray, weights: np.ndarray, biases: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """[tokens], from one head's `vectors` [tokens, 2 * width] and its part of a Scorer."""
    sums = vectors @ weights + biases
    below = np.interp(sums[:, 1:], *_normal_distribution())
    return (sums[:, 0] + (sums[:, 1:] * below) @ gains).clip(LOWEST_SCORE, HIGHEST_SCORE)


@cache
def _normal_distribution() -> tuple[np.ndarray, np.ndarray]:
    """Some points, and the share of the distribution below each. It is a table because NumPy has no erf."""
    grid = np.linspace(-6, 6, 2049)
    return grid, np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in grid])


@lru_cache(maxsize=32)
def opened(data: bytes, heads: int, width: int) -> Scorer:
    """In float32. Raises ValueError unless `data` is a whole scorer of this size."""
    try:
        arrays = TensorFile(BytesIO(data), len(data)).read()
    except ValueError as error:
        raise ValueError(f"its scorer cannot be read: {error}") from None
    hidden = np.size(arrays.get("gains", ())) // max(1, heads)
    sizes: dict[str, tuple[int, ...]] = {"sensitivities": ()} if "sensitivities" in arrays else {}
    sizes |= {"weights": (2 * width, 1 + hidden), "biases": (1 + hidden,), "gains": (hidden,), "shares": (LEVELS,)}
    if {name: each.shape for name, each in arrays.items()} != {name: (heads, *size) for name, size in sizes.items()}:
        raise ValueError("its scorer is not of this model's size")
    arrays = {name: widened(each) for name, each in arrays.items()}
    if not all(np.isfinite(each).all() for each in arrays.values()):
        raise ValueError("its scorer holds NaN or infinity")
    return Scorer(**arrays)
