"""The events of a request, on their way from the engine to a client that may be slow to take them."""

import asyncio
from collections import deque
from dataclasses import dataclass

from tieredkv.server.job import End, Event
from tieredkv.server.replies import Events

BACKLOG = 256  # events, past which texts are joined: alone, each takes a hundred times its own size
LONGEST_JOINED = 4096  # characters


@dataclass
class _Letter:
    index: int
    event: Event


class Mailbox:
    """It is for the event loop alone."""

    def __init__(self) -> None:
        self._letters: deque[_Letter] = deque()
        self._last: dict[int, _Letter] = {}  # of each choice, while it has not been taken
        self._has_letters = asyncio.Event()

    def __len__(self) -> int:
        return len(self._letters)

    def put(self, index: int, event: Event) -> None:
        last = self._last.get(index) if len(self._letters) >= BACKLOG else None
        if last and isinstance(event, str) and isinstance(last.event, str) and len(last.event) < LONGEST_JOINED:
            last.event += event
            return
        self._last[index] = letter = _Letter(index, event)
        self._letters.append(letter)
        self._has_letters.set()

    async def events(self, choices: int) -> Events:
        """Until every choice has ended."""
        while choices:
            await self._has_letters.wait()
            letter = self._letters.popleft()
            if not self._letters:
                self._has_letters.clear()
            if self._last.get(letter.index) is letter:
                del self._last[letter.index]
            choices -= isinstance(letter.event, End)
            yield letter.index, letter.event
