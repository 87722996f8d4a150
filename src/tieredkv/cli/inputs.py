"""Files and standard input, as text."""

import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tieredkv.cli.console import tell
from tieredkv.documents import STANDARD_INPUT, Document, EmptyError, Folder, UnreadableError, find, is_folder, name_of
from tieredkv.errors import InputError

_PATIENCE = 2.0  # seconds of silence on standard input before the wait is explained

Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="Of text files with no byte order mark, such as cp1251.  [default: UTF-8, else a guess]",
    ),
]


class Input(NamedTuple):
    """A path that the user gave, with the documents that it stands for."""

    documents: list[Document]
    folder: Folder | None = None
    apart: bool = False  # it begins a paragraph, as a document with a heading always does


def open_input(path: str, *, raw: bool = False, encoding: str | None = None, exclude: Sequence[str] = ()) -> Input:
    """Refuses a file that cannot be read. A folder may have no documents."""
    if not is_folder(path):
        return Input(list(find(path, raw=raw, encoding=encoding, note=tell)))
    folder = Folder(path, raw=raw, encoding=encoding, exclude=exclude, note=tell)
    return Input(list(folder.documents()), folder)


def piped_input(raw: bool, encoding: str | None) -> Input | None:
    """Standard input, unless it is a terminal or empty.

    A silent pipe is waited for, since giving up on a slow program would mean answering without its text.
    """
    if sys.stdin is None or sys.stdin.isatty():
        return None
    notice = threading.Timer(_PATIENCE, tell, ["waiting for standard input; if none is to come, add < /dev/null"])
    notice.start()
    try:
        sys.stdin.buffer.peek(1)  # type: ignore[union-attr]
    except OSError:  # nohup leaves it open only for writing
        return None
    finally:
        notice.cancel()
    try:
        return open_input(STANDARD_INPUT, raw=raw, encoding=encoding)
    except EmptyError:
        return None


def is_input_begun() -> bool:
    """Whether standard input is a file that another program is reading, as in `while read q; do ...; done < file`."""
    with suppress(OSError):
        if sys.stdin and stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode):
            return os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR) > 0
    return False


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """All of one file (`-` is standard input) as plain text, with every line end as `\\n`."""
    if str(path) != STANDARD_INPUT and Path(path).is_dir():
        raise InputError(f"cannot read {name_of(path)}: Is a directory")
    return "".join(_texts(next(find(path, raw=True, encoding=encoding, note=tell))))


def read_documents(paths: list[str], encoding: str | None = None) -> list[str]:
    """The whole text of each document in these files and folders."""
    return ["".join(_texts(document)) for path in paths for document in find(path, encoding=encoding, note=tell)]


class Opening:
    """The start of a file, or of a folder's documents in a row, which is read no further than it is needed."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self._unread = _in_a_row(find(path, encoding=encoding, note=tell))
        self._read = [next(self._unread)]  # what cannot be read is refused before a model is loaded

    def text(self, tokenizer: Any, tokens: int) -> str:
        """A text whose first `tokens` tokens are those of the whole."""
        from tieredkv.session.tokenizer import Encoder

        encoder, settled = Encoder(tokenizer), 0
        for stretch in self._stretches():
            for ids in encoder.push(stretch):
                settled += len(ids)
                if settled >= tokens:
                    return "".join(self._read)
        return "".join(self._read)

    def _stretches(self) -> Iterator[str]:
        yield from self._read
        for stretch in self._unread:
            self._read.append(stretch)
            yield stretch


def _in_a_row(documents: Iterator[Document]) -> Iterator[str]:
    for index, document in enumerate(documents):
        if index:
            yield "\n\n"
        yield from _texts(document)


def _texts(document: Document) -> Iterator[str]:
    try:
        for part in document.parts():
            yield part.text
    except UnreadableError as error:
        if not document.in_folder:
            raise
        tell(f"skipped the rest of {document.name}: {error.cause}")
