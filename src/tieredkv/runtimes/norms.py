"""A digest that a model has in every runtime and at every quantisation, since none quantises the weights of norms."""

import hashlib
from collections.abc import Iterable

import numpy as np


def digest_of_norms(weights: Iterable[np.ndarray]) -> str:
    """Of float32 vectors, in no order and to the precision of bfloat16. Empty if there are none."""
    halves = sorted(_bfloat16(each.view(np.uint32)).tobytes() for each in weights)
    return hashlib.sha256(b"".join(halves)).hexdigest()[:32] if halves else ""


def _bfloat16(bits: np.ndarray) -> np.ndarray:
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
