"""How `run` and `chat` read documents into a stream."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.progress import Progress

from tieredkv.archive.passage import CONVERSATION
from tieredkv.archive.recall import heading
from tieredkv.cli.progress import printable, tell
from tieredkv.documents import Document, Part, UnreadableError
from tieredkv.progress import progress_bar
from tieredkv.stream import Stream
from tieredkv.stream.chat import Chat, framing

_STEP = 1024  # characters that the model reads between updates of the progress bar


def source_names(stream: Stream) -> dict[str, str]:
    """By the real path that each would have from here, since one file goes by many names."""
    names = (name for name in stream.sources if name != CONVERSATION and "\0" not in name)
    return {os.path.realpath(name): name for name in names}


class Reader:
    """With a chat template, what it reads joins the user's open message."""

    def __init__(self, stream: Stream, *, skim: bool = False, raw: bool = False) -> None:
        self.characters, self.replaced = 0, 0
        self._stream, self._chat, self._skim, self._raw = stream, framing(stream), skim, raw
        self._source_of = source_names(stream)

    def read(self, documents: Iterable[Document], apart: bool = False) -> None:
        """With `apart` each begins a paragraph, as those with a heading always do."""
        with progress_bar() as bar:
            for document in documents:
                before = self._stream.archive and self._stream.archive.fork() if self._is_known(document) else None
                try:
                    self._read(document, apart, bar)
                except UnreadableError as error:
                    if not document.in_folder:
                        raise
                    self._stream.archive = before or self._stream.archive
                    kept = "; the archive keeps its earlier text" if before else ""
                    tell(f"skipped the rest of {document.name}: {error.cause}{kept}")

    @property
    def remarks(self) -> list[str]:
        return [f"replaced the earlier text of {self.replaced:,} file{'s' * (self.replaced > 1)}"] * bool(self.replaced)

    def _read(self, document: Document, apart: bool, bar: Progress) -> None:
        source, replace = self._source(document), self._is_known(document)
        if not self._skim:
            is_headed = self._is_headed(document)
            (self._chat.add if is_headed or apart else self._chat.say)(heading(source) if is_headed else "")
        task = bar.add_task(printable(f"{'Skimming' if self._skim else 'Reading'} {source}"), total=document.size and 1)
        done = 0.0

        def pieces(parts: Iterable[Part]) -> Iterator[str]:
            nonlocal done
            for text in (part.text for part in parts):
                step, begun, done = len(text) if self._skim else _STEP, done, document.done
                for start in range(0, len(text), step):
                    bar.update(task, completed=begun + (done - begun) * start / len(text))
                    yield text[start : start + step]
                self.characters += len(text)

        try:
            for page, parts in groupby(document.parts(), lambda part: part.page):
                self._stream.feed(pieces(parts), source=source, page=page, skim=self._skim, replace=replace)
                replace = False
        finally:
            bar.remove_task(task)
        self.replaced += self._is_known(document)
        if document.path and self._stream.archive:
            self._source_of[os.path.realpath(document.path)] = source

    def _is_known(self, document: Document) -> bool:
        """Standard input and pipes bring new text each time."""
        return bool(document.path and document.size and os.path.realpath(document.path) in self._source_of)

    def _source(self, document: Document) -> str:
        if not document.path:
            return document.name
        name = self._source_of.get(os.path.realpath(document.path)) or os.path.normpath(document.name)
        return f"./{name}" if name == CONVERSATION else name

    def _is_headed(self, document: Document) -> bool:
        """Pieces of one text, and a text that a base model is to continue, are read with nothing between them."""
        if self._raw or not document.path:
            return False
        is_named = isinstance(self._chat, Chat) and bool(document.path.suffix)
        return document.in_folder or not document.is_plain or is_named
