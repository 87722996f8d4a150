"""What the routes and the handler need of a protocol."""

import json
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, ClassVar

from fastapi import APIRouter

from tieredkv.server.events import Events
from tieredkv.server.job import Event, Job
from tieredkv.server.refusals import ApiError, public
from tieredkv.server.service import Service

Json = dict[str, Any]


class Exchange(ABC):
    """One request and its reply. It is made and planned on worker threads, and replies on the event loop."""

    media_type = "text/event-stream; charset=utf-8"
    streams = False
    recalled_bytes = 0  # of a history that the request names, and does not carry

    @abstractmethod
    def plan(self) -> list[Job]:
        """Does the slow part, such as tokenising, and refuses all that can be refused."""

    @abstractmethod
    async def whole(self, events: Events) -> Json: ...

    def close(self) -> None:  # noqa: B027
        """Called when the reply is over, however it ended."""

    # The rest are only for one that `streams`. The last two can be called while it is still being planned.

    def stream(self, events: Events) -> AsyncIterator[str]:
        raise NotImplementedError

    def keep_alive(self) -> str:
        """An event that adds nothing to the reply. A comment would not do: clients' timers count only events."""
        raise NotImplementedError

    def failure(self, error: ApiError) -> str:
        """The events that end the stream with an error."""
        raise NotImplementedError


class Query(Exchange):
    """It is answered without running the model."""

    def __init__(self, answer: Callable[[], Json], recalled_bytes: int = 0) -> None:
        self._answer, self.recalled_bytes = answer, recalled_bytes

    def plan(self) -> list[Job]:
        self._body = self._answer()
        return []

    async def whole(self, events: Events) -> Json:
        return self._body


class Incremental(Exchange):
    """A reply of one choice, whose whole is what its stream adds up to. So the two cannot differ."""

    def _opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def _chunks(self, event: Event) -> Iterable[Json]:
        """Adds the event to the reply. Each chunk is written out before the next is asked for."""

    @abstractmethod
    def _idle(self) -> Iterable[Json]:
        """The chunks of `keep_alive`."""

    @abstractmethod
    def _failure(self, error: ApiError) -> Iterable[Json]: ...

    @abstractmethod
    def _result(self) -> Json: ...

    def _framed(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\ndata: {json.dumps(chunk)}\n\n"

    async def whole(self, events: Events) -> Json:
        async for _, event in events:
            if isinstance(event, Exception):
                raise public(event)
            deque(self._chunks(event), maxlen=0)
        return self._result()

    async def stream(self, events: Events) -> AsyncIterator[str]:
        if text := "".join(map(self._framed, self._opening())):
            yield text
        async for _, event in events:
            if isinstance(event, Exception):
                yield self.failure(public(event))
                return
            if text := "".join(map(self._framed, self._chunks(event))):
                yield text

    def keep_alive(self) -> str:
        return "".join(map(self._framed, self._idle()))

    def failure(self, error: ApiError) -> str:
        return "".join(map(self._framed, self._failure(error)))


class Protocol(ABC):
    prefixes: ClassVar[tuple[str, ...]]  # of its paths, under which even a wrong one gets its form of error

    def __init__(self, service: Service) -> None:
        self._service, self._started = service, int(time.time())

    @abstractmethod
    def exchanges(self) -> dict[str, Callable[[bytes], Exchange]]:
        """For each path that takes a POST, what parses its body. They are all served within the same limits."""

    def add_routes(self, router: APIRouter) -> None:  # noqa: B027
        """Its routes that take no body."""

    @abstractmethod
    def error(self, error: ApiError) -> Json: ...

    @abstractmethod
    def model(self, name: str) -> Json: ...

    @abstractmethod
    def models(self) -> Json: ...
