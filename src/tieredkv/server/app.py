"""The routes."""

import hmac
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tieredkv.server import metrics
from tieredkv.server.draining import Draining
from tieredkv.server.handler import BODY_SECONDS, Limits, RequestHandler, refusal
from tieredkv.server.runner import Runner
from tieredkv.server.schema import ApiError, ChatRequest, CompletionRequest
from tieredkv.server.service import Service


def create(service: Service, runner: Runner, limits: Limits, origins: Sequence[str] = ()) -> FastAPI:
    """The runner must have been started, and is stopped with the application. Pages from `origins` may call it."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(runner.stop)

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if limits.api_key and not (scheme.lower() == b"bearer" and hmac.compare_digest(key, limits.api_key.encode())):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guarded, handler = APIRouter(dependencies=[Depends(authorise)]), RequestHandler(service.name, runner, limits)
    model = {"object": "model", "created": int(time.time()), "owned_by": "tieredkv"}

    @app.get("/health")
    async def health() -> Any:
        if not runner.is_alive:
            raise ApiError("the model's thread has stopped; the server's log says why", status=503)
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def figures() -> Response:
        return Response(metrics.render(runner, handler.responses), media_type=metrics.CONTENT_TYPE)

    @guarded.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": name} | model for name in service.names]}

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Any:
        service.require_model(name)
        return {"id": name} | model

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _Served(partial(handler.serve, request, ChatRequest.parse, service.chat))

    @guarded.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return _Served(partial(handler.serve, request, CompletionRequest.parse, service.completion))

    app.include_router(guarded)
    app.add_middleware(Draining, seconds=BODY_SECONDS)
    if origins:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "allow_origins": origins}
        app.add_middleware(CORSMiddleware, **allowed, expose_headers=["retry-after"])
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, lambda request, error: refusal(error))
    return app


class _Served(Response):
    """Does all of a request's work while it is sent, so that one `finally` frees its place in the queue."""

    def __init__(self, serve: Callable[..., Any]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._serve(lambda response: response(scope, receive, send))
