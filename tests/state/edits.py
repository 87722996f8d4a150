"""State files that someone has edited, with their checksums made right."""

import json

import safetensors.torch
import torch

from tieredkv.state import files


def contents(path):
    """The header as plain JSON, and the tensors."""
    header, tensors = files.read(path)
    return json.loads(json.dumps(vars(header))), {name: tensor.clone() for name, tensor in tensors.items()}


def forged(header, tensors):
    text = json.dumps(header)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    metadata = {"tieredkv": "3", "header": text, "checksum": files._checksum(text, tensors)}
    return safetensors.torch.save(tensors, metadata)


def put(tree, place, value):
    """`place` is a sequence of keys and indices."""
    for key in place[:-1]:
        tree = tree[key]
    tree[place[-1]] = value
