"""The file of a state that has an archive: its passages, then the file that the memory alone would be.

It is a safetensors file of three byte strings: the `settled` passages, the `recent` ones and the `memory`. Its header
has a fixed size within one sector, so writing the header moves the file from one whole state to the next. That lets a
save add passages in place, at a cost that does not depend on how many there are.
"""

import json
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tieredkv.atomic import PRIVATE, remove_drafts, replacing
from tieredkv.errors import StateError

if sys.platform != "win32":
    import fcntl

VERSION = 3
FilePath = str | os.PathLike[str]
_HEADER_BYTES = 512
_LENGTH = struct.pack("<Q", _HEADER_BYTES - 8)
_BLOCK = 1 << 18


class Log(NamedTuple):
    """What identifies the passages in a file."""

    nbytes: int = 0
    checksum: int = 0

    def extended(self, data: bytes) -> "Log":
        return Log(self.nbytes + len(data), zlib.crc32(data, self.checksum))


class Layout(NamedTuple):
    """Offsets count from the end of the header. `recent` follows `settled` directly, except in the middle of a save."""

    log: Log
    settled: int  # bytes
    recent_at: int
    memory_bytes: int

    @property
    def memory_at(self) -> int:
        return self.recent_at + self.log.nbytes - self.settled

    @property
    def end(self) -> int:
        return self.memory_at + self.memory_bytes

    def header(self) -> bytes:
        edges = {"settled": (0, self.settled), "recent": (self.recent_at, self.memory_at)}
        edges["memory"] = (self.memory_at, self.end)
        tensors = {name: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for name, (a, b) in edges.items()}
        metadata = {"tieredkv": str(VERSION), "passages": str(self.log.checksum)}
        return (_LENGTH + json.dumps({"__metadata__": metadata} | tensors).encode()).ljust(_HEADER_BYTES)


class Container:
    def __init__(self, path: FilePath, file: BinaryIO, layout: Layout) -> None:
        self.path, self.log, self._file, self._layout = path, layout.log, file, layout

    def __str__(self) -> str:
        return str(self.path)

    def passages(self) -> Iterator[bytes]:
        """In blocks. The checksum is tested after the last."""
        layout, log = self._layout, Log()
        for first, end in ((0, layout.settled), (layout.recent_at, layout.memory_at)):
            for start in range(first, end, _BLOCK):
                log = log.extended(block := self._read(start, min(_BLOCK, end - start)))
                yield block
        if log != self.log:
            raise StateError(f"{self.path} is damaged: the checksum of its archive does not match")

    def memory(self, most: int | None = None) -> bytes:
        size = self._layout.memory_bytes
        return self._read(self._layout.memory_at, size if most is None else min(most, size))

    def _read(self, start: int, count: int) -> bytes:
        self._file.seek(_HEADER_BYTES + start)
        return self._file.read(count)


@contextmanager
def opened(path: FilePath) -> Iterator[Container | None]:
    """None for a file of another kind. While it is open, no save changes it in place."""
    try:
        with Path(path).open("rb") as file:
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_SH)
            layout = _layout(path, file)
            yield layout and Container(path, file, layout)
    except OSError as error:
        raise StateError(f"cannot open the state {path}: {error.strerror or error}") from error


@contextmanager
def saving(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(f"cannot save the state to {path}: {error.strerror}") from error


def write(path: FilePath, passages: Iterable[bytes], memory: bytes) -> Log:
    """Replace `path` in one step."""
    with saving(path), replacing(path, PRIVATE) as file:
        log = Log()
        file.seek(_HEADER_BYTES)
        for data in passages:
            file.write(data)
            log = log.extended(data)
        file.write(memory)
        file.seek(0)
        file.write(Layout(log, log.nbytes, log.nbytes, len(memory)).header())
    return log


def extend(path: FilePath, log: Log, passages: bytes, memory: bytes) -> Log | None:
    """Add `passages` to a file that holds `log`, and replace its memory. None if it must be written anew instead."""
    if sys.platform == "win32":
        return None
    try:
        file = Path(path).open("r+b")  # noqa: SIM115 (only a failure to open is caught)
    except OSError:
        return None
    with saving(path), file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            old = _layout(path, file)
        except (OSError, StateError):
            return None
        # Another name of the file, as backups make, must keep the old state.
        if not old or old.log != log or old.recent_at != old.settled or os.fstat(file.fileno()).st_nlink > 1:
            return None
        new = Layout(log.extended(passages), log.nbytes, log.nbytes, len(memory))
        # The old memory is in the way, so the new state is first made whole beyond it.
        for layout in (new._replace(recent_at=max(old.end, new.end)), new):
            _write_through(file, _HEADER_BYTES + layout.recent_at, passages, memory)
            _write_through(file, 0, layout.header())
        file.truncate(_HEADER_BYTES + new.end)
    remove_drafts(path)
    return new.log


def _write_through(file: BinaryIO, start: int, *blocks: bytes) -> None:
    file.seek(start)
    file.writelines(blocks)
    file.flush()
    os.fsync(file.fileno())


def _layout(path: FilePath, file: BinaryIO) -> Layout | None:
    header = file.read(_HEADER_BYTES)
    if not header.startswith(_LENGTH + f'{{"__metadata__": {{"tieredkv": "{VERSION}", "passages"'.encode()):
        return None
    try:
        found = json.loads(header[len(_LENGTH) :])
        (_, settled), (recent_at, memory_at), (_, end) = (
            map(int, found[name]["data_offsets"]) for name in ("settled", "recent", "memory")
        )
        log = Log(settled + memory_at - recent_at, int(found["__metadata__"]["passages"]))
        layout = Layout(log, settled, recent_at, end - memory_at)
        if layout.header() != header or not 0 <= settled <= recent_at <= memory_at <= end:
            raise ValueError
    except (ArithmeticError, KeyError, TypeError, ValueError):
        raise StateError(f"{path} is damaged: its header cannot be read") from None
    if _HEADER_BYTES + end > os.fstat(file.fileno()).st_size:
        raise StateError(f"{path} is truncated: its header promises {_HEADER_BYTES + end:,} bytes")
    return layout
