"""How the kernels are compiled and cached."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.ccallback import CFunc
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

from tieredkv.folders import cache_folder

# Numba checks only the file of the function that it caches, not the files of those that it calls.
_PACKAGE = Path(__file__).parents[2]
_CONSTANTS = ["kernels/rules.py", "state/layout.py", "state/quantise.py", "state/slots.py"]
_SOURCES = sorted([*_PACKAGE.glob("kernels/cpu/*.py"), *(_PACKAGE / name for name in _CONSTANTS)])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
_FOLDER = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / _DIGEST

# Everything but the assumption that there is no NaN: a bad number must not become a bad index.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}


def _kernel(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(function, fastmath=_FAST_MATH, error_model="numpy", nogil=True, **options)
    compiled._cache = _Cache(function)
    return compiled


class _Locator(UserProvidedCacheLocator):
    """Kernels are found by their source, so every installation of one version shares them."""

    def get_cache_path(self) -> str:
        return str(_FOLDER)

    def get_source_stamp(self) -> str:
        return _DIGEST

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)


class _Located(CompileResultCacheImpl):
    _locator_classes = [_Locator]


class _Cache(FunctionCache):
    """A file that is damaged, or cannot be written, costs a compilation and no more."""

    _impl_class = _Located

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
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


@intrinsic
def take_turn(typing: Any, address: Any) -> Any:
    """Add one to the integer at `address`, safely between threads, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(types.int64), generate


class Entry:
    """A signature for kernels that are called by address. They return 1, or 0 if they ran out of memory.

    Numba optimises a kernel again inside every caller. An address stops that, which halves the time to compile,
    and lets one block step serve every policy.
    """

    def __init__(self, *arguments: Any) -> None:
        self.signature = types.int64(*arguments)
        self._compiled: dict[Callable[..., int], CFunc] = {}
        self._lock = threading.Lock()  # a second compilation would free the first while it runs

        @intrinsic
        def call(typing: Any, address: Any, given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                kind = ir.FunctionType(ir.IntType(64), [context.get_value_type(each) for each in arguments])
                return builder.call(builder.inttoptr(args[0], kind.as_pointer()), unpack_tuple(builder, args[1]))

            return types.int64(types.int64, types.Tuple(arguments)), generate

        self.call = call

    def address(self, function: Callable[..., int]) -> int:
        if function in self._compiled:
            return self._compiled[function].address
        with self._lock:
            if function not in self._compiled:
                options = {"fastmath": _FAST_MATH, "error_model": "numpy"}
                compiled = CFunc(function, (self.signature.args, types.int64), locals={}, options=options)
                compiled._cache = _Cache(function)
                compiled.compile()
                self._compiled[function] = compiled
        return self._compiled[function].address
