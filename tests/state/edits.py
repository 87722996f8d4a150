"""State files that someone has edited, with their checksums made right."""

import json

import safetensors.torch
import torch

from tieredkv.checked import parsed
from tieredkv.memory import files
from tieredkv.memory.arena import Table
from tieredkv.memory.formats import DTYPES
from tieredkv.torch.arena import TensorArena


def contents(path):
    """The header as plain JSON, and the tensors."""
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["header"]), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def fields(header, tensors):
    """Views of the first row's arena, by layer, first head and name."""
    groups = parsed(files.Header, json.dumps(header)).tables[0]
    arena = TensorArena(Table(groups, DTYPES[header["dtype"]]), tensors["arena.0"])
    found = ((group, *item) for index, group in enumerate(groups) for item in arena.fields(index).items())
    return {(group.layer, group.heads[0], name): view for group, name, view in found if view.numel()}


def forged(header, tensors, version=3):
    text = json.dumps(header)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    as_bytes = {name: tensor.flatten().view(torch.uint8).numpy() for name, tensor in tensors.items()}
    metadata = {"tieredkv": str(version), "header": text, "checksum": files._checksum(text, as_bytes)}
    return safetensors.torch.save(tensors, metadata)


def put(tree, place, value):
    """`place` is a sequence of keys and indices."""
    for key in place[:-1]:
        tree = tree[key]
    tree[place[-1]] = value
