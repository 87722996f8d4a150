"""A chat whose turns can be stopped and taken back."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tieredkv.errors import InputError
from tieredkv.stream.answer import Answer, Turn
from tieredkv.stream.chat import Chat
from tieredkv.stream.stream import Stream

UNDO_DEPTH = 8  # each takes a copy of the memory


class Conversation:
    """Every change is made on a copy of the stream, so an interruption never meets the stream itself."""

    def __init__(self, chat: Chat[Stream]) -> None:
        self.chat = chat
        self._earlier: deque[Chat[Stream]] = deque(maxlen=UNDO_DEPTH)
        self._asked: Chat[Stream] | None = None  # holds the answer in progress
        self._last = Turn("", "", False)

    @property
    def is_cut_short(self) -> bool:
        return self._last.is_cut_short

    @property
    def answer_tokens(self) -> int:
        return self._last.tokens

    @contextmanager
    def change(self) -> Iterator[Chat[Stream]]:
        """One step that can be undone, all or nothing."""
        chat = self.chat.fork()
        yield chat
        self._step_to(chat)

    def read(self, text: Iterable[str]) -> None:
        """Add to the user's next message."""
        with self.change() as chat:
            chat.add("")
            chat.stream.feed(text)

    def answer(self, message: str, max_new_tokens: int, **options: Any) -> Answer:
        """Whether the answer ends or is stopped, `keep` then makes it part of the conversation."""
        self._asked, chat = None, self.chat.fork()
        answer = chat.stream.ask(message, max_new_tokens, **options)
        self._asked, self._last = chat, answer.turn
        return answer

    def keep(self) -> bool:
        """Whether there was a turn to keep. A message that was stopped before its answer began is dropped."""
        asked, self._asked = self._asked, None
        if not asked or not (self._last.pieces or self._last.has_ended):
            return False
        asked.stream.keep_answer()
        self._step_to(asked)
        return True

    def forget(self, **what: Any) -> int:
        """As `Stream.forget`. The steps before it hold the text, so they can no longer be undone."""
        stream = self.chat.stream.fork()
        count = stream.forget(**what)
        self.chat = Chat(stream)
        self._earlier.clear()
        return count

    def undo(self) -> None:
        if not self._earlier:
            raise InputError(f"there is nothing to undo: only the last {UNDO_DEPTH} turns since starting can be")
        self.chat = self._earlier.pop()

    def _step_to(self, chat: Chat[Stream]) -> None:
        self._earlier.append(self.chat)
        self.chat = chat
