"""Files and standard input, as text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tieredkv.cli.console import tell
from tieredkv.documents import STANDARD_INPUT, Document, UnreadableError, find, name_of
from tieredkv.errors import InputError

__all__ = ["STANDARD_INPUT", "Encoding", "Opening", "name_of", "read_documents", "read_text"]

Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="Of text files with no byte order mark, such as cp1251.  [default: UTF-8, else Windows-1252]",
    ),
]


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
        from tieredkv.stream.encoder import Encoder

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
