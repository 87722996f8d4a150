"""The routes."""

import hmac
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tieredkv.server import metrics
from tieredkv.server.access import AccessMiddleware
from tieredkv.server.draining import Draining
from tieredkv.server.handler import BODY_SECONDS, Limits, RequestHandler, refusal
from tieredkv.server.page import PageMiddleware
from tieredkv.server.protocols.anthropic import Anthropic
from tieredkv.server.protocols.base import Exchange, Protocol
from tieredkv.server.protocols.chat import OpenAI
from tieredkv.server.protocols.ollama import Ollama
from tieredkv.server.protocols.responses import Responses
from tieredkv.server.refusals import ApiError, public
from tieredkv.server.runner import Runner
from tieredkv.server.service import Service


def create(
    service: Service, runner: Runner, limits: Limits, origins: Sequence[str] = (), hosts: Sequence[str] = ()
) -> FastAPI:
    """The runner must have been started, and is stopped with the application.

    `origins` and `hosts` are admitted beside the local ones.
    """

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(runner.stop)

    async def authorise(request: Request) -> None:
        if limits.api_key and not any(hmac.compare_digest(key, limits.api_key.encode()) for key in _keys(request)):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guarded, handler = APIRouter(dependencies=[Depends(authorise)]), RequestHandler(runner, limits)
    openai, anthropic = OpenAI(service), Anthropic(service)
    ollama = Ollama(service, runner.store.empty.architecture, limits.request_bytes)
    responses = Responses(service, runner, limits.request_bytes)
    protocols = openai, responses, anthropic, ollama

    def protocol_of(request: Request) -> Protocol:
        owners = (each for each in protocols if request.scope["path"].startswith(each.prefixes))
        return next(owners, anthropic if Anthropic.HEADER in request.headers else openai)

    def refuse(request: Request, error: Exception) -> Response:
        return refusal(public(error), protocol_of(request))

    @app.get("/health")
    async def health() -> Any:
        if not runner.is_alive:
            raise ApiError("the model's thread has stopped; the server's log says why", status=503)
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def figures() -> Response:
        return Response(metrics.render(runner, handler.responses), media_type=metrics.CONTENT_TYPE)

    @guarded.get("/v1/models")
    async def models(request: Request) -> Any:
        return protocol_of(request).models()

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Any:
        service.require_model(name)
        return protocol_of(request).model(name)

    for protocol in protocols:
        protocol.add_routes(guarded)
        for path, parse in protocol.exchanges().items():
            guarded.post(path)(_endpoint(handler, protocol, parse))

    app.include_router(guarded)
    # The last that is added runs first, so CORS sees only the origins that were admitted.
    allowed: dict[str, Any] = {"allow_methods": ["GET", "HEAD", "POST", "DELETE"], "allow_headers": ["*"]}
    app.add_middleware(CORSMiddleware, **allowed, allow_origin_regex=".*", expose_headers=["retry-after"])
    app.add_middleware(PageMiddleware, request_bytes=limits.request_bytes)
    app.add_middleware(AccessMiddleware, hosts=hosts, origins=origins, refuse=refuse)
    app.add_middleware(Draining, seconds=BODY_SECONDS)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _keys(request: Request) -> list[bytes]:
    """Anthropic's clients send a header of their own, a bearer token, or both."""
    scheme, _, token = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    return [request.headers.get("x-api-key", "").encode("latin-1"), *[token] * (scheme.lower() == b"bearer")]


def _endpoint(handler: RequestHandler, protocol: Protocol, parse: Callable[[bytes], Exchange]) -> Callable[..., Any]:
    async def endpoint(request: Request) -> Response:
        return _Served(partial(handler.serve, request, protocol, parse))

    return endpoint


class _Served(Response):
    """Does all of a request's work while it is sent, so that one `finally` frees its place in the queue."""

    def __init__(self, serve: Callable[..., Any]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._serve(send)
