"""State files: one safetensors file, with a header and a checksum in its metadata."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tieredkv.atomic import replace_file
from tieredkv.errors import StateError

FORMAT_VERSION = 2
FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Header:
    """Everything in a state file but its tensors."""

    model: str
    fingerprint: str
    dtype: str
    spec: str
    tokens_seen: int
    rows: list[dict[str, int]]
    notes: dict[str, str]
    allotment: dict[str, Any] | None = None
    trained_length: int | None = None  # for those who look at a state without its model


def write(path: FilePath, header: Header, tensors: dict[str, Tensor]) -> None:
    """Replace `path` in one step, so that it is always either the old file or the whole new one."""
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    text = json.dumps(asdict(header))
    metadata = {"tieredkv": str(FORMAT_VERSION), "header": text, "checksum": _checksum(text, tensors)}
    try:
        replace_file(path, safetensors.torch.save(tensors, metadata))
    except OSError as error:
        raise StateError(f"cannot save the state to {path}: {error.strerror}") from error


def read_header(path: FilePath) -> Header:
    with _opened(path) as file:
        return _header(path, file.metadata())


def read(path: FilePath) -> tuple[Header, dict[str, Tensor]]:
    with _opened(path) as file:
        metadata = file.metadata()
        header = _header(path, metadata)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if metadata.get("checksum") != _checksum(metadata["header"], tensors):
        raise StateError(f"{path} is damaged: its checksum does not match its contents")
    if int(metadata["tieredkv"]) == 1:  # all the heads of a layer were one part
        tensors = {".0.".join(name.rsplit(".", 1)): tensor for name, tensor in tensors.items()}
    return header, tensors


@contextmanager
def _opened(path: FilePath) -> Iterator[Any]:
    try:
        Path(path).open("rb").close()  # safetensors' own errors do not say why a file cannot be opened
        with safe_open(path, "pt") as file:
            yield file
    except OSError as error:
        raise StateError(f"cannot open the state {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise StateError(f"{path} is truncated, damaged or not a state file ({error})") from error


def _header(path: FilePath, metadata: dict[str, str] | None) -> Header:
    if not metadata or "tieredkv" not in metadata:
        raise StateError(f"{path} is a safetensors file, but not a tieredkv state")
    try:
        version = int(metadata["tieredkv"])
        if version > FORMAT_VERSION:
            raise StateError(
                f"{path} has the newer format {version}, and this reads {FORMAT_VERSION}: upgrade tieredkv"
            )
        header = Header(**json.loads(metadata["header"]))
        if version == 1 and header.spec.startswith("adaptive:"):
            return replace(header, spec=f"{header.spec},bits=16,heads=uniform")
        return header
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its header cannot be read") from error


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
