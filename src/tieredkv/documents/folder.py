"""Finds the documents that a path stands for, walking it if it is a folder."""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tieredkv.documents.decoding import check_encoding
from tieredkv.documents.document import STANDARD_INPUT, Document, name_of, suffix_of
from tieredkv.documents.formats import DOCUMENT_SUFFIXES, TEXT_SUFFIXES, UNREAD_SUFFIXES
from tieredkv.documents.gitignore import Ignored, check_patterns
from tieredkv.documents.reading import EmptyError, Note, NotTextError, UnreadableError
from tieredkv.sizes import counted

_HIDDEN = (".", "~$")  # the second is the lock on a document that is open in Word


def find(
    path: str | os.PathLike[str],
    *,
    raw: bool = False,
    encoding: str | None = None,
    exclude: Sequence[str] = (),
    note: Note = lambda message: None,
) -> Iterator[Document]:
    """The document in a file or `-`, or those in a folder and below it, by name.

    A file that cannot be read raises `InputError` at once. A folder is walked as the result is used: such a file is
    skipped with a `note`, and the error comes at the end if there was no other. With `raw` every file is plain text.
    The walk leaves out what git ignores, and what matches a pattern in `exclude`, which has the syntax of `.gitignore`.
    """
    check_encoding(encoding)
    check_patterns(exclude)
    path = os.fspath(path)
    if is_folder(path):
        return _at_least_one(Folder(path, raw=raw, encoding=encoding, exclude=exclude, note=note))
    return iter([Document(path, raw=raw, encoding=encoding, note=note)])


def is_folder(path: str) -> bool:
    return path != STANDARD_INPUT and os.path.isdir(path)  # noqa: PTH112 (Path takes an empty name for ".")


class Folder:
    """One walk over a folder. Its lists hold real paths, and are whole when `files` or `documents` ends."""

    def __init__(self, path: str, *, raw: bool, encoding: str | None, exclude: Sequence[str], note: Note) -> None:
        self.path, self.root = path, Path(path).resolve()
        self.entered = [self.root]  # the folders that were listed
        self.hidden: list[Path] = []
        self.ignored: list[Path] = []  # by git, or by `exclude`
        self.unavailable: list[Path] = []  # for a reason that may pass, such as a failing disk
        self._note = note
        self._make = partial(Document, raw=raw, encoding=encoding, note=note, in_folder=True)
        self._rules = Ignored(self.root, path, exclude)
        self._waiting = self._entries(path, self.root)

    def files(self) -> Iterator[tuple[str, Path]]:
        """The path and the real path of each file that is not left out. None of them is opened."""
        while self._waiting:
            entry, real = self._waiting.pop()
            try:
                if self._visit(entry, real):
                    yield entry.path, real
            except UnreadableError as error:
                self._skip(entry.path, real, error)

    def documents(self) -> Iterator[Document]:
        textless: Counter[str] = Counter()
        for path, real in self.files():
            try:
                document = self._make(path)
            except UnreadableError as error:
                if is_no_document(error, path):
                    textless[name_of(real.suffix.lower()) or "with no suffix"] += 1
                else:
                    self._skip(path, real, error)
                continue
            yield document
        if count := textless.total():
            kinds = ", ".join(f"{number:,} {suffix}" for suffix, number in textless.most_common(5))
            kinds += " and others" if len(textless) > 5 else ""
            self._note(f"skipped {counted(count, 'binary or empty file')} of {name_of(self.path)}: {kinds}")
        self.note_ignored()

    def note_ignored(self) -> None:
        if self.ignored:
            self._note(f"left out {self._count_ignored()} of {name_of(self.path)}, by .gitignore or --exclude")

    def refusal(self) -> UnreadableError:
        """The error for a walk that found no document."""
        return UnreadableError.because(name_of(self.path), "holds no file that can be read")

    def _skip(self, path: str, real: Path, error: UnreadableError) -> None:
        self._note(f"skipped {name_of(path)}: {error.cause}")
        if error.may_pass:
            self.unavailable.append(real)

    def _visit(self, entry: os.DirEntry[str], real: Path) -> bool:
        """Whether it is a file to read. Refuses what could make the walk loop, wait or leave the folder."""
        name = name_of(entry.path)
        if entry.name.startswith(_HIDDEN):
            self.hidden.append(real)
            return False
        try:
            if self._rules.has(real, entry.is_dir(follow_symlinks=False)):
                self.ignored.append(real)
                return False
            mode = entry.stat().st_mode
        except OSError as error:
            raise UnreadableError.failed(name, error) from None
        if stat.S_ISDIR(mode):
            if real.resolve() != real:  # also true of a junction on Windows
                raise UnreadableError.because(name, "is a link to a folder, which is not followed")
            self.entered.append(real)
            self._waiting += self._entries(entry.path, real)
            return False
        if not stat.S_ISREG(mode):
            raise UnreadableError.because(name, "is a pipe, socket or device")
        if entry.is_symlink():
            self._check_link(name, real.resolve())
        return True

    def _check_link(self, name: str, target: Path) -> None:
        if not target.is_relative_to(self.root):
            raise UnreadableError.because(name, "is a link to a file outside the folder")
        path = self.root
        for part in target.relative_to(self.root).parts:
            path /= part
            if part.startswith(_HIDDEN) or self._rules.has(path, is_folder=path != target):
                raise UnreadableError.because(name, "is a link to a file that is hidden or left out")

    def _count_ignored(self) -> str:
        folders = sum(map(os.path.isdir, self.ignored))
        counts = {"file": len(self.ignored) - folders, "folder": folders}
        return " and ".join(counted(count, noun) for noun, count in counts.items() if count)

    @staticmethod
    def _entries(folder: str, real: Path) -> list[tuple[os.DirEntry[str], Path]]:
        """Each with its real path, last first."""
        try:
            with os.scandir(folder) as entries:
                ordered = sorted(entries, key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            raise UnreadableError.failed(name_of(folder), error) from None
        return [(entry, real / entry.name) for entry in ordered]


def is_no_document(error: UnreadableError, path: str) -> bool:
    """Whether nobody would expect the file to be read, so that it is only counted."""
    suffix = suffix_of(path)
    if suffix in DOCUMENT_SUFFIXES or suffix in UNREAD_SUFFIXES:
        return False
    return isinstance(error, EmptyError) or (isinstance(error, NotTextError) and suffix not in TEXT_SUFFIXES)


def _at_least_one(folder: Folder) -> Iterator[Document]:
    is_empty = True
    for document in folder.documents():
        is_empty = False
        yield document
    if is_empty:
        raise folder.refusal()
