"""OpenAI's Chat Completions and Completions APIs, whose requests are those of `schema` as they are."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from io import StringIO
from typing import ClassVar
from urllib.parse import quote

from tieredkv.server.events import Events
from tieredkv.server.job import End, Job
from tieredkv.server.protocols.base import Exchange, Json, Protocol
from tieredkv.server.protocols.logprobs import of_chat, of_completion
from tieredkv.server.protocols.sources import citable, sources_of, support_of
from tieredkv.server.protocols.turns import custom_input
from tieredkv.server.refusals import ApiError, public
from tieredkv.server.schema import ChatRequest, CompletionRequest, CustomTool
from tieredkv.server.search import Found
from tieredkv.server.service import Service
from tieredkv.session.calls import ToolCall
from tieredkv.session.logprobs import Chosen
from tieredkv.session.thinking import Thought


class OpenAI(Protocol):
    prefixes: ClassVar[tuple[str, ...]] = ("/v1/chat/", "/v1/completions")

    def exchanges(self) -> dict[str, Callable[[bytes], Exchange]]:
        return {
            "/v1/chat/completions": lambda body: Reply(self._service, ChatRequest.parse(body)),
            "/v1/completions": lambda body: Reply(self._service, CompletionRequest.parse(body)),
        }

    def error(self, error: ApiError) -> Json:
        return _error(error)

    def model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tieredkv"}

    def models(self) -> Json:
        return {"object": "list", "data": list(map(self.model, self._service.names))}


class Reply(Exchange):
    def __init__(self, service: Service, request: ChatRequest | CompletionRequest) -> None:
        self._service, self._request, self.streams = service, request, request.stream
        self._is_chat = isinstance(request, ChatRequest)
        identity = ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12)
        self._head = {"id": identity, "created": int(time.time()), "model": service.name}
        self._ends: dict[int, End] = {}
        self._choices, self._found = 1, Found()  # until it is planned
        tools = request.tools if isinstance(request, ChatRequest) else []
        self._custom_tools = {tool.function.name for tool in tools if isinstance(tool, CustomTool)}

    def plan(self) -> list[Job]:
        request, service = self._request, self._service
        jobs = service.chat(request) if isinstance(request, ChatRequest) else service.completion(request)
        self._choices, self._found = len(jobs), jobs[0].found
        self._chosen: list[list[Chosen]] = [[] for _ in jobs]  # they come just before their text
        return jobs

    async def whole(self, events: Events) -> Json:
        texts, thoughts = ([StringIO(newline="") for _ in range(self._choices)] for _ in range(2))
        called: list[list[ToolCall]] = [[] for _ in range(self._choices)]
        async for index, event in events:
            if isinstance(event, Exception):
                raise public(event)
            if isinstance(event, End):
                self._ends[index] = event
            elif isinstance(event, Chosen):
                self._chosen[index].append(event)
            elif isinstance(event, ToolCall):
                called[index].append(event)
            elif isinstance(event, Thought):
                thoughts[index].write(event.text)
            else:
                texts[index].write(event)
        choices = []
        for index, end in sorted(self._ends.items()):
            text, calls = texts[index].getvalue(), list(map(self._call, called[index]))
            is_call = calls or (isinstance(self._request, ChatRequest) and self._request.forces_a_call)
            message: Json = {"role": "assistant", "content": (text or None) if is_call else text, "refusal": None}
            message |= {"tool_calls": calls} if calls else {}
            message |= {"reasoning_content": thought} if (thought := thoughts[index].getvalue()) else {}
            message |= self._annotations(end, len(text))
            choices.append(self._choice(index, {"message": message} if self._is_chat else {"text": text}, end))
        kind = "chat.completion" if self._is_chat else "text_completion"
        body = {"object": kind, "choices": choices, "usage": self._usage()}
        return self._head | body | sources_of(self._found) | self._ending(self._ends[0])

    async def stream(self, events: Events) -> AsyncIterator[str]:
        for index in range(self._choices if self._is_chat else 0):
            opening = self._choice(index, {"delta": {"role": "assistant", "content": ""}})
            yield self._chunk([opening], {} if index else sources_of(self._found))
        lengths = [0] * self._choices
        async for index, event in events:
            if isinstance(event, Exception):
                yield self.failure(public(event))
                return
            if isinstance(event, Chosen):
                self._chosen[index].append(event)
                continue
            text, end = "", None
            if isinstance(event, End):
                self._ends[index] = end = event
                delta = self._annotations(event, lengths[index])
            elif isinstance(event, ToolCall):
                delta = {"tool_calls": [{"index": event.number} | self._call(event)]}
            elif isinstance(event, Thought):
                delta = {"reasoning_content": event.text}
            else:
                text, delta = event, {"content": event}
                lengths[index] += len(text)
            choice = self._choice(index, {"delta": delta} if self._is_chat else {"text": text}, end)
            yield self._chunk([choice], end and self._ending(end))
        if self._request.stream_options.include_usage:
            yield self._chunk([], {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        index = next((index for index in range(self._choices) if index not in self._ends), 0)
        nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
        return self._chunk([{"index": index, **nothing, "logprobs": None, "finish_reason": None}])

    def failure(self, error: ApiError) -> str:
        return _data(_error(error))

    def _call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            return {
                "id": call.id,
                "type": "custom",
                "custom": {"name": call.name, "input": custom_input(call.arguments)},
            }
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _choice(self, index: int, body: Json, end: End | None = None) -> Json:
        chosen, self._chosen[index] = self._chosen[index], []
        figures = None if self._request.likeliest is None else (of_chat if self._is_chat else of_completion)(chosen)
        choice = {"index": index, **body, "logprobs": figures, "finish_reason": end and end.reason}
        return choice | (support_of(self._found, end) if end and self._choices > 1 else {})

    def _annotations(self, end: End, length: int) -> Json:
        """The one kind of citation here needs a URL. A URN names the place, and gives a client nothing to fetch."""
        places = dict.fromkeys(passage.place for passage in citable(self._found, end))
        span = {"start_index": 0, "end_index": length}
        links = [span | {"title": place, "url": f"urn:tieredkv:{quote(place, safe='')}"} for place in places]
        return {"annotations": [{"type": "url_citation", "url_citation": link} for link in links]} if links else {}

    def _ending(self, end: End) -> Json:
        memory = end.memory._asdict() | {"archived": self._found.archived}
        return support_of(self._found, end) | {"memory": memory} if self._is_chat else {}

    def _chunk(self, choices: list[Json], more: Json | None = None) -> str:
        body = {"object": "chat.completion.chunk" if self._is_chat else "text_completion", "choices": choices}
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        return _data(self._head | body | usage | (more or {}))

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [end for index, end in self._ends.items() if index % self._request.n == 0]
        read, written = sum(end.prompt_tokens for end in firsts), sum(x.completion_tokens for x in self._ends.values())
        details = {"cached_tokens": sum(end.cached_tokens for end in firsts)}
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        thought = {"reasoning_tokens": sum(end.reasoning_tokens for end in self._ends.values())}
        return counts | {"prompt_tokens_details": details, "completion_tokens_details": thought}


def _data(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "rate_limit_error" if error.status == 429 else None
    fields = {"message": str(error), "type": kind or "invalid_request_error", "param": error.param, "code": error.code}
    return {"error": fields}
