"""How the kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

from tieredkv.folders import cache_folder

# Numba checks only the file of the function that it caches, not the files of those that it calls.
_PACKAGE = Path(__file__).parents[2]
_SOURCES = sorted([*_PACKAGE.glob("kernels/**/*.py"), *_PACKAGE.glob("memory/*.py")])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
_FOLDER = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / _DIGEST

# Everything but the assumption that there is no NaN: a bad number must not become a bad index.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}


def kernel(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(function, fastmath=_FAST_MATH, error_model="numpy", nogil=True, **options)
    config: Any = numba.config
    usual, config.CACHE_DIR = config.CACHE_DIR, str(_FOLDER)
    with suppress(RuntimeError):  # no folder can be written to, so each process compiles for itself
        compiled.enable_caching()
    config.CACHE_DIR = usual
    return compiled


def inner(function: Callable[..., Any]) -> Any:
    """A kernel that only other kernels call. Leaving out its Python wrapper shortens compilation."""
    return kernel(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def threaded(function: Callable[..., Any]) -> Any:
    return kernel(function, parallel=True)
