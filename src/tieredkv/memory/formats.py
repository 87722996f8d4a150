"""The types in which a memory stores numbers, and the codecs of a bank's vectors."""

from dataclasses import dataclass

import numpy as np

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT8, INT4 = range(6)  # how a table names a format
# NumPy has no bfloat16, and ml_dtypes takes a second to import. So it is two opaque bytes: see `widened`, `narrowed`.
BF16 = np.dtype("V2")
DTYPES = {"float32": np.dtype("f4"), "bfloat16": BF16, "float16": np.dtype("f2"), "float64": np.dtype("f8")}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = dict(zip(DTYPES.values(), (FLOAT32, BFLOAT16, FLOAT16, FLOAT64), strict=True))
SCALE_BYTES = 2
LEAST_SCALE = 1e-30
SPREAD_FLOOR = 0.02  # of the mean variance, for a dimension that happens not to vary in the opening


@dataclass(frozen=True)
class Codec:
    """A bfloat16 scale, then 8 or 4 bits a number. At 4 bits the low halves hold the first half of the vector."""

    id: int
    bits: int

    def nbytes(self, width: int) -> int:
        return SCALE_BYTES + -(-width * self.bits // 8)

    def scales(self, packed: np.ndarray) -> np.ndarray:
        """They are finite if the vectors were."""
        return packed[..., :SCALE_BYTES].copy().view(BF16)


CODECS = {"8": Codec(INT8, 8), "4": Codec(INT4, 4)}  # by their names in a spec and in a file


def precise(dtype: np.dtype) -> np.dtype:
    """The type of the logits, biases and statistics of a memory that stores its vectors in `dtype`."""
    return dtype if dtype.itemsize > 4 else DTYPES["float32"]


def widened(numbers: np.ndarray) -> np.ndarray:
    """A copy in float32."""
    if numbers.dtype != BF16:
        return numbers.astype(np.float32)
    return (numbers.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def narrowed(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in `dtype`, rounded to the nearest and on a tie to the even."""
    if dtype != BF16:
        return numbers.astype(dtype)
    bits = numbers.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16).view(BF16)


def is_finite(numbers: np.ndarray) -> bool:
    """Compares their bits as integers, since NumPy is slow with 16-bit floats."""
    signed, unsigned = f"i{numbers.itemsize}", f"u{numbers.itemsize}"
    above, below = narrowed(np.array([np.inf, -np.inf]), numbers.dtype).view(unsigned)
    return bool(numbers.view(signed).max(initial=0) < above and numbers.view(unsigned).max(initial=0) < below)
