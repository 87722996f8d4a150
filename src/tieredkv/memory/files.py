"""State files: one safetensors file, with a header and a checksum in its metadata.

A state that has an archive holds such a file inside a `container`.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tieredkv import container
from tieredkv.atomic import PRIVATE, replacing
from tieredkv.checked import Count, parsed
from tieredkv.container import Block, Container
from tieredkv.errors import StateError
from tieredkv.memory import migrations, recurrent, validity
from tieredkv.memory.arena import Arena, HeadGroup, Table
from tieredkv.memory.formats import DTYPES
from tieredkv.memory.tensors import TensorFile, bytes_of, tensor_blocks

_MEMORY_VERSION, _ADAPTIVE_VERSION = 3, 4  # a release that reads only 3 would take today's `adaptive` for damage
FORMAT_VERSION = max(container.SECTIONS_VERSION, _ADAPTIVE_VERSION)
FilePath = str | os.PathLike[str]
Source = FilePath | Container


@dataclass(frozen=True)
class Header:
    """Everything in a state file but its arenas."""

    model: str
    fingerprint: str
    dtype: str
    spec: str
    tokens_seen: Count
    rows: list[dict[str, Any]]  # a History each
    notes: dict[str, Any]
    budgets: tuple[tuple[tuple[str, Count], ...], ...] | None = None  # [layer][head]: its rule and its slots
    trained_length: Count | None = None
    weights: str | None = None  # where it is given, it and `adapters` know the model, and `fingerprint` does not
    adapters: str = ""
    kept: Count = 0  # pinned tokens that outlast the model's own window
    tables: list[tuple[HeadGroup, ...]] | None = None  # of each row
    allotment: dict[str, Any] | None = None  # a state with no tables has this for `budgets`
    unpinned: tuple[Count, ...] = ()  # each head's slots before `pin` took from them
    options: dict[str, str] = field(default_factory=dict)  # of the model's config, beside those in `weights`
    auto: bool = False  # the spec's budget was chosen by `budget=auto`, so the arenas may not have their full size yet
    provisional: str = ""  # if `budgets` wait for the model's calibration, the spec before any tokens were pinned
    bits: str = "8/4"  # what the spec's `bits=auto` stands for
    scorer: bytes = b""  # of the learned heads. It is stored as a tensor, so only `read` gives it
    recurrent: tuple[dict[str, Any], ...] = ()  # of each row of a hybrid. These too are stored as tensors


def serialised(header: Header, arenas: list[Arena]) -> list[Block]:
    """The file, in blocks."""
    described = vars(replace(header, tables=[arena.table.groups for arena in arenas]))
    tensors = recurrent.stored(described.pop("recurrent"))
    if scorer := described.pop("scorer"):
        tensors["scorer"] = np.frombuffer(scorer, np.uint8)
    tensors |= {f"arena.{row}": arena.in_numpy().data for row, arena in enumerate(arenas)}
    text = json.dumps(described, default=vars)
    version = _ADAPTIVE_VERSION if header.spec.startswith("adaptive:") else _MEMORY_VERSION
    return tensor_blocks(tensors, {"tieredkv": str(version), "header": text, "checksum": _checksum(text, tensors)})


def write(path: FilePath, header: Header, arenas: list[Arena]) -> None:
    """Replace `path` in one step, so that it is always either the old file or the whole new one."""
    with container.saving(path), replacing(path, PRIVATE) as file:
        file.writelines(serialised(header, arenas))


def read_header(path: Source) -> Header:
    with _opened(path) as source:
        return _header(path, source.metadata)


def read(path: Source) -> tuple[Header, dict[int, Arena]]:
    """The arenas are by row. One that has read only padding may have none."""
    with _opened(path) as source:
        metadata = source.metadata
        header, tensors = _header(path, metadata), source.read()
    if metadata.get("checksum") != _checksum(metadata["header"], tensors):
        raise StateError(f"{path} is damaged: its checksum does not match its contents")
    try:
        scorer = tensors.pop("scorer").tobytes() if "scorer" in tensors else b""
        states = recurrent.taken_from(tensors, len(header.rows))
        return replace(header, scorer=scorer, recurrent=states), _arenas(header, tensors)
    except (IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its tensors do not match its header ({error})") from None


def _arenas(header: Header, tensors: dict[str, np.ndarray]) -> dict[int, Arena]:
    dtype = DTYPES[header.dtype]
    arenas = migrations.arenas(header, tensors, dtype) if header.tables is None else {}
    for groups in header.tables or [arena.table.groups for arena in arenas.values()]:
        validity.check_groups(groups)
    if header.tables is not None:
        arenas = {row: Arena(Table(each, dtype), tensors[f"arena.{row}"]) for row, each in enumerate(header.tables)}
        sizes = {f"arena.{row}": ((arena.table.nbytes,), np.dtype(np.uint8)) for row, arena in arenas.items()}
        if sizes != {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}:
            raise ValueError("an arena has the wrong size or type")
    lengths = [row["length"] for row in header.rows]
    if not {row for row, length in enumerate(lengths) if length} <= arenas.keys() <= set(range(len(lengths))):
        raise ValueError("they are not those of its rows")
    for row, arena in arenas.items():
        validity.check_numbers(arena, lengths[row])
    return arenas


@contextmanager
def _opened(path: Source) -> Iterator[TensorFile]:
    with ExitStack() as stack:
        # Opening it as a container also says why a file cannot be opened.
        if found := path if isinstance(path, Container) else stack.enter_context(container.opened(path)):
            file, size = found.at_memory()
        else:
            file = stack.enter_context(Path(cast(FilePath, path)).open("rb"))
            size = os.fstat(file.fileno()).st_size
        try:
            yield TensorFile(file, size)
        except ValueError as error:
            raise StateError(f"{path} is truncated, damaged or not a state file ({error})") from error


def _header(path: Source, metadata: dict[str, str]) -> Header:
    if "tieredkv" not in metadata:
        raise StateError(f"{path} is a safetensors file, but not a tieredkv state")
    try:
        version = int(metadata["tieredkv"])
        if version > FORMAT_VERSION:
            raise StateError(
                f"{path} has the newer format {version}, and this reads {FORMAT_VERSION}: upgrade tieredkv"
            )
        header = parsed(Header, metadata["header"])
        _check(header, version)
    except (KeyError, ValueError) as error:
        raise StateError(f"{path} is damaged: its header cannot be read ({error})") from error
    if version == 1 and header.spec.startswith("adaptive:"):
        return replace(header, spec=f"{header.spec},bits=16,heads=uniform")
    return header


def _check(header: Header, version: int) -> None:
    if version < 1:
        raise ValueError(f"there is no format {version}")
    if header.dtype not in DTYPES:
        raise ValueError(f"dtype: it must be {' or '.join(DTYPES)}")
    validity.check_rows(header.rows, header.tokens_seen)


def _checksum(header: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode(errors="surrogatepass"))
    for name in sorted(tensors):
        digest.update(bytes_of(tensors[name]))
    return digest.hexdigest()
