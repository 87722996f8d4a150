"""What `tieredkv run` does once it has a model: read, write, save and sum up."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tieredkv.cli.progress import printable, tell
from tieredkv.progress import progress_bar
from tieredkv.stream import Stream
from tieredkv.stream.chat import PARAGRAPH, SPEAKER_NOTE, SYSTEM_NOTE, Chat

_STEP = 1024  # characters between updates of the progress bar


class Session:
    """With a chat template, the files and then the prompt make one user message, which stays open until a prompt."""

    def __init__(self, stream: Stream, notes: dict[str, str]) -> None:
        self.stream = stream
        self._notes = notes
        speaker, system = notes.get(SPEAKER_NOTE, ""), notes.get(SYSTEM_NOTE)
        self.chat = Chat(stream, speaker, system) if stream.tokenizer.chat_template else None
        self._report: list[str] = []

    def save(self, path: Path) -> None:
        self.stream.save(path, self._notes | ({SPEAKER_NOTE: self.chat.speaker} if self.chat else {}))

    def read(self, instructions: str | None, texts: list[str], prompt: str | None) -> None:
        start = self._mark()
        if instructions and self.chat:
            self.chat.instruct(instructions)
            self._notes = self._notes | {SYSTEM_NOTE: instructions}
        elif instructions:
            self.stream.feed(instructions + PARAGRAPH, pin=True)
        if texts:
            with with_progress(texts) as pieces:
                (self.chat.say if self.chat else self.stream.feed)(pieces)
        if prompt and self.chat:
            self.chat.ask(prompt)
            self.chat.end_message()
        elif prompt:
            self.stream.feed(prompt)
        self._record("read", start)

    def write(self, count: int, sampling: dict[str, Any]) -> None:
        """Prints the text as it comes."""
        if count == 0:
            return
        start = self._mark()
        show((self.chat or self.stream).generate(count, **sampling))
        if self.chat and self.chat.speaker == "assistant" and not self.chat.answered:
            tell(f"the answer was cut short by --max-new-tokens {count}")
        self._record("wrote", start)

    def summary(self) -> str:
        cache = self.stream.cache
        memory = f"{self.stream.tokens:,} tokens in a memory of {cache.nbytes:,} bytes ({cache.spec})"
        return "; ".join([*self._report, memory])

    def _mark(self) -> tuple[int, float]:
        return self.stream.tokens, time.perf_counter()

    def _record(self, verb: str, start: tuple[int, float]) -> None:
        tokens, now = self._mark()
        if count := tokens - start[0]:
            self._report.append(f"{verb} {count:,} tokens ({count / (now - start[1]):,.1f} a second)")


def show(pieces: Iterable[str]) -> None:
    """Print text as it comes, and end its line."""
    piece = ""
    try:
        for piece in pieces:
            shown = printable(piece) if sys.stdout.isatty() else piece
            encoding = sys.stdout.encoding or "utf-8"
            print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        if piece and not piece.endswith("\n"):
            print(flush=True)


@contextmanager
def with_progress(texts: list[str]) -> Iterator[Iterator[str]]:
    """The texts in pieces, with a bar that moves as they are taken."""
    with progress_bar() as bar:
        task = bar.add_task("Reading", total=sum(map(len, texts)))

        def pieces() -> Iterator[str]:
            for text in texts:
                for start in range(0, len(text), _STEP):
                    yield (piece := text[start : start + _STEP])
                    bar.advance(task, len(piece))

        yield pieces()
