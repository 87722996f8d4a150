"""The runner's events as a message of Anthropic's, block by block."""

import json
import secrets
from collections.abc import Iterator
from io import StringIO

from tieredkv.server.job import End, Event, Job
from tieredkv.server.protocols.anthropic.documents import citable_blocks, citations
from tieredkv.server.protocols.anthropic.request import NAMES, MessagesRequest, signature_of
from tieredkv.server.protocols.base import Incremental, Json
from tieredkv.server.protocols.sources import citable, sources_of, support_of
from tieredkv.server.protocols.turns import arguments_of
from tieredkv.server.refusals import ApiError, renaming
from tieredkv.server.service import Service
from tieredkv.session.calls import ToolCall
from tieredkv.session.thinking import Thought

PINGS_IN_A_ROW = 24  # about 4 minutes. Claude Code gives up after 10 of nothing but pings
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_of(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _usage(prompt: int, cached: int, written: int = 0) -> Json:
    """Here the three kinds of input add up to the prompt."""
    read = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return read | {"output_tokens": written}


class Reply(Incremental):
    def __init__(self, service: Service, request: MessagesRequest) -> None:
        self._service, self._chat, self.streams = service, request.as_chat(), request.stream
        self._given = citable_blocks(request.blocks())
        self._omits_thoughts = request.thinking.hides_thoughts
        self._has_started, self._pings = False, 0
        self._blocks: list[Json] = []
        self._open: str | None = None  # the type of the last block, while its text is still being written
        self._text = StringIO(newline="")
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": service.name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def plan(self) -> list[Job]:
        with renaming(NAMES):
            jobs = self._service.chat(self._chat)
        self._found = jobs[0].found
        self._message |= sources_of(self._found)
        if self.streams:
            self._message["usage"] = _usage(*self._service.expected_tokens(jobs[0]))
        return jobs

    def _opening(self) -> Iterator[Json]:
        self._has_started = True
        yield {"type": "message_start", "message": self._message}

    def _chunks(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Thought):
            yield from self._write("thinking", event.text)
        elif isinstance(event, str):
            yield from self._write("text", event)
        elif isinstance(event, ToolCall):
            yield from self._start({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            self._blocks[-1]["input"] = arguments = arguments_of(event.arguments, partial=True) or {}
            yield self._delta("input_json", partial_json=json.dumps(arguments, ensure_ascii=False))
            yield self._of_block("stop")
        elif isinstance(event, End):
            if self._open == "text":
                yield from self._cite(event)
            yield from self._close()
            yield from self._end(event)

    def _idle(self) -> Iterator[Json]:
        """A ping, and now and then an empty delta, since Anthropic's libraries hide pings from their callers."""
        yield {"type": "ping"}
        self._pings += 1
        if self._pings < PINGS_IN_A_ROW or not self._has_started:
            return
        self._pings = 0
        if self._open:
            yield self._delta(self._open, **{self._open: ""})
        else:
            delta = {"stop_reason": None, "stop_sequence": None}
            yield {"type": "message_delta", "delta": delta, "usage": self._message["usage"]}

    def _failure(self, error: ApiError) -> Iterator[Json]:
        yield error_of(error)

    def _result(self) -> Json:
        return self._message

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._open, self._text = kind, StringIO(newline="")
        self._text.write(text)
        if not (kind == "thinking" and self._omits_thoughts):
            yield self._delta(kind, **{kind: text})

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        yield self._of_block("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        kind, self._open = self._open, None
        if not kind:
            return
        block, text = self._blocks[-1], self._text.getvalue()
        if kind == "thinking":
            text, omitted = ("", text) if self._omits_thoughts else (text, "")
            block["signature"] = signature_of(omitted)
            yield self._delta("signature", signature=block["signature"])
        block[kind] = text
        yield self._of_block("stop")

    def _cite(self, end: End) -> Iterator[Json]:
        for citation in citations(citable(self._found, end), self._given, self._found.attached):
            self._blocks[-1].setdefault("citations", []).append(citation)
            yield self._delta("citations", citation=citation)

    def _end(self, end: End) -> Iterator[Json]:
        met = end.stop_string if end.reason == "stop" else None
        delta = {"stop_reason": "stop_sequence" if met else _STOP_REASONS[end.reason], "stop_sequence": met}
        usage = _usage(end.prompt_tokens, end.cached_tokens, end.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": end.reasoning_tokens}
        ending = {"usage": usage} | support_of(self._found, end)
        self._message |= delta | ending
        yield {"type": "message_delta", "delta": delta} | ending
        yield {"type": "message_stop"}

    def _delta(self, kind: str, **fields: str | Json) -> Json:
        return self._of_block("delta", delta={"type": f"{kind}_delta", **fields})

    def _of_block(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}
