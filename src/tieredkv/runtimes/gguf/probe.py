"""What each attention layer is like, read from the graph that llama.cpp builds for it."""

import ctypes
import math
import struct
from ctypes import POINTER, c_int, c_void_p
from dataclasses import dataclass

import numpy as np

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.gguf.library import F16, F32, I32, Node, api, ggml, new_tensor, op_named, scratch
from tieredkv.runtimes.gguf.model import Context, Model

NEIGHBOURS, HALVES = 0, 2  # ggml's modes of RoPE: which dimensions make a pair
_SEVERAL_AXES = 8, 40  # these pair halves too, and give a token of text the same position on each axis
_KINDS = {
    "is recurrent": api.llama_model_is_recurrent,
    "has an encoder": api.llama_model_has_encoder,
    "is a diffusion model": api.llama_model_is_diffusion,
}


@dataclass(frozen=True)
class Layer:
    heads: int  # KV heads
    group: int
    width: int
    scale: float
    softcap: float
    frequencies: tuple[float, ...]
    neighbours: int  # the leading pairs that lie side by side, which the memory lays out as two halves
    window: int  # 0 if it has none
    longest: int  # the trained length, as far as its rotation tells; else 0


class Probe:
    """A stock context that notes the layers of each graph. Its errors say what the model has that is not served."""

    def __init__(self, model: Model, threads: int) -> None:
        for kind, applies in _KINDS.items():
            if applies(model.handle):
                raise UnsupportedError(f"it {kind}")
        self._model, self._flash, self._rope = model, op_named("FLASH_ATTN_EXT"), op_named("ROPE")
        self._nodes: list[tuple[Node, list[Node], int]] = []  # each attention, its rotations, and the slots it sees
        self._rotations: list[Node] = []
        callback = api.ggml_backend_sched_eval_callback(self._note)
        self.context = Context(model, 0, threads, callback, sequences=2 if model.is_hybrid else 1)
        if not self.context.memory:
            raise UnsupportedError("it is an encoder, and writes no text")

    def layers(self) -> tuple[Layer, ...]:
        window, context = api.llama_model_n_swa(self._model.handle), self.context
        context.clear()
        context.decode([0, 0, 0], [2])
        if any(node.ne[2] != 3 for node, *_ in self._nodes):
            raise UnsupportedError("it has layers that attend only for the last tokens, by another layer's keys")
        if window > 3:
            if not api.llama_memory_can_shift(context.memory):
                raise UnsupportedError("its sliding window cannot be examined")
            # The next token is then one past the window from the first, and just within it from the second.
            api.llama_memory_seq_add(context.memory, 0, 2, 3, window - 3)
        self._nodes.clear()
        context.decode([0], [0])
        is_whole = self._model.is_hybrid or len(self._nodes) == api.llama_model_n_layer(self._model.handle)
        if not (self._nodes and is_whole):
            raise UnsupportedError("not all of its layers have plain attention")
        return tuple(self._layer(*each, window) for each in self._nodes)

    def _note(self, address: int, ask: bool, _: int) -> bool:
        node = Node.from_address(address)
        if node.op == self._rope:
            self._rotations.append(node)
        elif node.op == self._flash:
            mask = node.src[3] and node.src[3].contents  # of the first token
            seen = np.isfinite(_numbers(mask, np.float16)[: mask.ne[0]]).sum() if mask else 0
            self._nodes.append((node, self._rotations[-2:], int(seen)))  # any before those shifted the cache
            self._rotations = []
        return False

    def _layer(self, node: Node, rotations: list[Node], seen: int, window: int) -> Layer:
        queries, keys, values = (node.src[index].contents for index in range(3))
        scale, slope, softcap = struct.unpack_from("3f", node.op_params)
        width, heads = keys.ne[0], keys.ne[2]
        features = {
            "ALiBi": slope,
            "keys and values of different widths": values.ne[0] != width or values.ne[2] != heads,
            "attention that is neither causal nor a sliding window": seen not in (3, 4),
            "attention in an unknown layout": (queries.type, keys.type, values.type) != (F32, F16, F16),
            "an unknown kind of RoPE": {each.op_params[2] for each in rotations} - {NEIGHBOURS, HALVES, *_SEVERAL_AXES},
        }
        if found := [name for name, is_there in features.items() if is_there]:
            raise UnsupportedError(f"it has {found[0]}")
        # Queries come before keys, and are always there.
        rotation = next((each for each in rotations if each.ne[2] == 1), None)
        frequencies = _frequencies(rotation, width) if rotation else ()
        mode = rotation.op_params[2] if rotation else api.llama_model_rope_type(self._model.handle)
        neighbours = (len(frequencies) or width // 2) if mode == NEIGHBOURS else 0
        geometry = heads, queries.ne[2] // heads, width, scale, softcap
        return Layer(*geometry, frequencies, neighbours, window * (seen == 3), _longest(rotation) if rotation else 0)


def _frequencies(rotation: Node, width: int) -> tuple[float, ...]:
    """ggml itself rotates a vector to position 1, so every kind of scaling comes out as it does there."""
    pairs, mode = rotation.op_params[1] // 2, rotation.op_params[2]
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if mode != NEIGHBOURS:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    with scratch(1 << 22) as context:
        vector, position = new_tensor(context, F32, width), new_tensor(context, I32, 1)
        _numbers(vector, np.float32)[:] = 0
        _numbers(vector, np.float32)[first] = 1
        axes = new_tensor(context, I32, 4)
        _numbers(axes, np.int32)[:] = 1, 1, 1, 0  # as llama.cpp places text
        rope = ggml("ggml_rope", POINTER(Node), c_void_p, POINTER(Node), POINTER(Node), c_int, c_int)
        node = rope(context, vector, position, 2 * pairs, HALVES).contents
        graph = ggml("ggml_new_graph", c_void_p, c_void_p)(context)
        ggml("ggml_build_forward_expand", None, c_void_p, POINTER(Node))(graph, node)
        node.op_params, node.src[1], node.src[2] = rotation.op_params, ctypes.pointer(axes), rotation.src[2]
        ggml("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)(context, graph, 1)
        rotated = _numbers(node, np.float32).tolist()
    return tuple(map(math.atan2, rotated[second], rotated[first]))


def _longest(rotation: Node) -> int:
    original, (_, scale, is_yarn) = rotation.op_params[4], struct.unpack_from("3f", rotation.op_params, 20)
    return round(original / scale) if is_yarn else 0


def _numbers(node: Node, dtype: type) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * (node.nb[3] * node.ne[3])).from_address(node.data), dtype)
