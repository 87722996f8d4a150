"""A GGUF file's header: reading it as ggml does, and writing one."""

import ctypes
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tieredkv.errors import InputError
from tieredkv.runtimes.gguf.library import ggml

MAGIC, ALIGNMENT = b"GGUF", 32
_VALUES_START = 16  # after the magic, the version and the number of tensors
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("Q")
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}


class Weight(NamedTuple):
    name: str
    type: int
    start: int  # in the file
    nbytes: int
    shape: tuple[int, ...]  # four sizes, fastest first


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
        start = ggml("gguf_get_data_offset", c_size_t, c_void_p)(context)
        with path.open("rb") as file:
            header = Header(dict(_values(file.read(start))), _weights(context, start))
    finally:
        ggml("gguf_free", None, c_void_p)(context)
    if size < (whole := max((each.start + each.nbytes for each in header.weights), default=0)):
        raise InputError(f"{path} is cut short: it has {size:,} of its {whole:,} bytes")
    return header


def weights(parts: Sequence[Path], headers: Sequence[Header]) -> Iterator[tuple[Weight, np.ndarray]]:
    """Each with its bytes."""
    for path, header in zip(parts, headers, strict=True):
        data = np.memmap(path, mode="r")
        yield from ((weight, data[weight.start : weight.start + weight.nbytes]) for weight in header.weights)


def first_values(data: bytes) -> dict[str, Any]:
    """Those that lie whole within the first bytes of a file, which may be any file."""
    values = {}
    with suppress(KeyError, OverflowError, ValueError, struct.error):
        for key, value in _values(data) if data.startswith(MAGIC) else ():
            values[key] = value
    return values


def _values(data: bytes) -> Iterator[tuple[str, Any]]:
    """Asking ggml for each token of a vocabulary would take twice as long."""
    at = _VALUES_START

    def numbers(dtype: str, count: int) -> list[Any]:
        nonlocal at
        found = np.frombuffer(data, dtype, count, at)
        at += found.nbytes
        return found.tolist()

    def strings(count: int) -> list[str]:
        nonlocal at
        found, length_at = [], _LENGTH.unpack_from
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            found.append(data[start:at])
        if at > len(data):
            raise ValueError("a string is cut short")
        if b"\0" in b"".join(found):  # llama.cpp takes each for a C string
            found = [each.partition(b"\0")[0] for each in found]
        return _text(b"\0".join([*found, b""])).split("\0")[:-1]

    def listed(kind: int, count: int) -> list[Any]:
        return strings(count) if kind == _STRING else numbers(_NUMBERS[kind], count)

    for _ in range(*numbers("u8", 1)):
        (key,), (kind,) = strings(1), numbers("u4", 1)
        yield key, listed(*numbers("u4", 1), *numbers("u8", 1)) if kind == _ARRAY else listed(kind, 1)[0]


def _weights(context: int, start: int) -> list[Weight]:
    results = {"name": c_char_p, "type": c_int, "offset": c_size_t, "size": c_size_t}
    name, kind, offset, size = (ggml(f"gguf_get_tensor_{of}", each, c_void_p, c_int64) for of, each in results.items())
    shape = ggml("gguf_get_tensor_ne", POINTER(c_int64), c_void_p, c_int64)
    return [
        Weight(
            *(_text(name(context, at)), kind(context, at), start + offset(context, at), size(context, at)),
            tuple(shape(context, at)[:4]),
        )
        for at in range(ggml("gguf_get_n_tensors", c_int64, c_void_p)(context))
    ]


def encoded(header: Header) -> bytes:
    """The start of a file. Its weights follow in order, each padded to ALIGNMENT."""
    values = {key: value for key, value in header.values.items() if key != "general.alignment"}
    pieces = [MAGIC, struct.pack("<IQQ", 3, len(header.weights), len(values))]
    pieces += [_encoded_string(key) + _encoded_value(value) for key, value in values.items()]
    offset = 0
    for weight in header.weights:
        pieces += [_encoded_string(weight.name), struct.pack("<I4QIQ", 4, *weight.shape, weight.type, offset)]
        offset += weight.nbytes + -weight.nbytes % ALIGNMENT
    data = b"".join(pieces)
    return data + bytes(-len(data) % ALIGNMENT)


def _encoded_string(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def _encoded_value(value: Any) -> bytes:
    """In the type that llama.cpp expects of such a value."""
    is_list = isinstance(value, list)
    items = value if is_list else [value]
    if not items or isinstance(items[0], str):
        kind, data = _STRING, b"".join(map(_encoded_string, items))
    else:
        dtype = {bool: "?", float: "f4", int: "i4" if is_list or value < 0 else "u4"}[type(items[0])]
        if dtype in ("i4", "u4") and max(map(abs, items)) > np.iinfo(dtype).max:
            dtype = "i8" if min(items) < 0 else "u8"
        kind, data = next(kind for kind, each in _NUMBERS.items() if each == dtype), np.array(items, dtype).tobytes()
    return (struct.pack("<IIQ", _ARRAY, kind, len(items)) if is_list else struct.pack("<I", kind)) + data


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
