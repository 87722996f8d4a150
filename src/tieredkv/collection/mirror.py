"""The text of one folder or file in an archive, which is brought up to date and kept between starts.

Changes are found by polling, because notifications do not come from network drives or through many containers' mounts.
"""

import hashlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

from tieredkv import container
from tieredkv.archive import storage
from tieredkv.archive.archive import Archive
from tieredkv.checked import parsed
from tieredkv.container import Stamp
from tieredkv.documents import Document, Folder, UnreadableError, name_of
from tieredkv.documents.folder import is_no_document
from tieredkv.documents.reading import Note
from tieredkv.errors import StateError
from tieredkv.sizes import counted

# All in seconds.
WALK = 30.0  # between walks that no stamp has called for. They notice git's global rules, and try failed files again
GRACE = 60.0  # for which a folder that cannot be reached keeps its text
STEP = 3.0  # of reading, after which the files so far are offered
_SAVING = 10  # a save is followed by this many times as long without one


@dataclass(frozen=True)
class Options:
    keep_in: Path  # the folder for the indexes
    note: Note
    exclude: Sequence[str] = ()
    encoding: str | None = None


Files = dict[str, tuple[Stamp, str]]  # by source: the stamp before it was read, and the note if it was skipped


def stamp_of(path: str) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))  # noqa: PTH116 (Path would double the cost of a look)
    except OSError:
        return None


class Mirror:
    """`archive` is replaced and never changed. Files that lie in one of the real paths in `others` are left to that."""

    def __init__(
        self, path: str, name: str, options: Options, others: Sequence[Path], stopped: threading.Event
    ) -> None:
        self.name, self.archive, self.cost = name, Archive(), 0.0  # the cost is the processor time to take the stamps
        self._path, self._options, self._is_folder = path, options, Path(path).is_dir()
        self._stopped = stopped
        self._note_once = lru_cache(maxsize=1 << 12)(options.note)
        root = Path(path).resolve()
        self._inner = [each for each in (*others, options.keep_in.resolve()) if root in each.parents]
        self._kept = options.keep_in / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:32]}.index"
        self._settings = json.dumps([version("tieredkv"), _code_digest(), name, options.encoding])
        self._draft = Archive()
        self._files: Files = {}
        self._failures: dict[str, tuple[Stamp, float, float]] = {}  # that may pass: when it began, and the next try
        self._watched: dict[str, Stamp | None] = {}  # what could change the result of a walk
        self._is_loaded = self._is_saved = False
        self._is_new = True  # until the first update has ended
        self._next_walk = self._next_save = 0.0
        self._lost_since: float | None = None
        self._device = root.stat().st_dev

    def refresh(self) -> Iterator[None]:
        """Yields each time that `archive` has been replaced. Once `stopped` is set, reading raises CancelledError."""
        try:
            if not self._is_loaded:
                self._load()
            found = self._look()
            if found is not None:
                yield from self._update(found)
        except StateError:  # the index was damaged while in use, or the disk is full
            self._draft, self._files = Archive(), {}
            raise
        self._save_if_due()

    def save(self) -> None:
        """A failure only costs time at the next start, so it is no error."""
        if self._is_saved or not self._is_loaded:
            return
        began = time.monotonic()
        try:
            self._kept.parent.mkdir(0o700, parents=True, exist_ok=True)
            storage.save(self._draft, self._kept, json.dumps([self._settings, self._files]).encode())
            self._is_saved = True
        except (OSError, StateError) as error:
            self._note_once(f"cannot keep the index of {self.name}, so the next start will read it again: {error}")
        self._next_save = time.monotonic() + (_SAVING * (time.monotonic() - began) if self._is_saved else WALK)

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._next_save:
            self.save()

    def _load(self) -> None:
        """An index that is missing, damaged or made with other settings is passed over, and will be replaced."""
        self._is_loaded = True
        try:
            with container.opened(self._kept) as file:
                if file:
                    settings, files = parsed(tuple[str, Files], file.memory())
                    if settings == self._settings:
                        draft = storage.load(file)
                        if files.keys() >= set(draft.sources):
                            self._draft, self._files, self._is_saved = draft, files, True
        except (StateError, ValueError):
            pass

    def _look(self) -> dict[str, tuple[str, Stamp]] | None:
        """The path and the stamp of each source, or None if nothing has changed. Stamps cost far less than a walk."""
        began = time.thread_time()
        stamps = {path: stamp_of(path) for path in self._watched}
        self.cost, now = time.thread_time() - began, time.monotonic()
        if stamps == self._watched and now < self._next_walk and self._lost_since is None:
            return None
        _outlast_tick([stamp for stamp in stamps.values() if stamp])
        try:
            found, watched = self._walk()
        except (UnreadableError, OSError) as error:
            if self._lost_since is None:
                self._lost_since = now
                self._options.note(f"{error}; its text is kept for {GRACE:.0f} seconds")
            return {} if now - self._lost_since >= GRACE and self._files else None
        # These stamps are from before the walk, so a change during it is seen. A path that had none calls for another.
        self._watched = {path: stamps.get(path) for path in watched} | dict(found.values())
        self._next_walk, self._lost_since = now + WALK, None
        return found

    def _walk(self) -> tuple[dict[str, tuple[str, Stamp]], list[str]]:
        """The sources, and the other paths on which they depend."""
        if not self._is_folder:
            Path(self._path).parent.stat()  # without its folder the file is out of reach, rather than deleted
            stamp = stamp_of(self._path) if Path(self._path).is_file() else None
            return {self.name: (self._path, stamp)} if stamp else {}, [self._path]
        folder = Folder(self._path, raw=False, encoding=None, exclude=self._options.exclude, note=self._note_once)
        found = {}
        for path, real in folder.files():
            if not any(map(real.is_relative_to, self._inner)) and (stamp := stamp_of(path)):
                found[self._source(real, folder.root)] = (path, stamp)
        for real in folder.unavailable:  # what is known there passes for unchanged
            lost = self._source(real, folder.root) + "/"
            known = (name for name in self._files if f"{name}/".startswith(lost))
            found |= {name: (str(real), self._files[name][0]) for name in known}
        device = folder.root.stat().st_dev
        if device != self._device and not found:  # a mount point with nothing on it looks like an empty folder
            raise UnreadableError.because(self.name, "is no longer mounted")
        self._device = device
        if self._is_new:
            folder.note_ignored()
        rules = [each / ".gitignore" for each in (*folder.entered, *folder.root.parents)]
        return found, [self._path, *map(str, folder.entered + rules)]

    def _source(self, real: Path, root: Path) -> str:
        return self.name.rstrip("/") + "/" + name_of("/".join(real.parts[len(root.parts) :]))

    def _update(self, found: dict[str, tuple[str, Stamp]]) -> Iterator[None]:
        gone = (self._files.keys() | self._failures.keys()) - found.keys()
        due = {name: file for name, file in found.items() if self._is_due(name, file[1])}
        if not (gone or due or self._is_new):
            return
        self._draft.remove([position for name in gone for position in self._draft.of_source(name)])
        for name in gone:
            self._failures.pop(name, None)
            if self._files.pop(name, None):
                self._is_saved = False
        if self._is_new and due:
            self._options.note(f"{self.name}: reading {counted(len(due), 'file')}")
        _outlast_tick([stamp for _, stamp in due.values()])
        offered = time.monotonic()
        for done, (name, (path, stamp)) in enumerate(due.items(), 1):
            self._read(name, path, stamp)
            if time.monotonic() - offered >= STEP and done < len(due):
                self._options.note(f"{self.name}: read {done:,} of {len(due):,} files")
                self._offer()
                yield
                self._save_if_due()
                offered = time.monotonic()
        self._offer()
        yield
        if self._is_new:
            self.save()
            self._report(len(found))
            self._is_new = False

    def _is_due(self, name: str, stamp: Stamp) -> bool:
        if name in self._failures and self._failures[name][0] == stamp:
            return time.monotonic() >= self._failures[name][2]
        return name not in self._files or self._files[name][0] != stamp

    def _read(self, name: str, path: str, stamp: Stamp) -> None:
        """A file that fails for a reason that may pass keeps its old text, and is tried again at doubling intervals."""
        skipped = ""
        try:
            with self._draft.transaction():
                if name in self._files:
                    self._draft.remove(self._draft.of_source(name))
                try:
                    document = Document(path, raw=False, encoding=self._options.encoding, note=self._note_once)
                    for part in document.parts():
                        if self._stopped.is_set():
                            raise CancelledError
                        self._draft.add(part.text, name, part.page, skimmed=True, section=part.section_name)
                except UnreadableError as error:
                    if error.may_pass:
                        raise
                    if not (self._is_folder and is_no_document(error, path)):
                        skipped = f"skipped {'the rest of ' * bool(self._draft.of_source(name))}{name}: {error.cause}"
                        self._note_once(skipped)
        except UnreadableError as error:
            self._note_once(f"skipped {name} for now: {error.cause}")
            now = time.monotonic()
            since = self._failures[name][1] if name in self._failures else now
            self._failures[name] = (stamp, since, now + (now - since))
        else:
            self._failures.pop(name, None)
            self._files[name], self._is_saved = (stamp, skipped), False

    def _offer(self) -> None:
        self._draft.close()
        self.archive = self._draft.fork()

    def _report(self, files: int) -> None:
        for _, skipped in self._files.values():
            if skipped:
                self._note_once(skipped)
        documents = len(self.archive.sources)
        rest = f", and {counted(files - documents, 'file')} with no text that can be read" if files > documents else ""
        self._options.note(f"{self.name}: {counted(documents, 'document')}{rest}")


@cache
def _code_digest() -> str:
    """Of the code that reads and cuts text, which in a checkout changes while the version stays the same."""
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("archive", "documents") for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _outlast_tick(stamps: list[Stamp]) -> None:
    """Two changes within one tick of a file system's clock can leave the same stamp, so look only after that tick."""
    newest = max((stamp.changed for stamp in stamps), default=0)
    tick = 0.02 if newest % 10**9 else 2.0  # seconds. FAT and HFS+ keep no fractions
    time.sleep(min(max(newest / 1e9 + tick - time.time(), 0), tick))
