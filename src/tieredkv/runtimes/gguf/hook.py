"""The memory in place of llama.cpp's attention, with no change to llama.cpp.

Its scheduler shows a callback each node of a graph before the graph runs. Ours turns each attention into a custom op
that runs the layer's step on ggml's threads, and sets all positions to 0, so that keys and queries come unrotated.
llama.cpp's own cache is emptied before each batch, and so holds that batch's keys and values from its first slot on.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numba import carray

from tieredkv.kernels.cpu.jit import address_of, call, inner, pointer
from tieredkv.kernels.cpu.job import STEP
from tieredkv.kernels.cpu.step import step_layer
from tieredkv.kernels.cpu.workspace import Workspaces
from tieredkv.memory.codecs import FLOAT16, FLOAT32
from tieredkv.runtimes.gguf.library import Node, op_named

_OPS = {"flash": "FLASH_ATTN_EXT", "rope": "ROPE", "custom": "CUSTOM", "none": "NONE"}
_FUNCTIONS = "attend", "step_layer", "in_python"
_STATE = np.dtype(
    [(name, "i8") for name in (*_OPS, *_FUNCTIONS, "steps", "step_bytes", "workspaces", "layer", "layers", "tokens")]
)
# The parts of a Node that are used here. A custom op's parameters begin as its function, threads and argument.
_FIELDS = {"ne": ("i8", 4), "nb": ("i8", 4), "op": "i4", "op_params": ("i4", 16), "src": ("i8", 10), "data": "i8"}
_NODE = np.dtype(
    {
        "names": list(_FIELDS),
        "formats": list(_FIELDS.values()),
        "offsets": [getattr(Node, name).offset for name in _FIELDS],
        "itemsize": ctypes.sizeof(Node),
    }
)
_PARAMETERS = Node.op_params.offset
_FUNCTION, _THREADS, _ARGUMENT, _STEP = range(4)
_YARN, _MAGNITUDE = 7, 8  # among RoPE's parameters
_INT = 0xFFFFFFFF  # C passes a bool or an int in the low bits of a register, and anything in the rest
_Callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


class Hook:
    """Give a context `callback` and `argument`, and before each batch call `natively` or enter `in_python`."""

    def __init__(self, layers: int) -> None:
        self._state = np.zeros(1, _STATE)
        known = {name: op_named(op) for name, op in _OPS.items()}
        for name, value in (known | {"attend": address_of(_attend), "step_layer": address_of(step_layer)}).items():
            self._state[name] = value
        self.callback, self.argument, self._layers = address_of(_rewire), self._state.ctypes.data, layers
        self._changing = self._state.view(np.int64)[len(_OPS) + 2 :]
        self._workspaces = Workspaces(0, 0)

    def natively(self, steps: np.ndarray, workspace_bytes: int, tokens: int, threads: int) -> None:
        """`steps` are int64 [layers, words]: each a STEP, whose tensors are filled in here, and its SPANs."""
        if threads > self._workspaces.threads or workspace_bytes > self._workspaces.nbytes:
            self._workspaces = Workspaces(threads, max(workspace_bytes, self._workspaces.nbytes))
        self._changing[:] = 0, steps.ctypes.data, steps.strides[0], self._workspaces.address, 0, self._layers, tokens

    @contextmanager
    def in_python(self, attend: Callable[[Node], bool]) -> Iterator[None]:
        """The graph pauses at each attention, for `attend` to fill the node. False ends the batch there."""
        callback = _Callback(lambda node, *_: attend(Node.from_address(node)))
        self._changing[:] = int.from_bytes(bytes(callback), sys.byteorder), 0, 0, 0, 0, 0, 0
        yield


def _rewire(address: int, ask: int, state_at: int, _: int) -> int:
    """ggml's evaluation callback. A graph that is used again still has its changes."""
    state, node = carray(pointer(state_at), 1, _STATE)[0], _node(address)
    if not ask & 0xFF:
        return call(state.in_python, address, 0, 0, 0)
    if node.op == state.rope:
        positions, scales = _node(node.src[1]), carray(pointer(address + _PARAMETERS), 16, np.float32)
        carray(pointer(positions.data), positions.ne[0], np.int32)[:] = 0
        if node.data == _node(node.src[0]).data and scales[_YARN] == 0 and scales[_MAGNITUDE] == 1:
            node.op = state.none
        return 0
    words = carray(pointer(address + _PARAMETERS), 4, np.int64)
    if node.op != state.flash and (node.op != state.custom or words[_FUNCTION] != state.attend):
        return 0
    node.op, words[_FUNCTION], words[_THREADS], words[_ARGUMENT], words[_STEP] = (
        state.custom,
        state.attend,
        -1,
        state_at,
        0,
    )
    # The kernels trust their sizes. A layer that is left out leaves the step undone.
    if state.layer == state.layers or node.ne[2] != state.tokens:
        return state.in_python != 0
    words[_STEP] = state.steps + state.layer * state.step_bytes
    state.layer += 1
    step, q, k, v = (
        carray(pointer(words[_STEP]), 1, STEP)[0],
        _node(node.src[0]),
        _node(node.src[1]),
        _node(node.src[2]),
    )
    step.q, step.q_format, step.q_token, step.q_head = q.data, FLOAT32, q.nb[1], q.nb[2]
    step.k, step.k_format, step.k_token, step.k_head = k.data, FLOAT16, k.nb[1], k.nb[2]
    step.v, step.v_format, step.v_token, step.v_head = v.data, FLOAT16, v.nb[1], v.nb[2]
    step.out, step.out_format, step.out_token, step.out_head = node.data, FLOAT32, node.nb[2], node.nb[1]
    return 0


def _attend(address: int, thread: int, threads: int, state_at: int) -> int:
    """The custom op, which each of ggml's threads calls."""
    state, step = carray(pointer(state_at), 1, _STATE)[0], carray(pointer(address + _PARAMETERS), 4, np.int64)[_STEP]
    return call(state.step_layer, step, state.workspaces, thread & _INT, threads & _INT) if step else 1


@inner
def _node(address: int) -> np.void:
    return carray(pointer(address), 1, _NODE)[0]
