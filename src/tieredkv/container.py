"""The file of a state that has an archive: its passages, then the file that the memory alone would be.

It is a safetensors file of three byte strings: the `settled` passages, the `recent` ones and the `memory`. Its header
has a fixed size within one sector, so writing the header moves the file from one whole state to the next. That lets a
save change the last passages in place, at a cost that does not depend on how many come before them.
"""

import json
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tieredkv.atomic import PRIVATE, remove_drafts, replacing
from tieredkv.errors import StateError

if sys.platform != "win32":
    import fcntl

VERSION, SECTIONS_VERSION = 3, 5  # the second only if passages name sections, so that earlier releases open the rest
FilePath = str | os.PathLike[str]
Block = bytes | memoryview
_HEADER_BYTES = 512
_LENGTH = struct.pack("<Q", _HEADER_BYTES - 8)
_BLOCK = 1 << 18


class Log(NamedTuple):
    """What identifies the passages in a file."""

    nbytes: int = 0
    checksum: int = 0

    def extended(self, data: bytes) -> "Log":
        return Log(self.nbytes + len(data), zlib.crc32(data, self.checksum))


class Stamp(NamedTuple):
    """What identifies a file as it is now. The system sets `changed` at every write, and no program can choose it."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Layout(NamedTuple):
    """Offsets count from the end of the header. `recent` follows `settled` directly, except in the middle of a save."""

    log: Log
    settled: int  # bytes
    recent_at: int
    memory_bytes: int
    version: int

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
        metadata = {"tieredkv": str(self.version), "passages": str(self.log.checksum)}
        return (_LENGTH + json.dumps({"__metadata__": metadata} | tensors).encode()).ljust(_HEADER_BYTES)


class Container:
    def __init__(self, path: FilePath, file: BinaryIO, layout: Layout) -> None:
        self.path, self.log, self._file, self._layout = path, layout.log, file, layout
        self.stamp, self.version = Stamp.of(os.fstat(file.fileno())), layout.version

    def __str__(self) -> str:
        return str(self.path)

    def passages(self, known: Log | None = None) -> Iterator[bytes]:
        """In blocks, without those at the start that are `known`. The checksum is tested after the last."""
        log = known or Log()
        for start in range(log.nbytes, self.log.nbytes, _BLOCK):
            log = log.extended(block := self.passage_bytes(start, _BLOCK))
            yield block
        if log != self.log:
            raise StateError(f"{self.path} is damaged: the checksum of its archive does not match")

    def passage_bytes(self, start: int, count: int) -> bytes:
        """Up to `count` bytes of the passages, from `start` on."""
        layout, end = self._layout, min(start + count, self.log.nbytes)
        middle = min(max(start, layout.settled), end)
        recent = self._read(layout.recent_at + middle - layout.settled, end - middle) if middle < end else b""
        return self._read(start, max(middle - start, 0)) + recent

    def memory(self) -> bytes:
        return self._read(self._layout.memory_at, self._layout.memory_bytes)

    def at_memory(self) -> tuple[BinaryIO, int]:
        """The file, about to read the memory, and the memory's size."""
        self._file.seek(_HEADER_BYTES + self._layout.memory_at)
        return self._file, self._layout.memory_bytes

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


def write(path: FilePath, passages: Iterable[bytes], *memory: Block, version: int = VERSION) -> Stamp:
    """Replace `path` in one step. Returns the stamp of the new file."""
    with saving(path):
        with replacing(path, PRIVATE) as file:
            file.seek(_HEADER_BYTES)
            log = _write_passages(file, passages, Log())
            file.writelines(memory)
            file.seek(0)
            file.write(Layout(log, log.nbytes, log.nbytes, sum(map(len, memory)), version).header())
            file.flush()
            written = Stamp.of(os.fstat(file.fileno()))
        # Renaming sets the change time. The rest stays ours, in case another process has replaced the file already.
        return written._replace(changed=Path(path).stat().st_ctime_ns)


def update(
    path: FilePath, stamp: Stamp, kept: Log, rest: Iterable[bytes], nbytes: int, *memory: Block, version: int
) -> Stamp | None:
    """Replace the memory and the passages after `kept` in place, so that there are `nbytes` of passages.

    Returns the new stamp. None if the file no longer has `stamp`, or must be written anew for another reason.
    """
    if sys.platform == "win32":
        return None
    try:
        file = Path(path).open("r+b")  # noqa: SIM115 (only a failure to open is caught)
    except OSError:
        return None
    with saving(path), file:
        descriptor = file.fileno()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            old, status = _layout(path, file), os.fstat(descriptor)
        except (OSError, StateError):
            return None
        # Another name of the file, as backups make, must keep the old state.
        if not old or Stamp.of(status) != stamp or old.recent_at != old.settled or status.st_nlink > 1:
            return None
        # The old state is in the way, so the new one is first made whole beyond it.
        memory_bytes = sum(map(len, memory))
        beyond = max(old.end, nbytes + memory_bytes)
        try:
            # A buffer of its own, so that nothing is left to be written after a failure.
            with open(descriptor, "wb", closefd=False) as end:
                end.seek(_HEADER_BYTES + beyond)
                new = Layout(_write_passages(end, rest, kept), kept.nbytes, kept.nbytes, memory_bytes, version)
                end.writelines(memory)
            os.fsync(descriptor)
        except BaseException:
            with suppress(OSError):
                os.ftruncate(descriptor, status.st_size)
            raise
        _write_header(descriptor, new._replace(recent_at=beyond))
        with suppress(OSError):  # the state is saved. If the gap cannot be closed, the next save writes a new file
            _copy(descriptor, _HEADER_BYTES + beyond, _HEADER_BYTES + new.recent_at, new.end - new.recent_at)
            _write_header(descriptor, new)
            os.ftruncate(descriptor, _HEADER_BYTES + new.end)
        stamp = Stamp.of(os.fstat(descriptor))
    remove_drafts(path)
    return stamp


def _write_passages(file: BinaryIO, passages: Iterable[bytes], log: Log) -> Log:
    for data in passages:
        file.write(data)
        log = log.extended(data)
    return log


def _write_header(descriptor: int, layout: Layout) -> None:
    os.pwrite(descriptor, layout.header(), 0)
    os.fsync(descriptor)


def _copy(descriptor: int, source: int, target: int, count: int) -> None:
    done = 0
    while done < count:
        done += os.pwrite(descriptor, os.pread(descriptor, min(_BLOCK, count - done), source + done), target + done)
    os.fsync(descriptor)


def _layout(path: FilePath, file: BinaryIO) -> Layout | None:
    header = file.read(_HEADER_BYTES)
    for version in (VERSION, SECTIONS_VERSION):
        if header.startswith(_LENGTH + f'{{"__metadata__": {{"tieredkv": "{version}", "passages"'.encode()):
            break
    else:
        return None
    try:
        found = json.loads(header[len(_LENGTH) :])
        (_, settled), (recent_at, memory_at), (_, end) = (
            map(int, found[name]["data_offsets"]) for name in ("settled", "recent", "memory")
        )
        log = Log(settled + memory_at - recent_at, int(found["__metadata__"]["passages"]))
        layout = Layout(log, settled, recent_at, end - memory_at, version)
        if layout.header() != header or not 0 <= settled <= recent_at <= memory_at <= end:
            raise ValueError
    except (ArithmeticError, KeyError, TypeError, ValueError):
        raise StateError(f"{path} is damaged: its header cannot be read") from None
    if _HEADER_BYTES + end > os.fstat(file.fileno()).st_size:
        raise StateError(f"{path} is truncated: its header promises {_HEADER_BYTES + end:,} bytes")
    return layout
