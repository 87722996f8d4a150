"""Admitting a request within the server's limits, and sending its response."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Send

from tieredkv.server.events import EventQueue
from tieredkv.server.job import Event, Job
from tieredkv.server.protocols.base import Exchange, Protocol
from tieredkv.server.refusals import ApiError, public
from tieredkv.server.runner import Runner
from tieredkv.server.writer import ReplyWriter

BODY_SECONDS = 60  # a client that stalls must not keep its place
GONE = 499  # nginx's status for a client that left
LARGE = 1 << 18  # bytes
LARGE_BYTES, LARGE_REQUESTS = 512 << 20, 4  # large bodies share the more of these: bytes, or the largest requests


@dataclass(frozen=True)
class Limits:
    queue: int  # requests that may wait beside a full batch
    request_bytes: int
    api_key: str | None


class _Concurrency:
    """How many requests are parsed and planned at once. Each takes several times its size, and a share of the GIL."""

    def __init__(self, parsing: int, planning: int) -> None:
        self.parsing, self.planning = asyncio.Semaphore(parsing), asyncio.Semaphore(planning)


class RequestHandler:
    """It runs on the event loop alone, so it needs no lock."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._runner, self._limits = runner, limits
        # Apart, so that no chat waits behind documents.
        self._small, self._large = _Concurrency(2, 4), _Concurrency(1, 2)
        self._taken: dict[int, int] = {}  # the bytes of each request that has a place, by its id
        self.responses: Counter[int] = Counter()

    async def serve(self, request: Request, protocol: Protocol, parse: Callable[[bytes], Exchange], send: Send) -> None:
        self._taken[id(request)] = 0
        try:
            try:
                exchange, concurrency = await self._parsed(request, parse)
                response = await self._answer(request, protocol, exchange, concurrency, send)
            except ApiError as error:
                response = refusal(error, protocol)
                error.__traceback__ = error.__context__ = None  # or a cycle keeps the request until a collection
            self.responses[response.status_code if response else 200] += 1
            if response:
                await response(request.scope, request.receive, send)
        except ClientDisconnect:
            self.responses[GONE] += 1
        finally:
            del self._taken[id(request)]

    async def _answer(
        self, request: Request, protocol: Protocol, exchange: Exchange, concurrency: _Concurrency, send: Send
    ) -> Response | None:
        """The response to send, or None if it has been sent in pieces."""
        jobs: list[Job] = []
        queue, writer = EventQueue(), ReplyWriter(exchange, send)
        watcher = asyncio.create_task(_watch(request, queue))
        try:
            async with concurrency.planning:
                if watcher.done():
                    raise ApiError("the client has left", status=GONE)
                jobs = await run_in_threadpool(exchange.plan)
            self._submit(jobs, queue)
            events = queue.events(len(jobs))
            if exchange.streams:
                async for text in exchange.stream(events):
                    await writer.write(text)
                await writer.end()
                return None
            response = JSONResponse(await exchange.whole(events))
            if not writer.has_started:
                return response
            await writer.end(bytes(response.body).decode())
        except Exception as error:
            if not writer.has_started:
                raise
            await writer.fail(public(error), json.dumps(protocol.error(public(error))))
            if not isinstance(error, ApiError):
                raise  # for the log
        finally:
            writer.stop_keeping_alive()
            watcher.cancel()
            exchange.close()
            for job in jobs:
                job.is_over = True
        return None

    async def _parsed(self, request: Request, parse: Callable[[bytes], Exchange]) -> tuple[Exchange, _Concurrency]:
        body = await self._body(request)
        async with self._concurrency(len(body)).parsing:
            exchange = await run_in_threadpool(parse, body)
        self._hold(request, size := len(body) + exchange.recalled_bytes)
        return exchange, self._concurrency(size)

    def _hold(self, request: Request, size: int) -> None:
        """A full queue of the largest bodies would take gigabytes. One alone, or a small one, is always taken."""
        self._taken[id(request)] = size
        most = max(LARGE_BYTES, LARGE_REQUESTS * self._limits.request_bytes)
        if size > LARGE and sum(self._taken.values()) > max(most, size):
            raise ApiError("the server is busy with large requests; try again", None, 429, "rate_limit_exceeded")

    def _concurrency(self, size: int) -> _Concurrency:
        return self._large if size > LARGE else self._small

    async def _body(self, request: Request) -> bytes:
        most, places = self._limits.request_bytes, self._runner.batch + self._limits.queue
        too_large = ApiError(f"a request can have at most {most:,} bytes", status=413, code="request_too_large")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        if len(self._taken) > places:
            raise ApiError(f"the server is busy with {places} requests; try again", None, 429, "rate_limit_exceeded")
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        raise too_large
                    self._hold(request, len(body))
        except TimeoutError:
            raise ApiError(f"the request did not arrive within {BODY_SECONDS} seconds", status=408) from None
        return bytes(body)

    def _submit(self, jobs: list[Job], queue: EventQueue) -> None:
        loop = asyncio.get_running_loop()

        def send(index: int, event: Event) -> None:
            loop.call_soon_threadsafe(queue.put, index, event)

        for index, job in enumerate(jobs):
            job.send = partial(send, index)
        self._runner.submit(jobs)


async def _watch(request: Request, queue: EventQueue) -> None:
    """Ends the reply when its client leaves. Sending to a closed connection raises no error."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    queue.put(0, ApiError("the client has left", status=GONE))


def refusal(error: ApiError, protocol: Protocol) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return JSONResponse(protocol.error(error), error.status, headers)
