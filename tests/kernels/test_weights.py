"""The core's product of tokens with Q8_0 weights is held to one in float64."""

import ctypes

import numpy as np
import pytest

from tieredkv.native import library
from tieredkv.runtimes.gguf import hook as hooks
from tieredkv.runtimes.gguf.library import Node, op_named

NONE, ROPE, ATTENTION, CUSTOM, PRODUCT = OPS = np.arange(5, dtype=np.int32)  # the hook is told ggml's numbers
F32, Q8_0 = 0, 8
BLOCK = np.dtype([("scale", "f2"), ("codes", "i1", 32)])
IS_HOST = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda buffer: True)
FUNCTIONS = np.array([ctypes.cast(IS_HOST, ctypes.c_void_p).value, 0, 0, 0, 0], np.uint64)  # the rest are for a device


class WholeNode(Node):
    _fields_ = [("extra", ctypes.c_void_p)]


class LoadedCore:
    """The core in this process. tests/core has the same methods for one in another."""

    def put(self, array):
        return array.ctypes.data

    def get(self, address, array):
        pass

    def call(self, name, *arguments):
        function = getattr(library.core, name)
        return function(*(arguments if function.argtypes else map(ctypes.c_void_p, arguments)))

    def new_hook(self, ops):
        return library.core.tkv_hook_new(ops.ctypes.data, FUNCTIONS.ctypes.data)

    def run_custom_op(self, node):
        function, _, argument = (ctypes.c_int64 * 3).from_buffer(Node.from_address(node).op_params)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(function)(
            node, 0, 1, argument
        )


@pytest.fixture
def core():
    return LoadedCore()


def product(core, blocks, inputs):
    """[tokens, outputs], by way of the hook, as llama.cpp would have it run."""
    out = np.full((len(inputs), len(blocks)), np.nan, np.float32)
    nodes = [WholeNode(type=Q8_0), WholeNode(type=F32), WholeNode(type=F32, op=PRODUCT)]
    for node, array, width in zip(nodes, (blocks, inputs, out), (inputs.shape[1],) * 2 + (len(blocks),), strict=True):
        node.ne[:], node.nb[:2], node.data = (width, len(array), 1, 1), array.strides[::-1], core.put(array)
    *sources, result = (np.frombuffer(node, np.uint8) for node in nodes)
    nodes[2].src[:2] = [ctypes.cast(core.put(each), ctypes.POINTER(Node)) for each in sources]
    hook, address = core.new_hook(OPS), core.put(result)
    try:
        core.call("tkv_hook_pause", hook, 0, 3)
        core.call("tkv_hook_node", address, 1, hook)
        core.get(address, result)
        if nodes[2].op == PRODUCT:
            pytest.skip("this build leaves the product to llama.cpp")
        core.run_custom_op(address)
        assert core.call("tkv_hook_done", hook)
    finally:
        core.call("tkv_hook_free", hook)
    core.get(nodes[2].data, out)
    return out


def random_weights(outputs, width):
    generator, blocks = np.random.default_rng(0), np.empty((outputs, width // 32), BLOCK)
    blocks["scale"] = generator.lognormal(-7, 1, blocks.shape) * generator.choice([-1, 1], blocks.shape)
    blocks["codes"] = generator.integers(-128, 128, blocks["codes"].shape)
    return blocks


def widened(blocks):
    return (blocks["scale"][..., None].astype(np.float64) * blocks["codes"]).reshape(len(blocks), -1)


@pytest.mark.parametrize(
    ("tokens", "outputs", "width"),
    [
        (5, 1, 32),
        (6, 47, 64),
        (7, 131, 960),
        (16, 6, 8192),
        (32, 1, 32),
        (33, 47, 64),
        (49, 49, 128),
        (100, 203, 576),
        (33, 96, 8192),
    ],
)
def test_the_error_is_small_beside_the_lengths_of_the_rows(core, tokens, outputs, width):
    blocks, inputs = random_weights(outputs, width), np.random.default_rng(1).standard_normal((tokens, width), "f4")
    weights = widened(blocks)
    inputs[1, 5] = 3000  # as in a model's first token
    inputs[2], inputs[3], inputs[4] = 0, weights[0], -1e6 * weights[0]  # the last two give the largest sums
    lengths = np.linalg.norm(inputs, axis=1)[:, None] * np.linalg.norm(weights, axis=1)
    assert (np.abs(product(core, blocks, inputs) - inputs @ weights.T) <= 1e-4 * lengths).all()


def test_a_token_alone_gets_what_it_gets_with_a_draft(core):
    blocks, inputs = random_weights(65, 576), np.random.default_rng(1).standard_normal((5, 576), "f4")
    alone = product(core, blocks, inputs[:1])
    assert alone.all() and np.array_equal(alone, product(core, blocks, inputs)[:1])


@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("tokens", [9, 40])
def test_a_bad_number_spoils_its_own_token_or_output_and_no_other(core, tokens, number):
    blocks, inputs = random_weights(50, 64), np.random.default_rng(1).standard_normal((tokens, 64), "f4")
    inputs[7, 9] = blocks["scale"][11, 1] = number
    expected = (np.arange(tokens) != 7)[:, None] & (np.arange(50) != 11)
    np.testing.assert_array_equal(np.isfinite(product(core, blocks, inputs)), expected)


@pytest.mark.skipif(not library.BUILD.startswith("avx"), reason="only these builds take products")
@pytest.mark.parametrize(("accelerators", "op"), [([], "CUSTOM"), (["BLAS"], "MUL_MAT")])
def test_products_are_left_to_a_blas_back_end(accelerators, op, monkeypatch):
    """It would abort at a custom op."""
    monkeypatch.setattr(hooks, "devices", lambda kind: accelerators)
    monkeypatch.setattr(hooks, "ggml", lambda name, result: IS_HOST)
    weights, inputs = (WholeNode(type=kind, ne=(64, 64, 1, 1), nb=(4,)) for kind in (Q8_0, F32))
    node, hook = WholeNode(op=op_named("MUL_MAT")), hooks.Hook([])
    node.src[:2] = [ctypes.cast(ctypes.addressof(each), ctypes.POINTER(Node)) for each in (weights, inputs)]
    LoadedCore().call("tkv_hook_node", ctypes.addressof(node), 1, hook.argument)
    assert node.op == op_named(op)
