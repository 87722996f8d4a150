"""What `tieredkv run` does once it has a model: read, write, save and sum up."""

import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tieredkv.archive.words import told_and_asked
from tieredkv.cli.console import show, tell, tell_sources
from tieredkv.cli.inputs import Input
from tieredkv.cli.reader import Reader
from tieredkv.stream import Stream
from tieredkv.stream.chat import Prose, framing
from tieredkv.stream.thinking import Thought


class Job:
    """With a chat template, the files and then the prompt make one user message, which stays open until a prompt."""

    def __init__(self, stream: Stream, notes: dict[str, str]) -> None:
        self.stream = stream
        self._notes, self._chat = notes, framing(stream)
        self._report: list[str] = []

    def save(self, path: Path) -> None:
        self.stream.save(path, self._notes)

    def read(self, instructions: str | None, inputs: list[Input], skim: bool, raw: bool) -> None:
        tokens, started = self.stream.tokens, time.perf_counter()
        if instructions:
            self._chat.instruct(instructions)
        reader = Reader(self.stream, self._notes, skim=skim, raw=raw)
        reader.read(inputs)
        self._notes = self._notes | reader.sources.notes
        if skim:
            self._record("skimmed", reader.characters, "characters", started)
        else:
            self._record("read", self.stream.tokens - tokens, "tokens", started)
        self._report += reader.remarks

    def write(self, prompt: str | None, count: int, sampling: dict[str, Any], must_search: bool = False) -> None:
        """Prints the text as it comes. Passages would break into a text that a base model is to continue."""
        is_continued = isinstance(self._chat, Prose) and not must_search and not self.stream.memory_lacks_text
        if prompt and is_continued and not told_and_asked(prompt)[1]:
            self.stream.feed(prompt)
            prompt = None
        if prompt:
            answer = self.stream.ask(prompt, count, leave_open=True, **sampling)
            started = self._show(answer.with_thoughts())
            written, is_cut_short = answer.turn.tokens, answer.turn.is_cut_short
            if count:
                tell_sources(answer)
        elif count:
            before = self.stream.tokens
            started = self._show(self._chat.generate(count, **sampling))
            written = self.stream.tokens - before
            is_cut_short = self.stream.speaker == "assistant" and not self._chat.answered
        if count:
            if is_cut_short:
                tell(f"the answer was cut short by --max-new-tokens {count}")
            self._record("wrote", written, "tokens", started)

    def summary(self) -> str:
        cache, archive = self.stream.cache, self.stream.archive
        memory = f"{self.stream.tokens:,} tokens in a memory of {cache.nbytes:,} bytes ({cache.spec})"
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
