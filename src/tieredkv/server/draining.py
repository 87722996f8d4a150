"""Letting a client finish sending a request that was refused before it was read.

Many clients read nothing until they have sent everything. A connection that is closed on them in the meantime is reset,
and they never see the refusal.
"""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

SILENT_SECONDS = 5  # for which a refused client may send nothing


class Draining:
    """A refusal is sent in full at once, but ends only when the rest of the request has been thrown away."""

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app, self._seconds = app, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_unread, is_refused, is_open = True, False, False

        async def receiving() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            nonlocal is_refused, is_open
            is_refused = is_refused or message.get("status", 0) >= 400
            if is_refused and is_unread and message["type"] == "http.response.body":
                message, is_open = {**message, "more_body": True}, True
            await send(message)

        await self._app(scope, receiving, sending)
        if is_open:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds):
                    while is_unread:
                        async with asyncio.timeout(SILENT_SECONDS):
                            await receiving()
            await send({"type": "http.response.body"})
