"""Reads and writes the safetensors format with no copy of a tensor, which the library of that name would make."""

import json
from math import prod
from typing import BinaryIO

import numpy as np

from tieredkv.container import Block
from tieredkv.memory.arena import zero_bytes
from tieredkv.memory.formats import BF16

_TYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U8": "u1"}
_DTYPES = {name: np.dtype(code) for name, code in _TYPES.items()} | {"BF16": BF16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MOST_LISTING_BYTES = 100_000_000  # the format's own limit


class TensorFile:
    """The next `size` bytes of `file`. Raises ValueError unless they are a whole safetensors file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MOST_LISTING_BYTES):
            raise ValueError("its list of tensors is longer than it can be")
        self._file, self._forms, end = file, dict[str, tuple[list[int], np.dtype]](), 0
        try:
            listing = json.loads(file.read(length))
            self.metadata: dict[str, str] = listing.pop("__metadata__", None) or {}
            for name, entry in sorted(listing.items(), key=lambda item: item[1]["data_offsets"]):
                shape, dtype = self._forms[name] = entry["shape"], _DTYPES[entry["dtype"]]
                is_shape = all(type(each) is int and each >= 0 for each in shape)
                if not is_shape or entry["data_offsets"] != [end, end := end + prod(shape) * dtype.itemsize]:
                    raise ValueError
            if not all(isinstance(value, str) for value in self.metadata.values()):
                raise ValueError
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise ValueError("its list of tensors cannot be read") from None
        if 8 + length + end != size:
            raise ValueError("its length is not that of its tensors")

    def read(self) -> dict[str, np.ndarray]:
        """All the tensors. Call it once."""
        tensors = {}
        for name, (shape, dtype) in self._forms.items():
            data = zero_bytes(prod(shape) * dtype.itemsize)
            self._file.readinto(data)  # type: ignore[attr-defined]
            tensors[name] = data.view(dtype).reshape(shape)
        return tensors


def tensor_blocks(tensors: dict[str, np.ndarray], metadata: dict[str, str] | None = None) -> list[Block]:
    """The file, in blocks that are the tensors' own memory. The widest types go first, so that all are aligned."""
    listing: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    blocks, end = [], 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets = [end, end := end + tensor.nbytes]
        listing[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        blocks.append(bytes_of(tensor))
    text = json.dumps(listing, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *blocks]


def bytes_of(tensor: np.ndarray) -> memoryview:
    return tensor.ravel().view(np.uint8).data
