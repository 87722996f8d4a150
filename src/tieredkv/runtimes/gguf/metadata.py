"""A GGUF file's header, as ggml reads it."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tieredkv.errors import InputError
from tieredkv.runtimes.gguf.library import ggml

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}


class Weight(NamedTuple):
    name: str
    type: int
    start: int  # in the file
    nbytes: int


class Header(NamedTuple):
    values: dict[str, Any]
    weights: list[Weight]


class _Options(ctypes.Structure):
    _fields_ = [("no_alloc", c_bool), ("ctx", c_void_p)]


def read(path: Path) -> Header:
    """Raises InputError unless the file is GGUF, and as long as its header says."""
    try:
        with path.open("rb") as file:
            magic, size = file.read(len(MAGIC)), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if magic != MAGIC:
        raise InputError(f"{path} is not a GGUF file")
    context = ggml("gguf_init_from_file", c_void_p, c_char_p, _Options)(os.fsencode(path), _Options(True, None))
    if not context:
        raise InputError(f"{path} is damaged, or too new for this llama.cpp: its header cannot be read")
    try:
        header = Header(_values(context), _weights(context))
    finally:
        ggml("gguf_free", None, c_void_p)(context)
    if size < (whole := max((each.start + each.nbytes for each in header.weights), default=0)):
        raise InputError(f"{path} is cut short: it has {size:,} of its {whole:,} bytes")
    return header


def _getters(**results: Any) -> list[Any]:
    return [ggml(f"gguf_get_{name}", result, c_void_p, c_int64) for name, result in results.items()]


def _values(context: int) -> dict[str, Any]:
    key, kind_of, element, count = _getters(key=c_char_p, kv_type=c_int, arr_type=c_int, arr_n=c_size_t)
    string, number, numbers = _getters(val_str=c_char_p, val_data=c_void_p, arr_data=c_void_p)
    string_at = ggml("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)

    def listed(address: int, kind: int, length: int) -> list[Any]:
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(ctypes.string_at(address, length * dtype.itemsize), dtype).tolist()

    def value(at: int) -> Any:
        if (kind := kind_of(context, at)) != _ARRAY:
            return _text(string(context, at)) if kind == _STRING else listed(number(context, at), kind, 1)[0]
        if (kind := element(context, at)) == _STRING:
            return [_text(string_at(context, at, index)) for index in range(count(context, at))]
        return listed(numbers(context, at), kind, count(context, at))

    return {_text(key(context, at)): value(at) for at in range(ggml("gguf_get_n_kv", c_int64, c_void_p)(context))}


def _weights(context: int) -> list[Weight]:
    name, kind, offset, size = _getters(
        tensor_name=c_char_p, tensor_type=c_int, tensor_offset=c_size_t, tensor_size=c_size_t
    )
    start = ggml("gguf_get_data_offset", c_size_t, c_void_p)(context)
    return [
        Weight(_text(name(context, at)), kind(context, at), start + offset(context, at), size(context, at))
        for at in range(ggml("gguf_get_n_tensors", c_int64, c_void_p)(context))
    ]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
