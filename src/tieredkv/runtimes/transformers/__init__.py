"""The seam with transformers: the only code that knows its internals."""

from tieredkv.runtimes.transformers.attachment import (
    attach,
    attach_with,
    calibrate,
    calibration_of,
    detach,
    load,
    load_for,
)
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.compiled import CompiledStep
from tieredkv.runtimes.transformers.families import trained_length
from tieredkv.runtimes.transformers.passes import predict, read
from tieredkv.runtimes.transformers.versions import cache_argument, input_device

__all__ = [
    "CompiledStep",
    "TieredCache",
    "attach",
    "attach_with",
    "cache_argument",
    "calibrate",
    "calibration_of",
    "detach",
    "input_device",
    "load",
    "load_for",
    "predict",
    "read",
    "trained_length",
]
