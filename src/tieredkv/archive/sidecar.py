"""The index that lies beside a large state, so that opening the state need not build it.

It is a folder of segments and a manifest. The manifest gives the stamps that the state and each segment had when we
wrote them, and is signed with a key from the user's cache folder. A stamp holds a file's inode and change time, which
neither a copy nor an edit keeps. So a file from someone else never passes, and SQLite never opens it.
"""

import hmac
import json
import logging
import os
import secrets
import sys
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tieredkv.archive import segment
from tieredkv.archive.segment import Segment
from tieredkv.atomic import PRIVATE, replace_file
from tieredkv.container import FilePath, Log, Stamp
from tieredkv.folders import cache_folder

if sys.platform != "win32":
    import fcntl

IS_SUPPORTED = sys.platform != "win32"  # Windows has no change times, and cannot delete a file that is in use
_ENDING, _MANIFEST, _KEY = ".tieredkv-index", "manifest", "index.key"
_KEY_BYTES, _LONGEST_MANIFEST = 32, 1 << 22
_TICK = 0.01  # seconds within which a file system may give two changes the same time
_OWN_KEY = secrets.token_bytes(_KEY_BYTES)  # serves this process if the cache folder cannot keep one
_log = logging.getLogger(__name__)


class Listed(NamedTuple):
    """A segment in a manifest."""

    name: str
    stamp: Stamp
    passages: int
    log: Log  # of the state's passages, from the first to the end of this segment


class Manifest(NamedTuple):
    state: Stamp
    segments: list[Listed]


def folder_of(state: FilePath) -> Path:
    target = Path(state).resolve()
    return target.with_name(target.name + _ENDING)


def read_manifest(state: FilePath) -> Manifest | None:
    """None unless we wrote it. It may be of an earlier state, so the caller must compare the stamp."""
    path = folder_of(state) / _MANIFEST
    try:
        if not IS_SUPPORTED or path.is_symlink() or not path.is_file() or path.stat().st_size > _LONGEST_MANIFEST:
            return None
        signature, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if not hmac.compare_digest(signature, _signature(body)):
        return None
    stamp, segments = json.loads(body)
    return Manifest(Stamp(*stamp), [Listed(name, Stamp(*at), count, Log(*log)) for name, at, count, log in segments])


def open_segments(state: FilePath, manifest: Manifest) -> list[Segment]:
    """The segments up to the first that is missing or changed."""
    folder, opened, before = folder_of(state), [], 0
    with suppress(OSError):
        for listed in manifest.segments:
            opened.append(Segment.open(folder / listed.name, listed.stamp, listed.passages, listed.log.nbytes - before))
            before = listed.log.nbytes
    return opened


def write(state: FilePath, stamp: Stamp, segments: Sequence[tuple[Segment, Log]]) -> None:
    """Make the folder hold just these segments, which begin the state that has `stamp`.

    A failure only costs time at the next opening, so it is no error.
    """
    if not segments:
        remove(state)
        return
    folder = folder_of(state)
    try:
        folder.mkdir(0o700, exist_ok=True)
        with _locked(folder):
            if Stamp.of(Path(state).stat()) != stamp:  # another process has saved since, and may have forgotten text
                folder.rmdir()  # which fails unless it is empty
                return
            kept = {}
            if known := read_manifest(state):
                wanted = {each.name for each, _ in segments}
                kept = {each.name: each.stamp for each in known.segments if each.name in wanted}
                kept[_MANIFEST] = Stamp.of((folder / _MANIFEST).lstat())
            _keep_only(folder, kept)
            try:
                _write_files(folder, stamp, segments, kept)
            except BaseException:
                _keep_only(folder, kept)
                raise
    except OSError as error:
        _log.info("cannot keep an index in %s: %s", folder, error.strerror or error)


def remove(state: FilePath) -> None:
    folder = folder_of(state)
    if IS_SUPPORTED:
        with suppress(OSError), _locked(folder):
            _keep_only(folder, {})
            folder.rmdir()


def _write_files(folder: Path, state: Stamp, segments: Sequence[tuple[Segment, Log]], stamps: dict[str, Stamp]) -> None:
    # It keeps the text out of a commit, and the index out of a folder that is skimmed.
    (folder / ".gitignore").touch(PRIVATE, exist_ok=False)
    (folder / ".gitignore").write_text("*\n")
    listed = []
    for each, log in segments:
        path = folder / each.name
        is_kept = each.name in stamps and path.exists()
        listed.append(Listed(each.name, stamps[each.name] if is_kept else each.write(path), each.count, log))
    # A change within the same tick as ours would keep the stamp, so let the tick end before the stamps count.
    newest = max(state.changed, *(each.stamp.changed for each in listed)) / 1e9
    time.sleep(min(max(newest + _TICK - time.time(), 0), _TICK))
    body = json.dumps(Manifest(state, listed)).encode()
    replace_file(folder / _MANIFEST, _signature(body) + b"\n" + body, PRIVATE)


def _keep_only(folder: Path, stamps: dict[str, Stamp]) -> None:
    """Delete every file that does not have the stamp given for its name."""
    for path in folder.iterdir():
        try:
            if stamps.get(path.name) != Stamp.of(path.lstat()):
                path.unlink(missing_ok=True)
        except OSError as error:
            _log.warning("cannot delete %s, which may hold text that the state no longer has: %s", path, error.strerror)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder private and waits for other writers. Raises OSError for a link, or another user's folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise OSError("it belongs to another user")
        os.fchmod(descriptor, 0o700)
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _signature(body: bytes) -> bytes:
    """It also covers the versions on which a segment's words depend."""
    versions = f"{segment.VERSION} {unicodedata.unidata_version}\n".encode()
    return hmac.new(_key(), versions + body, "sha256").hexdigest().encode()


def _key() -> bytes:
    with suppress(OSError, RuntimeError):  # the second is for a user who has no home folder
        path = cache_folder() / _KEY
        if not path.exists() or path.stat().st_size != _KEY_BYTES:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, secrets.token_bytes(_KEY_BYTES), PRIVATE)
        if path.stat().st_uid == os.geteuid():
            return path.read_bytes()
    return _OWN_KEY
