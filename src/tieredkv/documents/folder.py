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
    """One walk over a folder. Its lists of what was not read hold real paths, and are whole when `documents` ends."""

    def __init__(self, path: str, *, raw: bool, encoding: str | None, exclude: Sequence[str], note: Note) -> None:
        self.path, self.root = path, Path(path).resolve()
        self.hidden: list[Path] = []
        self.ignored: list[Path] = []  # by git, or by `exclude`
        self.unavailable: list[Path] = []  # for a reason that may pass, such as a failing disk
        self._note = note
        self._make = partial(Document, raw=raw, encoding=encoding, note=note, in_folder=True)
        self._rules = Ignored(self.root, path, exclude)
        self._waiting = self._entries(path, self.root)

    def documents(self) -> Iterator[Document]:
        textless: Counter[str] = Counter()
        while self._waiting:
            entry, real = self._waiting.pop()
            try:
                document = self._visit(entry, real)
            except UnreadableError as error:
                if _is_no_document(error, suffix_of(entry.name)):
                    textless[name_of(real.suffix.lower()) or "with no suffix"] += 1
                else:
                    self._note(f"skipped {name_of(entry.path)}: {error.cause}")
                if error.may_pass:
                    self.unavailable.append(real)
                continue
            if document:
                yield document
        if count := textless.total():
            kinds = ", ".join(f"{number:,} {suffix}" for suffix, number in textless.most_common(5))
            kinds += " and others" if len(textless) > 5 else ""
            self._note(f"skipped {counted(count, 'binary or empty file')} of {name_of(self.path)}: {kinds}")
        if self.ignored:
            self._note(f"left out {self._count_ignored()} of {name_of(self.path)}, by .gitignore or --exclude")

    def refusal(self) -> UnreadableError:
        """The error for a walk that found no document."""
        return UnreadableError.because(name_of(self.path), "holds no file that can be read")

    def _visit(self, entry: os.DirEntry[str], real: Path) -> Document | None:
        """Refuses what could make the walk loop, wait or leave the folder."""
        name = name_of(entry.path)
        if entry.name.startswith(_HIDDEN):
            self.hidden.append(real)
            return None
        try:
            if self._rules.has(real, entry.is_dir(follow_symlinks=False)):
                self.ignored.append(real)
                return None
            mode = entry.stat().st_mode
        except OSError as error:
            raise UnreadableError.failed(name, error) from None
        if stat.S_ISDIR(mode):
            if real.resolve() != real:  # also true of a junction on Windows
                raise UnreadableError.because(name, "is a link to a folder, which is not followed")
            self._waiting += self._entries(entry.path, real)
            return None
        if not stat.S_ISREG(mode):
            raise UnreadableError.because(name, "is a pipe, socket or device")
        if entry.is_symlink():
            self._check_link(name, real.resolve())
        return self._make(entry.path)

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


def _is_no_document(error: UnreadableError, suffix: str) -> bool:
    """Whether nobody would expect the file to be read, so that it is only counted."""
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
