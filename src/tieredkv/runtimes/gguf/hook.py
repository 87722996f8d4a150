"""The memory in place of llama.cpp's attention, with no change to llama.cpp. csrc/ggml.cpp explains how."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tieredkv import native
from tieredkv.native.library import core
from tieredkv.runtimes.gguf.library import POOL, Node, ggml, op_named
from tieredkv.runtimes.gguf.offload import ACCELERATOR, devices
from tieredkv.runtimes.gguf.probe import Layer

_OPS = "NONE", "ROPE", "FLASH_ATTN_EXT", "CUSTOM", "MUL_MAT"  # in the order of tkv_ggml_ops
_FUNCTIONS = "buffer_is_host", "tensor_get", "tensor_set", "buffer_name"  # in the order of tkv_ggml_functions
_Attend = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)


class Hook:
    """Give a context `callback` and `argument`, and before each batch call `natively` or enter `in_python`."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        ops = np.array([op_named(name) for name in _OPS], np.int32)
        if devices(ACCELERATOR):  # BLAS takes products in the CPU's own buffers, and would abort on a custom op
            ops[_OPS.index("MUL_MAT")] = -1
        functions = [ctypes.cast(ggml(f"ggml_backend_{name}", None), ctypes.c_void_p) for name in _FUNCTIONS]
        self.callback = core.tkv_hook_node
        self.argument = core.tkv_hook_new(ops.ctypes.data, (ctypes.c_void_p * 5)(*functions, POOL))
        native.require_memory(self.argument)
        weakref.finalize(self, core.tkv_hook_free, self.argument).atexit = False
        self._steps = np.zeros(len(layers), native.STEP)
        for name in ("scale", "softcap", "neighbours"):
            self._steps[name] = [getattr(layer, name) for layer in layers]
        self._layer_numbers = np.arange(len(layers))

    def natively(self, spans: np.ndarray, tokens: int, threads: int) -> None:
        """`spans` are contiguous SPANs [layers, rows]. The caller keeps them and their Layers until the batch ends."""
        steps = self._steps
        steps["spans"], steps["rows"] = spans.ctypes.data + spans.strides[0] * self._layer_numbers, spans.shape[1]
        native.require_memory(core.tkv_hook_begin(self.argument, steps.ctypes.data, len(steps), tokens, threads))

    @property
    def is_done(self) -> bool:
        """Whether every layer of the batch that `natively` began has taken its step."""
        return core.tkv_hook_done(self.argument)

    @contextmanager
    def in_python(self, attend: Callable[[Node], bool], threads: int) -> Iterator[None]:
        """The graph pauses at each attention, for `attend` to fill the node. False ends the batch there."""
        callback = _Attend(lambda node: attend(Node.from_address(node)))
        core.tkv_hook_pause(self.argument, callback, threads)
        yield
