"""A chat whose turns can be stopped and taken back."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tieredkv.errors import InputError
from tieredkv.stream.answer import Answer
from tieredkv.stream.stream import Stream

# Each step that can be undone takes a copy of the memory. The last one is kept whatever its size.
UNDO_DEPTH, UNDO_BYTES = 8, 2 << 30


class Conversation:
    """Every change is made on a fork of the stream, so an interruption never meets the stream itself."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._earlier: deque[Stream] = deque(maxlen=UNDO_DEPTH)
        self._asked: tuple[Stream, Answer] | None = None

    @contextmanager
    def change(self) -> Iterator[Stream]:
        """One step that can be undone, all or nothing."""
        stream = self.stream.fork()
        yield stream
        self._step_to(stream)

    def answer(self, message: str, max_new_tokens: int | None, **options: Any) -> Answer:
        """Whether the answer ends or is stopped, `keep` then makes it part of the conversation."""
        self._asked, stream = None, self.stream.fork()
        answer = stream.ask(message, max_new_tokens, **options)
        self._asked = stream, answer
        return answer

    def keep(self) -> bool:
        """Whether there was a turn to keep. A message that was stopped before its answer began is dropped."""
        asked, self._asked = self._asked, None
        if not asked:
            return False
        stream, answer = asked
        if not (answer.text or answer.reply.finish_reason):
            return False
        stream.keep_answer()
        self._step_to(stream)
        return True

    def forget(self, **what: Any) -> int:
        """As `Stream.forget`. The steps before it hold the text, so they can no longer be undone."""
        stream = self.stream.fork()
        count = stream.forget(**what)
        self.stream = stream
        self._earlier.clear()
        return count

    def undo(self) -> None:
        if not self._earlier:
            raise InputError(f"there is nothing to undo: at most the last {UNDO_DEPTH} turns since starting can be")
        self.stream = self._earlier.pop()

    def _step_to(self, stream: Stream) -> None:
        self._earlier.append(self.stream)
        self.stream = stream
        while len(self._earlier) > 1 and sum(each.cache.nbytes for each in self._earlier) > UNDO_BYTES:
            self._earlier.popleft()
