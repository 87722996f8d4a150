"""Ollama's API, as far as it is about using a model and not about managing models."""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from tieredkv.memory.architecture import Architecture
from tieredkv.server.protocols.base import Exchange, Json, Protocol, Query
from tieredkv.server.protocols.ollama.reply import Reply, loaded
from tieredkv.server.protocols.ollama.request import LATEST, Chat, Generate, Show, served_name
from tieredkv.server.refusals import ApiError
from tieredkv.server.service import Service

VERSION = "0.12.11"  # Ollama's first with logprobs. Clients read from it which features they may use
FAMILY = "tieredkv"
CONTEXT = 1 << 20  # clients cut their history to the length that they are told, and need a number
NEVER = "2200-01-01T00:00:00Z"
_READING = ["GET", "HEAD"]


class Ollama(Protocol):
    prefixes = ("/api/",)

    def __init__(self, service: Service, architecture: Architecture, request_bytes: int) -> None:
        super().__init__(service)
        self._request_bytes = request_bytes
        self._architecture, self._context_length = architecture, min(architecture.limit, CONTEXT)

    def exchanges(self) -> dict[str, Callable[[bytes], Exchange]]:
        return {
            "/api/chat": lambda body: self._exchange(Chat.parse(body)),
            "/api/generate": lambda body: self._exchange(Generate.parse(body)),
            "/api/show": self._show,
        }

    def add_routes(self, router: APIRouter) -> None:
        @router.api_route("/", methods=_READING)
        async def heartbeat() -> PlainTextResponse:
            return PlainTextResponse("Ollama is running")  # clients look for these words

        @router.get("/api/ps")
        async def running() -> Json:
            resident = {"expires_at": NEVER, "size_vram": 0, "context_length": self._context_length}
            return {"models": [model | resident for model in self.models()["models"]]}

        @router.api_route("/api/tags", methods=_READING)
        async def tags() -> Json:
            return self.models()

        @router.api_route("/api/version", methods=_READING)
        async def version() -> Json:
            return {"version": VERSION}

    def error(self, error: ApiError) -> Json:
        return {"error": str(error)}

    def model(self, name: str) -> Json:
        tagged, model = name if ":" in name else name + LATEST, self._architecture
        digest = hashlib.sha256(f"{model.fingerprint} {model.weights} {model.adapters}".encode()).hexdigest()
        return {"name": tagged, "model": tagged, "digest": digest, "size": 0} | self._described()

    def models(self) -> Json:
        return {"models": list(map(self.model, self._service.names))}

    def _exchange(self, request: Chat | Generate) -> Exchange:
        served_name(self._service, request.model)
        if request.only_loads:
            return Query(lambda: loaded(request))
        return Reply(self._service, request, self._request_bytes)

    def _show(self, body: bytes) -> Exchange:
        request, service = Show.parse(body), self._service
        served_name(service, request.model or request.name)
        facts = {"general.architecture": FAMILY, f"{FAMILY}.context_length": self._context_length}
        capabilities = ["completion", *["tools"] * service.can_chat, *["thinking"] * service.thinks]
        # Some clients read the context's length from the facts, and others from the Modelfile's parameters.
        shown = {"model_info": facts, "parameters": f"num_ctx {self._context_length}", "capabilities": capabilities}
        return Query(lambda: self._described() | shown)

    def _described(self) -> Json:
        details = {"family": FAMILY, "families": [FAMILY]}
        unknown = dict.fromkeys(["parent_model", "format", "parameter_size", "quantization_level"], "")
        return {"modified_at": datetime.fromtimestamp(self._started, UTC).isoformat(), "details": details | unknown}
