"""The runner's events as Ollama's objects, one a line."""

import json
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from io import StringIO

from tieredkv.server.job import End, Event, Job
from tieredkv.server.protocols.base import Incremental, Json
from tieredkv.server.protocols.logprobs import of_chat
from tieredkv.server.protocols.ollama.context import packed
from tieredkv.server.protocols.ollama.request import Chat, Generate
from tieredkv.server.protocols.sources import citable, sources_of, support_of
from tieredkv.server.protocols.turns import arguments_of
from tieredkv.server.refusals import ApiError, renaming
from tieredkv.server.schema import ChatRequest
from tieredkv.server.service import Service
from tieredkv.session.calls import ToolCall
from tieredkv.session.logprobs import Chosen
from tieredkv.session.thinking import Thought


def loaded(request: Chat | Generate) -> Json:
    """The reply to a request that only asks for the model to be in memory, where it always is."""
    return _object(request) | {"done": True, "done_reason": "load"}


class Reply(Incremental):
    media_type = "application/x-ndjson"

    def __init__(self, service: Service, request: Chat | Generate, request_bytes: int) -> None:
        self._request_bytes = request_bytes
        self._service, self._request, self.streams = service, request, request.stream
        self._text, self._thoughts = StringIO(newline=""), StringIO(newline="")
        self._calls: list[Json] = []
        self._places = ""  # of the documents that the answer rests on
        self._chosen: list[Chosen] = []  # that have not been sent
        self._ending: Json = {}
        self._started, self._first_token = time.monotonic_ns(), 0

    def plan(self) -> list[Job]:
        with renaming(self._request.names):
            asked = self._request.translated(self._service)
            jobs = self._service.chat(asked) if isinstance(asked, ChatRequest) else self._service.completion(asked)
        self._found = jobs[0].found
        return jobs

    def _chunks(self, event: Event) -> Iterator[Json]:
        self._first_token = self._first_token or time.monotonic_ns()
        if isinstance(event, Chosen):
            self._chosen.append(event)
        elif isinstance(event, Thought):
            self._thoughts.write(event.text)
            yield _object(self._request, thoughts=event.text)
        elif isinstance(event, str):
            self._text.write(event)
            yield _object(self._request, event) | (self._logprobs() if self.streams else {})
        # The protocol cannot mark a call as cut short, and a client would run it.
        elif isinstance(event, ToolCall) and (arguments := arguments_of(event.arguments)) is not None:
            function = {"index": event.number, "name": event.name, "arguments": arguments}
            self._calls.append({"id": event.id, "function": function})
            yield _object(self._request, calls=self._calls[-1:])
        elif isinstance(event, End):
            self._places = "\n".join(dict.fromkeys(each.place for each in citable(self._found, event)))
            self._ending = sources_of(self._found) | support_of(self._found, event)
            self._ending |= self._figures(event) | self._logprobs()
            if isinstance(self._request, Generate) and not self._request.raw:
                self._ending["context"] = packed([*self._request.texts, self._text.getvalue()], self._request_bytes)
            yield _object(self._request, places=self._places) | self._ending

    def _idle(self) -> Iterator[Json]:
        yield _object(self._request)

    def _failure(self, error: ApiError) -> Iterator[Json]:
        yield {"error": str(error)}

    def _result(self) -> Json:
        text, thoughts = self._text.getvalue(), self._thoughts.getvalue()
        return _object(self._request, text, thoughts, self._calls, self._places) | self._ending

    def _framed(self, chunk: Json) -> str:
        return json.dumps(chunk) + "\n"  # in ASCII, since clients also end a line at characters such as U+2028

    def _logprobs(self) -> Json:
        chosen, self._chosen = self._chosen, []
        return {"logprobs": of_chat(chosen)["content"]} if chosen else {}

    def _figures(self, end: End) -> Json:
        """Clients divide the counts by their durations, so those are never 0."""
        now = time.monotonic_ns()
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": now - self._started,
            "load_duration": 0,
            "prompt_eval_count": end.prompt_tokens,
            "prompt_eval_cached_count": end.cached_tokens,
            "prompt_eval_duration": max(1, self._first_token - self._started),
            "eval_count": end.completion_tokens,
            "eval_duration": max(1, now - self._first_token),
        }


def _object(
    request: Chat | Generate, text: str = "", thoughts: str = "", calls: Sequence[Json] = (), places: str = ""
) -> Json:
    """The official client drops fields that it does not know. Of those that it keeps, only `tool_name` is neither shown
    nor acted on in an assistant's message, so it has the `places`.
    """
    head = {"model": request.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    optional = {name: value for name, value in [("thinking", thoughts), ("tool_calls", calls)] if value}
    if isinstance(request, Generate):
        return head | {"response": text, **optional}
    if places:
        optional["tool_name"] = places
    return head | {"message": {"role": "assistant", "content": text, **optional}}
