"""Keeps track of which file each source of an archive is, and which folders it lies in.

A source's name does not tell: a file has many names, and a name means another file in another working directory.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from pathlib import Path

from tieredkv.archive.passage import CONVERSATION, INSTRUCTIONS, UNNAMED
from tieredkv.checked import parsed
from tieredkv.documents import STANDARD_INPUT, Folder, name_of
from tieredkv.errors import StateError

FILES_NOTE, PARENTS_NOTE, ORIGINS_NOTE = "files", "files.parents", "files.origins"
_NO_FILES = (CONVERSATION, INSTRUCTIONS, UNNAMED, name_of(STANDARD_INPUT))
_RENAMED = "[forgotten] "  # begins the new name of a source whose name was forgotten
_MOST_GUESSES = 500_000  # at the paths of deleted files, which take about a second

Place = str  # the digest of a real path


class Sources:
    """A state's notes hold only digests, and only those of its present sources, so they keep nothing forgotten."""

    def __init__(self, names: list[str], notes: dict[str, str]) -> None:
        known = _table(notes, FILES_NOTE)
        self._parents = _table(notes, PARENTS_NOTE)  # of files and folders. Early states have none
        self._origins = _table(notes, ORIGINS_NOTE)  # the file or folder that the user named when a file was read
        self._names = set(names)
        self._name_at: dict[Place, str] = {}
        self._unplaced: set[str] = set()  # from pipes, or fed by a program
        for name in names:
            if name.startswith(_RENAMED):  # it has no path, so its name stands in for one
                if _digest(name) in self._parents:
                    self._name_at[_digest(name)] = name
            elif name in _NO_FILES or "\0" in name:
                continue
            elif place := known.get(_digest(name)):
                self._name_at[place] = name
            else:
                self._unplaced.add(name)
        self._unplaced_at = {_place(name): name for name in self._unplaced}

    @property
    def notes(self) -> dict[str, str]:
        parents = {}
        for place in self._name_at:
            for each in self._lineage(place):
                if each in self._parents:
                    parents[each] = self._parents[each]
        return {
            FILES_NOTE: json.dumps({_digest(name): place for place, name in self._name_at.items()}),
            PARENTS_NOTE: json.dumps(parents),
            ORIGINS_NOTE: json.dumps({place: self._origins[place] for place in self._name_at.keys() & self._origins}),
        }

    def find(self, path: str | os.PathLike[str]) -> str | None:
        """The name of the source that is this file."""
        place = _place(path)
        return self._name_at.get(place) or self._unplaced_at.get(place)

    def add(self, path: Path, origin: Path) -> str:
        """Record a file that is read as part of `origin`, a real path. Returns its name, which it keeps once given."""
        real = Path(os.path.realpath(path))
        place, name = _digest(real), self.find(real) or self._new_name(path, real)
        self._names.add(name)
        if real.is_file():
            self._name_at[place], self._origins[place] = name, _digest(origin)
            self._link(place, real.parent)
        else:
            self._unplaced_at[place] = name
        return name

    def remove(self, names: Iterable[str]) -> None:
        gone = set(names)
        self._name_at = {place: name for place, name in self._name_at.items() if name not in gone}
        self._names -= gone

    def follow_forgetting(self, names: list[str], is_forgotten: Callable[[str], bool]) -> None:
        """Keep only `names`. Those that are new replace forgotten ones, and stay in the folder that held them all."""
        gone, renamed = self._names - set(names), set(names) - self._names
        place_of = {name: place for place, name in self._name_at.items()}
        shared: list[Place] | None = None
        for name in filter(is_forgotten, gone):
            parts = Path(name).parts
            harmless = next((index for index, part in enumerate(parts) if is_forgotten(part)), 0)
            above = list(self._lineage(place_of.get(name, "")))[len(parts) - harmless :]
            shared = above if shared is None else [folder for folder in shared if folder in above]
        self.remove(gone)
        self._names |= renamed
        if shared:
            for name in renamed:
                self._name_at[_digest(name)], self._parents[_digest(name)] = name, shared[0]

    def named_by(self, what: str) -> list[str]:
        """The sources that `what` stands for: one by its name or its path, or those of a folder, even a deleted one."""
        if what in self._names:
            return [what]
        if "\0" in what:
            return []
        path = os.path.expanduser(what)  # noqa: PTH111 (Path raises for an unknown user)
        if name := self.find(path):
            return [name]
        inside = [self._name_at[place] for place in self._places_in(Path(os.path.realpath(path)))]
        prefix = name_of(os.path.normpath(path)) + os.sep
        by_name = [name for name in (*self._name_at.values(), *self._unplaced) if name.startswith(prefix)]
        if inside:  # the same name may have been given to a folder elsewhere
            by_name = [name for name in by_name if self.find(name) == name]
        return sorted({*inside, *by_name})

    def missing_from(self, folder: Folder, found: set[str]) -> list[str]:
        """The sources that lie in a folder, but were not `found` by the walk that it has just had."""
        unavailable = set(map(_digest, folder.unavailable))
        hidden, ignored = set(map(_digest, folder.hidden)), set(map(_digest, folder.ignored))
        missing = []
        for place in self._places_in(folder.root):
            lineage, origin = list(self._lineage(place)), self._origins.get(place)
            # What the walk passes over stays if the user named it outright. No walk ever read a hidden file.
            is_named = not hidden.isdisjoint(lineage) or (origin and not ignored.isdisjoint(self._lineage(origin)))
            if self._name_at[place] not in found and not is_named and unavailable.isdisjoint(lineage):
                missing.append(self._name_at[place])
        return missing

    def _new_name(self, path: Path, real: Path) -> str:
        """The path as it was given, made longer if that is taken."""
        name, numbers = name_of(os.path.normpath(path)), count(2)
        if name in self._names or name in _NO_FILES:
            name = name_of(real)
        while name in self._names:
            name = f"{name_of(real)} ({next(numbers)})"
        return name

    def _link(self, place: Place, folder: Path) -> None:
        """Record that `place` lies in `folder`, and that in the folders above it."""
        for parent in (folder, *folder.parents):
            self._parents[place] = _digest(parent)
            place = self._parents[place]
            if place in self._parents:
                break

    def _lineage(self, place: Place) -> Iterator[Place]:
        """`place` and the folders above it."""
        seen = set()  # a damaged note may have a loop
        while place and place not in seen:
            yield place
            seen.add(place)
            place = self._parents.get(place, "")

    def _places_in(self, root: Path) -> list[Place]:
        self._locate_in(root)
        wanted = _digest(root)
        return [place for place in self._name_at if wanted in self._lineage(place)]

    def _locate_in(self, root: Path) -> None:
        """Find the folders of the files in `root` that an early state knows only by a name and a place.

        A name is relative to a working directory that was not recorded. So paths are guessed, and checked by digest.
        """
        lost = {place: name for place, name in self._name_at.items() if place not in self._parents}
        if not lost:
            return

        def check(path: Path, place: Place) -> None:
            if lost.pop(place, None):
                self._link(place, path.parent)

        for place, name in list(lost.items()):  # read from `root` or from outside it
            parts = Path(name).parts
            for start in range(len(parts)):
                path = Path(os.path.normpath(root.joinpath(*parts[start:])))
                # Early versions followed a link out of the folder, and took the place of its target.
                is_link = parts[:start][-1:] in ((), (root.name,)) and os.path.islink(path)  # noqa: PTH114
                if path.is_relative_to(root) and place == (_place(path) if is_link else _digest(path)):
                    check(path, place)
        folders = []
        for folder, _, files in os.walk(root) if lost else ():  # read from a folder below it
            folders.append(folder)
            for path in (Path(folder, file) for file in files):
                check(path, _digest(path))
        names = list(lost.values())
        guesses = (os.path.normpath(f"{folder}{os.sep}{name}") for folder in folders for name in names)
        for guess in islice(guesses, _MOST_GUESSES):  # the same, and deleted since
            if _digest(guess) in lost:
                check(Path(guess), _digest(guess))


def _table(notes: dict[str, str], name: str) -> dict[str, str]:
    try:
        return parsed(dict[str, str], str(notes.get(name, "{}")))
    except ValueError as error:
        raise StateError(f"the state has a note named {name!r} that no command wrote ({error})") from None


def _place(path: str | os.PathLike[str]) -> Place:
    return _digest(os.path.realpath(path))


def _digest(text: str | Path) -> str:
    return hashlib.sha256(str(text).encode(errors="surrogatepass")).hexdigest()[:16]
