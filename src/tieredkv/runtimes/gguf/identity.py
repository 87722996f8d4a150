"""Digests by which a state knows its GGUF file, and the file its scorer. None depends on a name, or on splitting."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tieredkv.runtimes.gguf.library import F32
from tieredkv.runtimes.gguf.metadata import Header, weights
from tieredkv.runtimes.norms import digest_of_norms

SAMPLES, SAMPLE_BYTES = 8, 64  # of each weight


def of_weights(parts: Sequence[Path], headers: Sequence[Header]) -> str:
    """Of the architecture's options, and a little of each weight as it is quantised."""
    values = headers[0].values
    options = sorted(each for each in values.items() if each[0].startswith(f"{values['general.architecture']}."))
    samples = sorted(
        repr((weight.name, weight.type, weight.nbytes)).encode()
        + b"".join(data[start : start + SAMPLE_BYTES].tobytes() for start in _spread(weight.nbytes))
        for weight, data in weights(parts, headers)
    )
    return hashlib.sha256(b"".join([repr(options).encode(), *samples])).hexdigest()[:32]


def as_overridden(digest: str, architecture: str, overrides: Mapping[str, Any]) -> str:
    """What a calibration is kept under. Overriding the architecture's options changes what the heads attend to."""
    options = sorted(each for each in overrides.items() if each[0].startswith(f"{architecture}."))
    return hashlib.sha256(repr((digest, options)).encode()).hexdigest()[:32] if options else digest


def of_source(parts: Sequence[Path], headers: Sequence[Header]) -> str:
    """Of the model that the file was made from, at any quantisation. Empty if its norms have no weights."""
    return digest_of_norms(
        data.view(np.float32)
        for weight, data in weights(parts, headers)
        if weight.type == F32 and weight.name.endswith("norm.weight")
    )


def _spread(nbytes: int) -> range:
    return range(0, nbytes, max(1, nbytes // SAMPLES))
