"""Changes to a traced step that make inductor's code faster, and leave its result the same up to rounding."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses import FakeTensor

from tieredkv.runtimes.transformers import operators
from tieredkv.runtimes.transformers.linear import is_x86

STREAMS = 4  # a core reads memory half as fast again from several places at once
LARGE = 8 << 20  # bytes of weights, from which a product is left to PyTorch
_KEEP_ZERO = {"contiguous", "expand", "float", "getitem", "repeat_interleave", "sin", "to", "transpose", "unsqueeze"}
_PRODUCTS = (operator.mul, operator.matmul)


def optimise(module: fx.GraphModule) -> None:
    _drop_rotation(module.graph)
    for node in list(module.graph.find_nodes(op="call_function", target=F.linear)):
        _replace_product(node)
    module.recompile()


def _drop_rotation(graph: fx.Graph) -> None:
    """At position 0 the sines are zero, and so is the half of RoPE that they multiply."""
    zeros = {node for node in graph.find_nodes(op="call_function", target=operators.begin) if not node.args[3]}
    for node in list(graph.nodes):
        operands = [each for each in node.args if isinstance(each, fx.Node)]
        if node.target is torch.cat:
            is_zero = zeros.issuperset(node.all_input_nodes)
        elif node.target in _PRODUCTS:
            is_zero = not zeros.isdisjoint(operands)
        else:
            is_zero = getattr(node.target, "__name__", node.target) in _KEEP_ZERO and node.args[0] in zeros
        if is_zero:
            zeros.add(node)
        elif node.target is operator.add and len(operands) == 2 and operands[1] in zeros:
            whole, kept = _example(node), _example(operands[0])
            if (whole.dtype, str(whole.shape)) == (kept.dtype, str(kept.shape)):
                node.replace_all_uses_with(operands[0])
                _erase_unused(node)


def _erase_unused(node: fx.Node) -> None:
    """The node, and the steps of the rotation that only it used."""
    if not node.users and (node.target in (operator.add, operator.mul, operator.neg, operator.getitem, torch.cat)):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _replace_product(node: fx.Node) -> None:
    """A small product with one token becomes sums, which inductor fuses."""
    examples = [_example(each) for each in node.all_input_nodes]
    plain = all(type(each) is FakeTensor and each.is_cpu and each.dtype == examples[0].dtype for each in examples)
    if node.kwargs or not plain or not is_x86() or examples[0].dtype == torch.float64:
        return
    one_token = all(isinstance(size, int) and size == 1 for size in examples[0].shape[:-1])
    if not one_token or examples[1].nbytes >= LARGE:
        return
    with node.graph.inserting_before(node):
        tracer = fx.proxy.GraphAppendingTracer(node.graph)
        given: list[Any] = [*node.args, None]
        inputs, weight, bias = (each and fx.Proxy(each, tracer) for each in given[:3])
        outputs, width = examples[1].shape
        sums = _sums(inputs, weight, outputs, width, _parts(node)).view(*examples[0].shape[:-1], -1)
        result = (sums if bias is None else sums + bias.float()).to(examples[0].dtype)
    result.node.meta = node.meta
    node.replace_all_uses_with(result.node)
    node.graph.erase_node(node)


def _parts(node: fx.Node) -> int:
    """Products of one input and size share a loop, so between them they need no more than STREAMS parts."""
    source, size = node.all_input_nodes[0], _example(node).shape
    sizes = [_example(user).shape for user in source.users if user.target is F.linear]
    parts = max(1, STREAMS // source.meta.setdefault("tieredkv_sizes", sizes).count(size))
    return parts if size[-1] % parts == 0 else 1


def _sums(inputs: Any, weight: Any, outputs: int, width: int, parts: int) -> Any:
    # as_strided makes inductor store the input, where it would compute it again for every output.
    stored, rows = inputs.float().reshape(width).clone().as_strided((width,), (1,)), outputs // parts
    sums = [(stored * weight.narrow(0, part * rows, rows).float()).sum(-1) for part in range(parts)]
    # `cat` would make a view of its buffer for each part on every step, in Python.
    index = stored.tracer.create_proxy("call_function", torch.arange, (parts,), {"device": "cpu"}).view(-1, 1)
    joined = sums[0]
    for part in range(1, parts):
        joined = torch.where(index == part, sums[part], joined)
    return joined


def _example(node: fx.Node) -> Any:
    return node.meta["example_value"]
