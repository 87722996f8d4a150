"""How `run` and `chat` read documents into a stream."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.progress import Progress

from tieredkv.archive.recall import heading
from tieredkv.cli.console import printable, tell
from tieredkv.cli.sources import Sources
from tieredkv.documents import Document, Part, UnreadableError
from tieredkv.progress import progress_bar
from tieredkv.stream import Stream
from tieredkv.stream.chat import Chat, framing

_STEP = 1024  # characters that the model reads between updates of the progress bar


class Reader:
    """With a chat template, what it reads joins the user's open message."""

    def __init__(self, stream: Stream, notes: dict[str, str], *, skim: bool = False, raw: bool = False) -> None:
        self.characters, self.replaced = 0, 0
        self._stream, self._chat, self._skim, self._raw = stream, framing(stream), skim, raw
        self.sources = Sources(stream.sources, notes)

    def read(self, documents: Iterable[Document], apart: bool = False) -> None:
        """With `apart` each begins a paragraph, as those with a heading always do."""
        with progress_bar() as bar:
            for document in documents:
                # Standard input and pipes bring new text each time.
                archive, path = self._stream.archive, document.path
                before = archive.fork() if archive and path and document.size and self.sources.find(path) else None
                try:
                    self._read(document, apart, bool(before), bar)
                except UnreadableError as error:
                    if not document.in_folder:
                        raise
                    self._stream.archive = before or self._stream.archive
                    kept = "; the archive keeps its earlier text" if before else ""
                    tell(f"skipped the rest of {document.name}: {error.cause}{kept}")

    @property
    def remarks(self) -> list[str]:
        return [f"replaced the earlier text of {self.replaced:,} file{'s' * (self.replaced > 1)}"] * bool(self.replaced)

    def _read(self, document: Document, apart: bool, is_known: bool, bar: Progress) -> None:
        source, replace = self.sources.name(document.path) if document.path else document.name, is_known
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
        self.replaced += is_known

    def _is_headed(self, document: Document) -> bool:
        """Pieces of one text, and a text that a base model is to continue, are read with nothing between them."""
        if self._raw or not document.path:
            return False
        is_named = isinstance(self._chat, Chat) and bool(document.path.suffix)
        return document.in_folder or not document.is_plain or is_named
