"""How the kernels are compiled and cached. The only use of Numba's private classes is here."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from tieredkv.folders import cache_folder

# Numba checks only the file of the function that it caches, not the files of those that it calls.
_PACKAGE = Path(__file__).parents[2]
_CONSTANTS = ["torch/convention.py", "memory/rules.py"]
_CONSTANTS += [f"memory/{name}.py" for name in ("codecs", "layout", "table")]
_SOURCES = sorted([*_PACKAGE.glob("kernels/cpu/*.py"), *(_PACKAGE / name for name in _CONSTANTS)])


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


_DIGEST = _digest(_SOURCES)
_FOLDER = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / _DIGEST

# Everything but the assumption that there is no NaN: a bad number must not become a bad index.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}
_WORD = ir.IntType(64)
_COMPILED: dict[Callable[..., int], tuple[int, CFunc]] = {}
_COMPILING = threading.Lock()


def _kernel(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(function, fastmath=_FAST_MATH, error_model="numpy", nogil=True, **options)
    compiled._cache = _Cache(function)
    return compiled


class _Locator(UserProvidedCacheLocator):
    """Kernels are found by their source, so every installation of one version shares them."""

    def get_cache_path(self) -> str:
        return str(_FOLDER)

    def get_source_stamp(self) -> str:
        return _stamp(Path(self._py_file).parent)

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)


@cache
def _stamp(folder: Path) -> str:
    """A runtime's own kernels depend on its folder too."""
    return _digest([*_SOURCES, *sorted(set(folder.glob("*.py")) - set(_SOURCES))])


class _Located(CompileResultCacheImpl):
    _locator_classes = [_Locator]


class _Cache(FunctionCache):
    """A file that is damaged, or cannot be written, costs a compilation and no more."""

    _impl_class = _Located

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba would first import all that it can compile, and SciPy, which takes longer than all the loading.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # a damaged file raises whatever its parser does
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, data)


def inner(function: Callable[..., Any]) -> Any:
    """A kernel that only other kernels call. Leaving out its Python wrapper shortens compilation."""
    return _kernel(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def threaded(function: Callable[..., Any]) -> Any:
    return _kernel(function, parallel=True, no_cfunc_wrapper=True)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def apply(typing: Any, address: Any, value: Any) -> Any:
        """Returns what the int64 at `address` held."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, builder.inttoptr(args[0], _WORD.as_pointer()), args[1], "acq_rel")

        return types.int64(types.int64, types.int64), generate

    return apply


atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")


@intrinsic
def atomic_load(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def call(typing: Any, address: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Call the C function at `address`. Numba would optimise a kernel again inside every caller; this stops that."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(_WORD, [_WORD] * 4).as_pointer()), args[1:])

    return types.int64(*[types.int64] * 5), generate


def address_of(function: Callable[[int, int, int, int], int]) -> int:
    """Compile it as a C function of four int64. One that raises returns 0."""
    if function not in _COMPILED:
        with _COMPILING:  # a second compilation would free the first while it runs
            if function not in _COMPILED:
                options = {"fastmath": _FAST_MATH, "error_model": "numpy"}
                compiled = CFunc(function, ((types.int64,) * 4, types.int64), locals={}, options=options)
                compiled._cache = _Cache(function)
                compiled.compile()
                _COMPILED[function] = compiled.address, compiled
    return _COMPILED[function][0]
