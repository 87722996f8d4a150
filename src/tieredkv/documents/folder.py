"""The documents that a path stands for."""

import os
import stat
from collections.abc import Callable, Iterator
from functools import partial

from tieredkv.documents.decoding import check_encoding
from tieredkv.documents.document import STANDARD_INPUT, Document, name_of
from tieredkv.documents.reading import Note, UnreadableError

_HIDDEN = (".", "~$")  # the second is the lock on a document that is open in Word


def find(
    path: str | os.PathLike[str], *, raw: bool = False, encoding: str | None = None, note: Note = lambda message: None
) -> Iterator[Document]:
    """The document in a file or `-`, or those in a folder and below it, by name.

    A file that cannot be read raises `InputError` at once. A folder is walked as the result is used: such a file is
    skipped with a `note`, and the error comes at the end if there was no other. With `raw` every file is plain text.
    """
    check_encoding(encoding)
    path = os.fspath(path)
    make = partial(Document, raw=raw, encoding=encoding, note=note)
    if path != STANDARD_INPUT and os.path.isdir(path):  # noqa: PTH112 (Path takes an empty name for the current folder)
        return _walk(path, _entries(path), partial(make, in_folder=True), note)
    return iter([make(path)])


def _walk(
    folder: str, waiting: list[os.DirEntry[str]], make: Callable[[str], Document], note: Note
) -> Iterator[Document]:
    found = 0
    while waiting:
        entry = waiting.pop()
        try:
            if _is_folder(entry):
                waiting += _entries(entry.path)
                continue
            document = make(entry.path)
        except UnreadableError as error:
            note(f"skipped {name_of(entry.path)}: {error.cause}")
            continue
        found += 1
        yield document
    if not found:
        raise UnreadableError.because(name_of(folder), "holds no file that can be read")


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Those that are not hidden, last first."""
    try:
        with os.scandir(folder) as entries:
            shown = (entry for entry in entries if not entry.name.startswith(_HIDDEN))
            return sorted(shown, key=lambda entry: entry.name, reverse=True)
    except OSError as error:
        raise UnreadableError.failed(name_of(folder), error) from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Refuses what could make the walk loop or wait."""
    try:
        mode = entry.stat().st_mode
    except OSError as error:
        raise UnreadableError.failed(name_of(entry.path), error) from None
    if stat.S_ISDIR(mode) and entry.is_symlink():
        raise UnreadableError.because(name_of(entry.path), "is a link to a folder, which is not followed")
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise UnreadableError.because(name_of(entry.path), "is a pipe, socket or device")
    return stat.S_ISDIR(mode)
