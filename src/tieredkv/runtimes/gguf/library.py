"""llama.cpp's bindings, and the parts of ggml that they leave out. Importing it refuses a build that we do not know."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from importlib import import_module
from importlib.metadata import requires
from typing import Any

import psutil

from tieredkv.errors import UnsupportedError
from tieredkv.native import Threads

# The version that pyproject.toml pins. The hook rewrites ggml's nodes, so another one must pass `make test-llama`.
(BINDINGS,) = re.findall(r"llama-cpp-python==([\w.]+)", " ".join(requires("tieredkv") or ()))
F32, F16, I32 = 0, 1, 26  # ggml's types


def _bindings() -> Any:
    remedy = f"run pip install --force-reinstall --no-cache-dir llama-cpp-python=={BINDINGS}"
    try:
        found, bindings = import_module("llama_cpp").__version__, import_module("llama_cpp.llama_cpp")
    except (AttributeError, ImportError, OSError, RuntimeError) as error:  # such as a build for a GPU that is not here
        raise UnsupportedError(f"llama.cpp cannot be loaded ({error}): {remedy}") from None
    if found != BINDINGS:
        raise UnsupportedError(f"llama-cpp-python {found} is not supported: {remedy}")
    return bindings


api = _bindings()
# Only on Windows does a library hide the symbols of those that it links. Elsewhere, ggml by name is a second copy.
_NAMES = ("ggml", "ggml-base", "ggml-cpu") if sys.platform == "win32" else ()
_LIBRARIES = [api._lib, *(api.load_shared_library(name, api._base_path) for name in _NAMES)]
POOL = Threads.pool_of(_LIBRARIES[-1])  # ggml's OpenMP
BUILD = BINDINGS, api.llama_version(), api._lib._name  # LLAMA_CPP_LIB_PATH can name another library


class Node(ctypes.Structure):
    """struct ggml_tensor."""


Node._fields_ = [
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),  # sizes, fastest first
    ("nb", c_size_t * 4),  # strides in bytes
    ("op", c_int),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(Node) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
]


class _InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A function of ggml's, with its C types."""
    (library, *_) = (each for each in _LIBRARIES if hasattr(each, name))
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


@contextmanager
def scratch(nbytes: int) -> Iterator[int]:
    """A ggml context, for a few tensors of our own."""
    context = ggml("ggml_init", c_void_p, _InitParams)(_InitParams(nbytes, None, False))
    try:
        yield context
    finally:
        ggml("ggml_free", None, c_void_p)(context)


def new_tensor(context: int, kind: int, *sizes: int) -> Node:
    make = ggml("ggml_new_tensor", POINTER(Node), c_void_p, c_int, c_int, POINTER(c_int64))
    return make(context, kind, len(sizes), (c_int64 * len(sizes))(*sizes)).contents


def op_named(name: str) -> int:
    name_of = ggml("ggml_op_name", c_char_p, c_int)
    return next(op for op in range(256) if name_of(op) == name.encode())


def default_threads() -> int:
    """OMP_NUM_THREADS, or else the physical cores that this process may use."""
    if (given := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdecimal() and int(given):
        return int(given)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def silence_log() -> None:
    """Any C function that ignores its arguments will do. One in Python would swallow Ctrl-C."""
    api.llama_log_set(ctypes.cast(api.llama_time_us, api.llama_log_callback), None)


def _load_back_end() -> None:
    """llama.cpp itself reads this variable only if no back end is built into it."""
    if (path := os.environ.get("GGML_BACKEND_PATH")) and not ggml("ggml_backend_load", c_void_p, c_char_p)(
        os.fsencode(path)
    ):
        raise UnsupportedError(f"llama.cpp cannot load the back end {path}, which GGML_BACKEND_PATH names")


def _require_layout() -> None:
    """Have ggml fill in a custom op, and find each thing where the hook will look for it."""
    make = ggml("ggml_custom_4d", POINTER(Node), c_void_p, c_int, *[c_int64] * 4, c_void_p, c_int, *_CUSTOM)
    with scratch(1 << 16) as context:
        source = new_tensor(context, F32, 2)
        node = make(context, F16, 2, 3, 5, 7, (c_void_p * 1)(ctypes.addressof(source)), 1, 11, 13, 17).contents
        ggml("ggml_set_name", c_void_p, POINTER(Node), c_char_p)(node, b"known")
        found = node.type, node.ne[:], node.nb[:], node.op, node.op_params[:6:2], node.name, node.data
        data = ggml("ggml_get_data", c_void_p, POINTER(Node))(node)
        wanted = F16, [2, 3, 5, 7], [2, 4, 12, 60], op_named("CUSTOM"), [11, 13, 17], b"known", data
        if found != wanted or ctypes.cast(node.src[0], c_void_p).value != ctypes.addressof(source):
            raise UnsupportedError("this build of llama.cpp lays out its tensors in a way that is not supported")


_CUSTOM = c_void_p, c_int, c_void_p  # a custom op's function, its number of threads, and its argument
_require_layout()
silence_log()
_load_back_end()
api.llama_backend_init()
