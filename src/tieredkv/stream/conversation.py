"""A chat whose turns can be stopped and taken back."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tieredkv.errors import InputError
from tieredkv.stream.chat import Chat

UNDO_DEPTH = 8  # each takes a copy of the memory


class Conversation:
    """An answer is written on a copy of the stream, and then read into it as the template writes a past turn.

    So the tokens are the template's, however they were sampled, and an interruption never meets the stream itself.
    """

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._earlier: deque[Chat] = deque(maxlen=UNDO_DEPTH)
        self._asked: Chat | None = None  # has read the message that is being answered
        self._pieces: list[str] = []
        self.is_cut_short, self.answer_tokens = False, 0  # of the last answer that ended

    def read(self, text: Iterable[str]) -> None:
        """Add to the user's next message, all or nothing."""
        with self._change(self.chat.fork()) as chat:
            chat.add(text)

    def answer(self, message: str, max_new_tokens: int, **options: Any) -> Iterator[str]:
        """The answer in pieces. Whether it ends or is stopped, `keep` then makes it part of the conversation."""
        self._asked, self._pieces = None, []
        asked = self.chat.fork()
        asked.ask(message)
        writer = asked.fork()
        writer.end_message()
        self._asked, before = asked, writer.stream.tokens
        for piece in writer.generate(max_new_tokens, **options):
            self._pieces.append(piece)
            yield piece
        self.is_cut_short, self.answer_tokens = not writer.answered, writer.stream.tokens - before
        self._pieces.append("")  # even an empty answer is a turn

    def keep(self) -> bool:
        """Whether there was a turn to keep. A message that was stopped before its answer began is dropped."""
        asked, self._asked = self._asked, None
        if asked and self._pieces:
            with self._change(asked):
                asked.read_answer("".join(self._pieces))
        return bool(asked and self._pieces)

    def undo(self) -> None:
        if not self._earlier:
            raise InputError(f"there is nothing to undo: only the last {UNDO_DEPTH} turns since starting can be")
        self.chat = self._earlier.pop()

    @contextmanager
    def _change(self, chat: Chat) -> Iterator[Chat]:
        yield chat
        self._earlier.append(self.chat)
        self.chat = chat
