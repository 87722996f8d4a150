"""The runner's events as a response, item by item, and keeping it for the requests that go on from it."""

import re
import secrets
import time
from collections.abc import Iterator
from io import StringIO
from itertools import count
from typing import Any

from pydantic_core import to_json

from tieredkv.server.claims import ANYONE, Owner
from tieredkv.server.job import End, Event, Job
from tieredkv.server.parsing import loaded
from tieredkv.server.protocols.base import Incremental, Json
from tieredkv.server.protocols.logprobs import of_chat
from tieredkv.server.protocols.responses.history import History, Turn, conversation
from tieredkv.server.protocols.responses.items import Reference, part_of
from tieredkv.server.protocols.responses.request import NAMES, ResponseRequest
from tieredkv.server.protocols.sources import citable, sources_of, support_of
from tieredkv.server.protocols.turns import arguments_of
from tieredkv.server.refusals import ApiError, renaming
from tieredkv.server.schema import ChatRequest
from tieredkv.server.service import Service
from tieredkv.session.calls import ToolCall
from tieredkv.session.logprobs import Chosen
from tieredkv.session.thinking import Thought

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_ID_PREFIXES |= {"custom_tool_call": "ctc", "tool_search_call": "tsc"}
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{48})_(\d{1,9})")  # its response's secret, and its place in the output


class Reply(Incremental):
    def __init__(self, service: Service, history: History, request: ResponseRequest) -> None:
        self._service, self._history, self._request, self.streams = service, history, request, request.stream
        self._parent = self._previous(request.previous_response_id)
        self._tools = request.tool_set()
        self._inputs: list[bytes] = []
        # One that is not stored cannot be deleted itself, but its states hold the text of the one that it follows.
        self._owner = Owner() if request.store else self._parent.owner if self._parent else ANYONE
        self.recalled_bytes = self._parent.conversation_bytes if self._parent else 0
        self._conversation_bytes = self.recalled_bytes
        for index, item in enumerate(request.input):
            if isinstance(item, Reference):
                part = self._referred_to(item.id, index)
                self.recalled_bytes += len(part)
            elif item and (message := item.part()):
                part = to_json(message)
            else:
                continue
            self._inputs.append(part)
            self._conversation_bytes += len(part)
        request.input = []  # they take far more memory than their JSON

        self._secret, self._numbers = secrets.token_hex(24), count()
        self._is_created = False  # whether the client has been told
        self._output: list[Json] = []
        self._open: str | None = None  # the type of the last item, while its text is still being written
        self._text = StringIO(newline="")
        self._chosen: list[Chosen] = []  # they come just before their text
        self._response: Json = {
            "id": f"resp_{self._secret}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": service.name,
            "output": self._output,
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
            **request.echo(),
        }

    def plan(self) -> list[Job]:
        with renaming(NAMES):
            jobs = self._service.chat(self._chat(), self._owner)
        self._found = jobs[0].found
        self._response |= sources_of(self._found)
        return jobs

    def close(self) -> None:
        if self._request.store and self._response["status"] not in ("completed", "incomplete"):
            self._owner.is_deleted = True

    def count(self) -> Json:
        """In place of `plan`."""
        with renaming(NAMES):
            return {"object": "response.input_tokens", "input_tokens": self._service.count(self._chat())}

    def _chat(self) -> ChatRequest:
        if self.recalled_bytes and self._conversation_bytes > (most := self._history.longest_conversation):
            message = f"input: with the items before it, a conversation can have at most {most:,} bytes"
            raise ApiError(message, "input", code="context_length_exceeded")
        return self._request.as_chat(loaded(conversation(self._parent, self._inputs)), self._tools)

    def _previous(self, identity: str | None) -> Turn | None:
        if identity is None:
            return None
        if not (kept := self._history.find(identity)):
            message = f"the previous response {identity} was not found: it was not stored, or is no longer kept"
            raise ApiError(message, "previous_response_id", code="previous_response_not_found")
        return kept.turn

    def _referred_to(self, identity: str, index: int) -> bytes:
        found = _ITEM_ID.fullmatch(identity)
        kept = self._history.find(f"resp_{found[1]}") if found else None
        if not (found and kept and int(found[2]) < len(kept.turn.outputs)):
            message = f"the item {identity} was not found: its response was not stored, or is no longer kept"
            raise ApiError(message, f"input[{index}].id", 404)
        return kept.turn.outputs[int(found[2])]

    def _opening(self) -> Iterator[Json]:
        return self._idle()

    def _idle(self) -> Iterator[Json]:
        if not self._is_created:
            self._is_created = True
            yield self._event("created", response=self._response)
        if self._open:  # a client may replace what it has gathered with this copy
            self._output[-1]["content"][0]["text"] = self._text.getvalue()
        yield self._event("in_progress", response=self._response)

    def _chunks(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Chosen):
            self._chosen.append(event)
        elif isinstance(event, Thought):
            yield from self._write("reasoning", event.text)
        elif isinstance(event, str):
            yield from self._write("message", event)
        elif isinstance(event, ToolCall):
            yield from self._call(event)
        elif isinstance(event, End):
            yield from self._end(event)

    def _failure(self, error: ApiError) -> Iterator[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        yield self._event("error", code=code, message=str(error), param=error.param) | {"type": "error"}
        if self._open:
            self._output[-1]["status"], self._output[-1]["content"][0]["text"] = "incomplete", self._text.getvalue()
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response)

    def _result(self) -> Json:
        return self._response

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        is_message = kind == "message"
        if self._open != kind:
            own: Json = {"role": "assistant"} if is_message else {"summary": []}
            yield from self._start(kind, content=[], **own)
            part: Json = {"type": _PARTS[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            self._output[-1]["content"].append(part)
            self._open, self._text = kind, StringIO(newline="")
            yield self._of_item("content_part.added", content_index=0, part=part)
        self._text.write(text)
        chosen, self._chosen = self._chosen, []
        figures = {"logprobs": of_chat(chosen)["content"]} if is_message else {}
        if is_message:
            self._output[-1]["content"][0]["logprobs"] += figures["logprobs"]
        yield self._of_item(f"{_PARTS[kind]}.delta", content_index=0, delta=text, **figures)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        fields = self._tools.item_of(call)
        kind = fields.pop("type")
        if kind == "function_call":
            yield from self._start(kind, **fields | {"arguments": ""})
            yield self._of_item("function_call_arguments.delta", delta=call.arguments)
            yield self._of_item("function_call_arguments.done", arguments=call.arguments, name=fields["name"])
        elif kind == "custom_tool_call":
            yield from self._start(kind, **fields | {"input": ""})
            yield self._of_item("custom_tool_call_input.delta", delta=fields["input"])
            yield self._of_item("custom_tool_call_input.done", input=fields["input"])
        else:
            yield from self._start(kind, **fields)
        self._output[-1] |= fields
        yield self._done("incomplete" if arguments_of(call.arguments) is None else "completed")

    def _start(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        identity = f"{_ID_PREFIXES[kind]}_{self._secret}_{len(self._output)}"
        self._output.append({"id": identity, "type": kind, "status": "in_progress", **fields})
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> Iterator[Json]:
        kind, self._open = self._open, None
        if not kind:
            return
        (part,) = self._output[-1]["content"]
        part["text"] = self._text.getvalue()
        fields = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._of_item(f"{_PARTS[kind]}.done", content_index=0, **fields)
        yield self._of_item("content_part.done", content_index=0, part=part)
        yield self._done(status)

    def _done(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _end(self, end: End) -> Iterator[Json]:
        status = "incomplete" if end.reason == "length" else "completed"
        # An empty answer is still the assistant's turn, and agents ask again until they get a message.
        if not self._output or (self._open == "reasoning" and status == "completed"):
            yield from self._write("message", "")
        if self._open == "message":
            yield from self._cite(end)
        yield from self._close(status)
        self._response |= {"status": status} | support_of(self._found, end)
        self._response["usage"] = {
            "input_tokens": end.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": end.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": end.prompt_tokens + end.completion_tokens,
        }
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._request.store:  # before the client hears of the end, since it may go on at once
            turn = Turn(self._parent, self._inputs, [to_json(part_of(item)) for item in self._output], self._owner)
            self._history.keep(self._response["id"], turn, to_json(self._response))
        yield self._event(status, response=self._response)

    def _cite(self, end: End) -> Iterator[Json]:
        annotations = self._output[-1]["content"][0]["annotations"]
        for index, name in enumerate(dict.fromkeys(passage.source for passage in citable(self._found, end))):
            citation = {"type": "file_citation", "file_id": name, "filename": name, "index": self._text.tell()}
            annotations.append(citation)
            yield self._of_item(
                "output_text.annotation.added", content_index=0, annotation_index=index, annotation=citation
            )

    def _of_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
