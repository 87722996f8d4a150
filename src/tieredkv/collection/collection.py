"""Folders, files and states as one archive, which a thread keeps up to date."""

import os
import stat
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path

from tieredkv import container
from tieredkv.archive import storage
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import CONVERSATION, INSTRUCTIONS, UNNAMED, Entry
from tieredkv.collection.mirror import Mirror, Options, stamp_of
from tieredkv.container import Stamp
from tieredkv.documents import UnreadableError, check_encoding, check_patterns, name_of
from tieredkv.errors import InputError, StateError
from tieredkv.sizes import counted

PAUSE = 1.0  # seconds between two looks at the files
_IDLE = 40  # the pause is at least this many times the processor time of a look


class Collection:
    """Making one only checks the paths. It is empty until the first `refresh`."""

    def __init__(self, paths: Sequence[str], options: Options) -> None:
        check_encoding(options.encoding)
        check_patterns(options.exclude)
        states = {path for path in paths if _is_state(path)}
        given = {Path(path).resolve(): path for path in paths}
        self.names = _names([Path(os.path.abspath(path)) for path in given.values()])  # noqa: PTH100 (keeps links)
        self.is_ready = threading.Event()  # every path has been indexed once
        self._note, self._archive, self._stopped = options.note, Archive(), threading.Event()
        self._members: list[Mirror | State] = []
        for path, name in zip(given.values(), self.names, strict=True):
            if path in states:
                self._members.append(State(path, name, options, is_alone=len(given) == 1))
            else:
                self._members.append(Mirror(path, name, options, list(given), self._stopped))

    def current(self) -> Archive:
        """Any thread may call it, and none waits. Nobody changes the result."""
        return self._archive

    def refresh(self) -> None:
        """Take in what has changed. A failure costs only its own path, and only until it has passed."""
        for member in self._members:
            try:
                for _ in member.refresh():
                    self._archive = Archive.joined(each.archive for each in self._members)
            except CancelledError:
                return
            except Exception as error:  # the thread must live on
                self._note(f"cannot update {member.name}: {error}")
        self.is_ready.set()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Refresh in the background for as long as the block runs."""
        thread = threading.Thread(target=self._follow, name="documents", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            thread.join()  # or Python would close a database that it is using, and crash

    def _follow(self) -> None:
        while not self._stopped.is_set():
            self.refresh()
            self._stopped.wait(max(PAUSE, _IDLE * sum(member.cost for member in self._members)))
        for member in self._members:
            if isinstance(member, Mirror):
                member.save()


class State:
    """The documents in a saved state, without its conversation and instructions.

    No copy is kept between starts, since it would outlast what the state is told to forget.
    """

    cost = 0.0

    def __init__(self, path: str, name: str, options: Options, is_alone: bool) -> None:
        self.name, self.archive = name, Archive()
        self._path, self._note, self._is_alone = path, options.note, is_alone
        self._stamp: Stamp | None = None

    def refresh(self) -> Iterator[None]:
        stamp = stamp_of(self._path)
        if stamp != self._stamp:
            self._stamp, self.archive = stamp, Archive()
            try:
                self.archive = self._documents()
            except StateError as error:
                self._note(str(error))
            self._note(f"{self.name}: {counted(len(self.archive.sources), 'document')}")
            yield

    def _documents(self) -> Archive:
        with container.opened(self._path) as file:
            archive = storage.load(file) if file else Archive()
        archive.remove(archive.of_source(CONVERSATION) + archive.of_source(INSTRUCTIONS))
        if not self._is_alone:  # another path may have sources of the same names
            archive.change(range(archive.count), self._renamed)
        return archive

    def _renamed(self, _: int, entry: Entry) -> list[Entry]:
        passage, vector = entry
        return [(passage._replace(source=f"{self.name}/{passage.source}"), vector)]


def _is_state(path: str) -> bool:
    """Also refuses a path that cannot be served."""
    try:
        mode = os.stat(path).st_mode  # noqa: PTH116 (Path makes the current folder of an empty name)
        if stat.S_ISDIR(mode):
            os.scandir(path).close()
            return False
    except OSError as error:
        raise UnreadableError.failed(name_of(path), error) from None
    if not stat.S_ISREG(mode):
        raise InputError(f"cannot serve {name_of(path)}: it is a pipe, socket or device")
    if not os.access(path, os.R_OK):
        raise InputError(f"cannot read {name_of(path)}: Permission denied")
    with container.opened(path) as file:
        if not file and path.endswith(".tkv"):
            raise StateError(f"{name_of(path)} has no archive: `run` or `chat` gives it one with --archive SIZE")
        return file is not None


def _names(paths: list[Path]) -> list[str]:
    """The shortest end of each absolute path that no other has, such as `docs`, or `api/docs` and `web/docs`."""
    names = []
    for path in paths:
        length = 2 if path.name in (CONVERSATION, INSTRUCTIONS, UNNAMED) and path.is_file() else 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        names.append(name_of(Path(*path.parts[-length:]).as_posix()))
    return names
