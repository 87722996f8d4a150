"""An archive in a state file."""

from collections.abc import Iterator

from tieredkv import container
from tieredkv.archive import records
from tieredkv.archive.archive import UNLIMITED, Archive
from tieredkv.archive.spans import Spans
from tieredkv.container import Container, FilePath
from tieredkv.errors import StateError

# Adding in place writes the memory twice, so it pays only once the passages are many.
_FEW_BYTES = 1 << 18


def save(archive: Archive, path: FilePath, memory: bytes) -> None:
    """`memory` is the file that the state would be without its archive."""
    archive.close()
    log = None
    if archive.saved and archive.nbytes > _FEW_BYTES:
        ids, old = archive.saved
        if not ids - archive.ids and archive.nbytes - old.nbytes <= _FEW_BYTES:
            log = container.extend(path, old, b"".join(_encoded(archive, archive.ids - ids)), memory)
    archive.saved = archive.ids, log or container.write(path, _encoded(archive, archive.ids), memory)


def load(file: Container, limit: int = UNLIMITED) -> Archive:
    if file.log.nbytes > limit:
        raise StateError(f"{file.path} is damaged: its archive is larger than its limit")
    archive = Archive(limit)
    try:
        for entries in records.decode(file.passages()):
            archive.take(entries)
    except ValueError as error:
        raise StateError(f"{file.path} is damaged: its archive cannot be read ({error})") from None
    archive.saved = archive.ids, file.log
    return archive


def _encoded(archive: Archive, ids: Spans) -> Iterator[bytes]:
    return (records.encode(entry) for _, entry in archive.index.entries(ids))
