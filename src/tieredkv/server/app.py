"""The routes, and the limits that are checked before a request is read."""

import asyncio
import hmac
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tieredkv.server import metrics
from tieredkv.server.engine import End, Engine, Event, Job
from tieredkv.server.replies import Events, Reply
from tieredkv.server.schema import ApiError, ChatRequest, CompletionRequest
from tieredkv.server.service import Service

BODY_SECONDS = 60  # a client that stalls must not keep its place
GONE = 499  # nginx's status for a client that left


@dataclass(frozen=True)
class Limits:
    queue: int  # requests that may wait beside a full batch
    request_bytes: int
    api_key: str | None


def create(service: Service, engine: Engine, limits: Limits) -> FastAPI:
    """The engine must have been started, and is stopped with the application."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(engine.stop)

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if limits.api_key and not (scheme.lower() == b"bearer" and hmac.compare_digest(key, limits.api_key.encode())):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guarded, desk = APIRouter(dependencies=[Depends(authorise)]), _Desk(service.name, engine, limits)
    model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "tieredkv"}

    @app.get("/health")
    async def health() -> Any:
        if not engine.is_alive:
            raise ApiError("the engine has stopped; the server's log says why", status=503)
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def figures() -> Response:
        return Response(metrics.render(engine, desk.responses), media_type=metrics.CONTENT_TYPE)

    @guarded.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [model]}

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Any:
        service.require_model(name)
        return model

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _Served(partial(desk.serve, request, ChatRequest.parse, service.chat))

    @guarded.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return _Served(partial(desk.serve, request, CompletionRequest.parse, service.completion))

    app.include_router(guarded)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, lambda request, error: _refusal(error))
    return app


class _Served(Response):
    """Does all of a request's work while it is sent, so that one `finally` frees its place."""

    def __init__(self, serve: Callable[..., Any]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._serve(lambda response: response(scope, receive, send))


class _Desk:
    """It runs on the event loop alone, so it needs no lock."""

    def __init__(self, model: str, engine: Engine, limits: Limits) -> None:
        self._model, self._engine, self._limits = model, engine, limits
        self._taken = 0
        self.responses: Counter[int] = Counter()

    async def serve(self, request: Request, parse: Callable[..., Any], plan: Callable[..., Any], send: Any) -> None:
        self._taken += 1
        jobs: list[Job] = []
        watcher = None
        try:
            try:
                body = await self._body(request)
                asked = await run_in_threadpool(parse, body)
                jobs = await run_in_threadpool(plan, asked)
                queue: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
                watcher = asyncio.create_task(_watch(request, queue))
                reply, events = Reply(asked, self._model, len(jobs), jobs[0].passages), self._submit(jobs, queue)
                if asked.stream:
                    headers = {"cache-control": "no-cache"}
                    response: Response = StreamingResponse(reply.stream(events), 200, headers, "text/event-stream")
                else:
                    response = JSONResponse(await reply.whole(events))
            except ApiError as error:
                response = _refusal(error)
            self.responses[response.status_code] += 1
            await send(response)
        except ClientDisconnect:
            self.responses[GONE] += 1
        finally:
            self._taken -= 1
            for job in jobs:
                job.is_over = True
            if watcher:
                watcher.cancel()

    async def _body(self, request: Request) -> bytes:
        most, places = self._limits.request_bytes, self._engine.batch + self._limits.queue
        too_large = ApiError(f"a request can have at most {most:,} bytes", status=413, code="request_too_large")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        if self._taken > places:
            raise ApiError(f"the server is busy with {places} requests; try again", None, 429, "rate_limit_exceeded")
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(f"the request did not arrive within {BODY_SECONDS} seconds", status=408) from None
        return bytes(body)

    def _submit(self, jobs: list[Job], queue: "asyncio.Queue[tuple[int, Event]]") -> Events:
        loop = asyncio.get_running_loop()

        def send(index: int, event: Event) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, (index, event))

        async def events() -> Events:
            unfinished = len(jobs)
            while unfinished:
                index, event = await queue.get()
                unfinished -= isinstance(event, End)
                yield index, event

        for index, job in enumerate(jobs):
            job.send = partial(send, index)
        self._engine.submit(jobs)
        return events()


async def _watch(request: Request, queue: "asyncio.Queue[tuple[int, Event]]") -> None:
    """Nothing is sent while a request waits or reads, so only this would notice that its client has left."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    queue.put_nowait((0, ApiError("the client has left", status=GONE)))


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("the server failed; its log says why", status=500)
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)
