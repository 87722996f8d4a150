"""The events of a request, on their way from the runner to a client that may be slow to take them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tieredkv.server.job import End, Event
from tieredkv.session.thinking import Thought

Events = AsyncIterator[tuple[int, Event]]  # each with the index of its choice

BACKLOG = 256  # events, past which texts are joined: alone, each takes a hundred times its own size
LONGEST_JOINED = 4096  # characters


@dataclass
class _Entry:
    index: int
    event: Event


class EventQueue:
    """It is for the event loop alone."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._last: dict[int, _Entry] = {}  # of each choice, while it has not been taken
        self._has_entries = asyncio.Event()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, index: int, event: Event) -> None:
        last = self._last.get(index) if len(self._entries) >= BACKLOG else None
        if last and (joined := _joined(last.event, event)):
            last.event = joined
            return
        self._last[index] = entry = _Entry(index, event)
        self._entries.append(entry)
        self._has_entries.set()

    async def events(self, choices: int) -> Events:
        """Until every choice has ended."""
        while choices:
            await self._has_entries.wait()
            entry = self._entries.popleft()
            if not self._entries:
                self._has_entries.clear()
            if self._last.get(entry.index) is entry:
                del self._last[entry.index]
            choices -= isinstance(entry.event, End)
            yield entry.index, entry.event


def _joined(first: Event, second: Event) -> Event | None:
    if isinstance(first, Thought) and isinstance(second, Thought) and len(first.text) < LONGEST_JOINED:
        return Thought(first.text + second.text)
    is_text = isinstance(first, str) and isinstance(second, str) and len(first) < LONGEST_JOINED
    return f"{first}{second}" if is_text else None
