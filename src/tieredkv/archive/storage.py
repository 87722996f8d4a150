"""An archive in a state file, with its index beside it if it is large."""

from collections.abc import Iterator, Sequence

from tieredkv import container
from tieredkv.archive import records, sidecar
from tieredkv.archive.archive import UNLIMITED, Archive
from tieredkv.archive.index import Index, Part
from tieredkv.container import Block, Container, FilePath, Log, Stamp
from tieredkv.errors import StateError

LARGE = 2 << 20  # bytes. A smaller archive is indexed at each opening, and written whole at each save
RECENT = 1 << 18  # bytes at the end of a large archive that are treated so too, since a chat changes them every turn


def save(archive: Archive, path: FilePath, *memory: Block) -> None:
    """`memory` is the file that the state would be without its archive, in blocks."""
    archive.close()
    archive.purge()
    settled = _settle(archive)
    parts, manifest = archive.index.parts, sidecar.read_manifest(path)
    logs, stamp = _known_logs(settled, manifest), None
    version = container.SECTIONS_VERSION if archive.had_structure else container.VERSION
    # Saving in place writes the rest twice, so it pays only if that is the smaller half.
    if manifest and logs and 2 * logs[-1].nbytes > archive.nbytes + sum(map(len, memory)):
        rest = _encoded(parts[len(logs) :])
        stamp = container.update(path, manifest.state, logs[-1], rest, archive.nbytes, *memory, version=version)
    stamp = stamp or container.write(path, _encoded(parts), *memory, version=version)
    _keep_index(path, stamp, settled, logs)


def load(file: Container, limit: int = UNLIMITED) -> Archive:
    """Only the passages that the index beside the state lacks are indexed. That index is then brought up to date."""
    if file.log.nbytes > limit:
        raise StateError(f"{file.path} is damaged: its archive is larger than its limit")
    archive, manifest = Archive(limit), sidecar.read_manifest(file.path)
    archive.had_structure = file.version == container.SECTIONS_VERSION
    is_current = manifest is not None and manifest.state == file.stamp
    parts = [Part.whole(segment) for segment in sidecar.open_segments(file.path, manifest)] if manifest else []
    archive.index = Index(parts if is_current else _confirmed(parts, file))
    logs = _known_logs(archive.index.parts, manifest)
    try:
        for entries in records.decode(file.passages(logs[-1] if logs else None)):
            archive.take(entries)
    except ValueError as error:
        raise StateError(f"{file.path} is damaged: its archive cannot be read ({error})") from None
    if not is_current or not logs or archive.nbytes - logs[-1].nbytes > RECENT:
        settled = _settle(archive)
        _keep_index(file.path, file.stamp, settled, _known_logs(settled, manifest))
    return archive


def remove_index(path: FilePath) -> None:
    """For a state that was replaced by one without an archive, or deleted."""
    sidecar.remove(path)


def _confirmed(parts: Sequence[Part], file: Container) -> Iterator[Part]:
    """The parts with which a state still begins, byte for byte. Comparing is far quicker than indexing again."""
    start = 0
    for part in parts:
        for block in _encoded([part]):
            if file.passage_bytes(start, len(block)) != block:
                return
            start += len(block)
        yield part


def _known_logs(parts: Sequence[Part], manifest: sidecar.Manifest | None) -> list[Log]:
    """The log up to the end of each of the first parts, as far as the manifest lists the same ones."""
    logs = []
    for part, listed in zip(parts, manifest.segments if manifest else [], strict=False):
        if part.segment.name != listed.name:
            break
        logs.append(listed.log)
    return logs


def _settle(archive: Archive) -> list[Part]:
    """Finish the parts that belong in the index beside the state, and return them."""
    if archive.nbytes < LARGE or not sidecar.IS_SUPPORTED:
        return []
    parts = list(archive.index.parts)
    recent: list[Part] = []
    while parts and parts[-1].segment.can_grow and Index([parts[-1], *recent]).nbytes <= RECENT:
        recent.insert(0, parts.pop())
    parts = [part.finished() for part in parts]
    archive.index = Index([*parts, *recent])
    return parts


def _keep_index(path: FilePath, stamp: Stamp, parts: Sequence[Part], known: Sequence[Log]) -> None:
    logs = list(known)
    for part in parts[len(logs) :]:
        log = logs[-1] if logs else Log()
        for block in _encoded([part]):
            log = log.extended(block)
        logs.append(log)
    sidecar.write(path, stamp, [(part.segment, log) for part, log in zip(parts, logs, strict=True)])


def _encoded(parts: Sequence[Part]) -> Iterator[bytes]:
    return (b"".join(batch) for part in parts for batch in part.segment.records(part.rows))
