"""What `tieredkv run` does once it has a model: read, write, save and sum up."""

import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tieredkv.archive.query import asks
from tieredkv.cli.console import show, tell, tell_sources
from tieredkv.cli.inputs import Input
from tieredkv.cli.reader import Reader, shown_reading
from tieredkv.cli.startup import instruct
from tieredkv.session.thinking import Thought
from tieredkv.stream import Stream
from tieredkv.stream.stream import NEW_TOKENS


class Job:
    """With a chat template, the files and then the prompt make one user message, which stays open until a prompt."""

    def __init__(self, stream: Stream, notes: dict[str, str], quotes: bool = False) -> None:
        self.stream = stream
        self._notes, self._quotes = notes, quotes
        self._report: list[str] = []

    def save(self, path: Path) -> None:
        self.stream.save(path, self._notes)

    def read(self, instructions: str | None, inputs: list[Input], skim: bool, raw: bool) -> None:
        tokens, started = self.stream.tokens, time.perf_counter()
        if instructions or (self.stream.runtime.default_messages and not tokens):
            instruct(self.stream, instructions)
        reader = Reader(self.stream, self._notes, skim=skim, raw=raw)
        if inputs:
            reader.read(inputs)
        self._notes = self._notes | reader.sources.notes
        if skim:
            self._record("skimmed", reader.characters, "characters", started)
        else:
            self._record("read", self.stream.tokens - tokens, "tokens", started)
        self._report += reader.remarks

    def write(self, prompt: str | None, count: int | None, sampling: dict[str, Any], must_search: bool = False) -> None:
        """Prints the text as it comes. Passages would break into a text that a base model is to continue."""
        stream = self.stream
        is_continued = not (stream.runtime.has_chat_template or must_search or stream.memory_lacks_text)
        if prompt and is_continued and not asks(prompt):
            stream.feed(prompt)
            prompt = None
        if prompt:
            answer = stream.ask(prompt, count, leave_open=True, progress=shown_reading, **sampling)
            started = self._show(answer.with_thoughts())
            count, written, is_cut_short = answer.reply.max_tokens, len(answer.reply.ids), answer.is_cut_short
            if count:
                tell_sources(answer, self._quotes)
        elif count := NEW_TOKENS if count is None else count:
            before = stream.tokens
            started = self._show(stream.generate(count, **stream.transcript.options_to_go_on() | sampling))
            written, is_cut_short = stream.tokens - before, stream.transcript.is_answering
        if count:
            if is_cut_short:
                tell(f"the answer was cut short by --max-new-tokens {count}")
            self._record("wrote", written, "tokens", started)

    def summary(self) -> str:
        cache, archive = self.stream.cache, self.stream.archive
        memory = f"{self.stream.tokens:,} tokens in a memory of {cache.nbytes:,} bytes ({cache.spec})"
        if cache.memory.auto:
            memory = f"{self.stream.tokens:,} tokens in {cache.nbytes:,} bytes of {cache.summary}"
        return "; ".join([*self._report, memory, *([archive.summary] if archive else [])])

    @staticmethod
    def _show(pieces: Iterator[Thought | str]) -> float:
        """Returns when the first piece came, since the wait before it is the prefill."""
        first, started = list(islice(pieces, 1)), time.perf_counter()
        show(chain(first, pieces))
        return started

    def _record(self, verb: str, count: int, unit: str, started: float) -> None:
        if count:
            speed = f" ({count / (time.perf_counter() - started):,.1f} a second)" if count > 2 else ""
            self._report.append(f"{verb} {count:,} {unit}{speed}")
