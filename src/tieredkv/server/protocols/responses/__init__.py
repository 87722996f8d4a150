"""OpenAI's Responses API."""

import asyncio
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from tieredkv.server.protocols.base import Exchange, Json, Query
from tieredkv.server.protocols.chat import OpenAI
from tieredkv.server.protocols.responses.history import History
from tieredkv.server.protocols.responses.reply import Reply
from tieredkv.server.protocols.responses.request import ResponseRequest
from tieredkv.server.refusals import ApiError
from tieredkv.server.runner import Runner
from tieredkv.server.service import Service

KEPT_BYTES, KEPT_REQUESTS = 256 << 20, 8  # responses are kept in the more of these: bytes, or the largest requests


class Responses(OpenAI):
    prefixes = ("/v1/responses",)

    def __init__(self, service: Service, runner: Runner, request_bytes: int) -> None:
        """A conversation that is kept can be as long as one that is sent whole."""
        super().__init__(service)
        self._runner = runner
        self._history = History(max(KEPT_BYTES, KEPT_REQUESTS * request_bytes), request_bytes)

    def exchanges(self) -> dict[str, Callable[[bytes], Exchange]]:
        return {"/v1/responses": self._reply, "/v1/responses/input_tokens": self._count}

    def add_routes(self, router: APIRouter) -> None:
        @router.get("/v1/responses/{identity}")
        async def retrieve(identity: str, request: Request) -> Response:
            if request.query_params.get("stream", "false") != "false":
                raise ApiError("stream is not supported by this server for a response that has ended", "stream")
            if not (kept := self._history.find(identity)):
                raise _unknown(identity)
            return Response(kept.body, media_type="application/json")

        @router.delete("/v1/responses/{identity}")
        async def delete(identity: str) -> Json:
            was_kept = self._history.delete(identity)  # one that was cut off is not, but it left states too
            self._service.drop_abandoned()
            await asyncio.wrap_future(self._runner.drop_abandoned())
            if not was_kept:
                raise _unknown(identity)
            return {"id": identity, "object": "response", "deleted": True}

    def _reply(self, body: bytes) -> Reply:
        request = ResponseRequest.parse(body)
        request.refuse_attachments()
        return Reply(self._service, self._history, request)

    def _count(self, body: bytes) -> Exchange:
        reply = self._reply(body)
        return Query(reply.count, reply.recalled_bytes)


def _unknown(identity: str) -> ApiError:
    return ApiError(f"the response {identity} was not found: it was not stored, or is no longer kept", status=404)
