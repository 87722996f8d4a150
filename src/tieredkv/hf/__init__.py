"""The seam with transformers: the only code that knows its internals."""

from tieredkv.hf.attaching import attach, calibrate, detach, load
from tieredkv.hf.cache import TieredCache
from tieredkv.hf.compiled import CompiledStep
from tieredkv.hf.families import trained_length
from tieredkv.hf.versions import cache_argument, input_device

__all__ = [
    "CompiledStep",
    "TieredCache",
    "attach",
    "cache_argument",
    "calibrate",
    "detach",
    "input_device",
    "load",
    "trained_length",
]
