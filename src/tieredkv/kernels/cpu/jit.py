"""How the kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

from tieredkv.folders import cache_folder

# Numba checks only the file of the function that it caches, not the files of those that it calls.
_PACKAGE = Path(__file__).parents[2]
_CONSTANTS = ["kernels/rules.py", "memory/layout.py", "memory/quantise.py", "memory/slots.py"]
_SOURCES = sorted([*_PACKAGE.glob("kernels/cpu/*.py"), *(_PACKAGE / name for name in _CONSTANTS)])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
_FOLDER = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / _DIGEST

# Everything but the assumption that there is no NaN: a bad number must not become a bad index.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}


def _kernel(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(function, fastmath=_FAST_MATH, error_model="numpy", nogil=True, **options)
    _enable_caching(compiled, function)
    return compiled


class _Cache(FunctionCache):
    """A file that is damaged, or cannot be written, costs a compilation and no more."""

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


def _enable_caching(compiled: Any, function: Callable[..., Any]) -> None:
    """Without a folder that can be written to, each process compiles for itself."""
    config: Any = numba.config
    usual, config.CACHE_DIR = config.CACHE_DIR, str(_FOLDER)
    with suppress(RuntimeError):
        cache = _Cache(function)
        if _DIGEST in cache.cache_path:  # Numba's other choices of folder could hold stale kernels
            compiled._cache = cache
    config.CACHE_DIR = usual


def inner(function: Callable[..., Any]) -> Any:
    """A kernel that only other kernels call. Leaving out its Python wrapper shortens compilation."""
    return _kernel(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def threaded(function: Callable[..., Any]) -> Any:
    return _kernel(function, parallel=True)


@intrinsic
def take_turn(typing: Any, counter: Any) -> Any:
    """Add one to `counter[0]`, safely between threads, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", first, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


class Entry:
    """A signature for kernels that are called by address. They return 1, or 0 if they ran out of memory.

    Numba optimises a kernel again inside every caller. An address stops that, which halves the time to compile,
    and lets one block step serve every policy.
    """

    def __init__(self, *arguments: Any) -> None:
        self.signature = types.int64(*arguments)
        self._compiled: dict[Callable[..., int], CFunc] = {}

        @intrinsic
        def call(typing: Any, address: Any, given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                kind = ir.FunctionType(ir.IntType(64), [context.get_value_type(each) for each in arguments])
                return builder.call(builder.inttoptr(args[0], kind.as_pointer()), unpack_tuple(builder, args[1]))

            return types.int64(types.int64, types.Tuple(arguments)), generate

        self.call = call

    def address(self, function: Callable[..., int]) -> int:
        if function not in self._compiled:
            options = {"fastmath": _FAST_MATH, "error_model": "numpy"}
            compiled = CFunc(function, (self.signature.args, types.int64), locals={}, options=options)
            _enable_caching(compiled, function)
            compiled.compile()
            self._compiled[function] = compiled
        return self._compiled[function].address
