"""How `run` and `chat` read documents into a stream."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from tieredkv.archive.passage import Passage
from tieredkv.cli.console import printable, tell
from tieredkv.cli.inputs import Input
from tieredkv.cli.sources import Sources
from tieredkv.documents import Document, Part, UnreadableError
from tieredkv.progress import progress_bar
from tieredkv.session.retrieval import heading
from tieredkv.sizes import counted
from tieredkv.stream import Stream

if TYPE_CHECKING:
    from rich.progress import Progress

_STEP = 1024  # characters that the model reads between updates of the progress bar


class Reader:
    """With a chat template, what it reads joins the user's open message."""

    def __init__(self, stream: Stream, notes: dict[str, str], *, skim: bool = False, raw: bool = False) -> None:
        self.characters = 0
        self.remarks: list[str] = []
        self.sources = Sources(stream.sources, notes)
        self._stream, self._skim, self._raw = stream, skim, raw
        self._replaced: set[str] = set()

    def read(self, inputs: list[Input]) -> None:
        """Afterwards the archive has these files and folders as they are now. After an error, discard the stream."""
        self._discard_old_text(inputs)
        done: set[str] = set()
        with progress_bar() as bar:
            for each in inputs:
                for document in each.documents:
                    source = document.name
                    if document.path:
                        origin = each.folder.root if each.folder else document.path.resolve()
                        source = self.sources.add(document.path, origin)
                    try:
                        self._read(document, source, each.apart, _is_file(document) and source in done, bar)
                    except UnreadableError as error:
                        if not document.in_folder or (error.may_pass and source in self._replaced):
                            raise
                        tell(f"skipped the rest of {document.name}: {error.cause}")
                    done.add(source)

    def _discard_old_text(self, inputs: list[Input]) -> None:
        """Drop the files that will be read again, and those that their folders have lost, all in one step."""
        files = (document.path for each in inputs for document in each.documents if _is_file(document))
        self._replaced = {name for path in files if path and (name := self.sources.find(path))}
        missing: set[str] = set()
        for each in inputs:
            if each.folder:
                lost = self.sources.missing_from(each.folder, self._replaced)
                if not lost and not each.documents:
                    raise each.folder.refusal()
                missing.update(lost)
        if self._replaced or missing:
            self._stream.discard(self._replaced | missing)
            self.sources.remove(missing)
        if self._replaced:
            self.remarks.append(f"replaced the earlier text of {counted(len(self._replaced), 'file')}")
        if missing:
            self.remarks.append(f"dropped the text of {counted(len(missing), 'file')} now gone or left out")

    def _read(self, document: Document, source: str, apart: bool, replace: bool, bar: "Progress") -> None:
        if not self._skim:
            if self._is_headed(document):
                self._stream.transcript.add(heading(source))
            elif apart:
                self._stream.transcript.add("")
            else:
                self._stream.transcript.say("")
        task = bar.add_task(printable(f"{'Skimming' if self._skim else 'Reading'} {source}"), total=document.size and 1)
        done = 0.0
        failures: list[UnreadableError] = []

        def readable_parts() -> Iterator[Part]:  # a `feed` that fails would take back what came before the fault
            try:
                yield from document.parts()
            except UnreadableError as error:
                failures.append(error)

        def pieces(parts: Iterable[Part]) -> Iterator[str]:
            nonlocal done
            for text in (part.text for part in parts):
                step, begun, done = len(text) if self._skim else _STEP, done, document.done
                for start in range(0, len(text), step):
                    bar.update(task, completed=begun + (done - begun) * start / len(text))
                    yield text[start : start + step]
                self.characters += len(text)

        try:
            for (page, section), parts in groupby(readable_parts(), lambda part: (part.page, part.section_name)):
                text = pieces(parts)
                self._stream.feed(text, source=source, page=page, section=section, skim=self._skim, replace=replace)
                replace = False
        finally:
            bar.remove_task(task)
        if failures:
            raise failures[0]

    def _is_headed(self, document: Document) -> bool:
        """Pieces of one text, and a text that a base model is to continue, are read with nothing between them."""
        if self._raw or not document.path:
            return False
        is_named = self._stream.runtime.has_chat_template and bool(document.path.suffix)
        return document.in_folder or not document.is_plain or is_named


def shown_reading(pieces: Sequence[Passage]) -> Iterator[Passage]:
    """The progress of skimmed text that is read through for a question."""
    names = list(dict.fromkeys(piece.source for piece in pieces))
    name = names[0] if len(names) == 1 else counted(len(names), "file")
    tell(f"reading {name} through, since the question is about the whole")
    with progress_bar() as bar:
        yield from bar.track(pieces, description=printable(f"Reading {name}"))


def _is_file(document: Document) -> bool:
    """Standard input and pipes bring new text each time, so it replaces nothing."""
    return bool(document.path and document.size)
