"""Loads the build of the C++ core that suits this processor, and declares the functions of csrc/tieredkv.h."""

import ctypes
import os
from ctypes import c_bool, c_float, c_int64, c_void_p
from enum import IntFlag
from pathlib import Path

from tieredkv.errors import UnsupportedError

VARIABLE = "TIEREDKV_CPU"  # names a build, in place of the fastest


class Feature(IntFlag):
    """An instruction set."""

    AVX2 = 1
    AVX512 = 2  # with its integer dot products
    BFLOAT16_PRODUCTS = 4
    FLOAT16_PRODUCTS = 8


# Fastest first, with what each needs. A machine has only the builds for its own kind of processor.
_BUILDS = {"avx512": Feature.AVX512, "avx2": Feature.AVX2, "neon": Feature(0), "portable": Feature(0)}

# Each function's result, and then its arguments.
_SIGNATURES = {
    "tkv_layer_new": (c_void_p, c_void_p, c_int64, c_void_p),
    "tkv_layer_free": (None, c_void_p),
    "tkv_layer_score": (c_bool, c_void_p, c_int64, c_float, c_int64, c_void_p, c_void_p, c_void_p),
    "tkv_attend": (c_bool, c_void_p, c_int64, c_void_p),
    "tkv_tape_new": (c_void_p, c_int64, c_int64),
    "tkv_tape_free": (None, c_void_p),
    "tkv_take_back": (c_bool, c_void_p, c_int64, c_int64, c_void_p),
    "tkv_repack": (c_bool, c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p),
    "tkv_features": (c_int64,),
    "tkv_hook_new": (c_void_p, c_void_p, c_void_p),
    "tkv_hook_free": (None, c_void_p),
    "tkv_hook_begin": (c_bool, c_void_p, c_void_p, c_int64, c_int64, c_int64),
    "tkv_hook_done": (c_bool, c_void_p),
    "tkv_hook_pause": (None, c_void_p, c_void_p, c_int64),
}


def path_of(build: str) -> Path:
    return Path(__file__).with_name(f"core-{build}.so")  # the same ending on every system


def load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnsupportedError(f"the C++ core cannot be loaded ({error}): install tieredkv again") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


FEATURES = Feature(load(path_of("portable")).tkv_features())
USABLE = [name for name, needs in _BUILDS.items() if needs in FEATURES and path_of(name).exists()]
BUILD = os.environ.get(VARIABLE) or USABLE[0]
if BUILD not in USABLE:
    raise UnsupportedError(f"on this machine {VARIABLE} must be {' or '.join(USABLE)}, not {BUILD!r}")
core = load(path_of(BUILD))
