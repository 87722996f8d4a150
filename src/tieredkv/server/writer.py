"""Sends a reply in pieces, and keeps its connection alive while there is nothing to send."""

import asyncio
import time

from starlette.types import Send

from tieredkv.server.protocols.base import Exchange
from tieredkv.server.refusals import ApiError

KEEP_ALIVE_SECONDS = 10  # Codex and Claude Code give up after 300 of silence, and nginx after 60
# The first byte fixes the status at 200. A reply that does not stream has no other way to report an error, so it waits
# nearly as long as a proxy would.
FIRST_BYTE_SECONDS = 50


class ReplyWriter:
    """Until it has started, the request can still get a response with another status."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange, self._send = exchange, send
        self.has_started = False
        self._due = time.monotonic() + (KEEP_ALIVE_SECONDS if exchange.streams else FIRST_BYTE_SECONDS)
        self._lock = asyncio.Lock()  # it is fair, so pieces leave in the order in which they were made
        self._ticker = asyncio.create_task(self._keep_alive())

    async def write(self, text: str) -> None:
        self._due = time.monotonic() + KEEP_ALIVE_SECONDS
        is_first, self.has_started = not self.has_started, True
        async with self._lock:
            if is_first:
                media_type = self._exchange.media_type if self._exchange.streams else "application/json"
                headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def end(self, text: str = "") -> None:
        self.stop_keeping_alive()
        await self.write(text)
        await self._send({"type": "http.response.body"})

    async def fail(self, error: ApiError, body: str) -> None:
        """Reports an error after the start. `body` is the protocol's JSON for it."""
        if self._exchange.streams:
            await self.end(self._exchange.failure(error))
        else:  # left unfinished, which closes the connection: a client would take a whole 200 for an answer
            self.stop_keeping_alive()
            await self.write(body)

    def stop_keeping_alive(self) -> None:
        self._ticker.cancel()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._due - time.monotonic())
            if time.monotonic() >= self._due:
                await self.write(
                    self._exchange.keep_alive() if self._exchange.streams else " "
                )  # JSON may open with it
