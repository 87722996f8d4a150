"""From logits to what a client is sent: text up to a stop string, and calls of tools."""

import json
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tieredkv.server.choosing import Chooser
from tieredkv.server.grammar import Grammar
from tieredkv.server.tools import NAME_FIELD, Syntax
from tieredkv.stream.decoder import Decoder


class ToolCall(NamedTuple):
    number: int
    id: str
    name: str
    arguments: str


@dataclass
class Calling:
    """What a request allows of tools."""

    syntax: Syntax
    names: Collection[str]
    markers: dict[int, str]  # the special tokens of the opener, which would decode to nothing
    is_forced: bool  # the prompt ends with the opener
    at_most_one: bool
    grammar: Grammar | None


@dataclass
class Answer:
    chooser: Chooser
    decoder: Decoder
    end_tokens: Collection[int]
    stop_strings: Sequence[str]
    most_tokens: int
    grammar: Grammar | None = None
    calling: Calling | None = None
    tokens: int = 0
    finish_reason: str | None = None
    _held: str = ""  # may yet turn out to be a stop string or a call
    _in_call: bool = False
    _calls: list[ToolCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.calling and self.calling.is_forced:
            self._in_call, self.grammar = True, self.calling.grammar

    def advance(self, logits: Tensor) -> tuple[int, list[str | ToolCall]]:
        """Choose the next token. Returns it, and what can now be sent."""
        token, ready = self.chooser.choose(logits, self.grammar), []
        self.tokens += 1
        if token in self.end_tokens:
            self.finish_reason = "stop"
        else:
            if self.grammar:
                self.grammar.take(token)
            self._held += self.decoder.push(token) + (self.calling.markers.get(token, "") if self.calling else "")
            ready = [*self._text(), *self._completed_calls()]
            if self.grammar and self.grammar.is_complete:
                self.finish_reason = "stop"
        if self.tokens >= self.most_tokens:
            self.finish_reason = self.finish_reason or "length"
        if self.finish_reason == "stop" and self._calls:
            self.finish_reason = "tool_calls"
        if self.finish_reason and not self._calls:
            ready.append(self._held)
        return token, [each for each in ready if each]

    def _text(self) -> Iterator[str]:
        if self._in_call:
            return
        trigger = self.calling.syntax.trigger if self.calling else None
        signs = [*self.stop_strings, *filter(None, [trigger])]
        found = [(at, sign) for sign in signs if (at := self._held.find(sign)) >= 0]
        at, sign = min(found, default=(_start_of_unfinished(self._held, signs), None))
        yield self._held[:at]
        self._held = self._held[at:]
        if sign in self.stop_strings:
            self._held, self.finish_reason = "", "stop"
        elif sign and self.calling:
            self._in_call, grammar = True, self.calling.grammar
            if grammar and grammar.take_text(self._held if sign == NAME_FIELD else self._held[len(sign) :]):
                self.grammar = grammar

    def _completed_calls(self) -> Iterator[str | ToolCall]:
        """After a call only more calls count. What looked like a first call, and is none, is text."""
        while self.calling and self._in_call and not self.finish_reason:
            try:
                call, end = json.JSONDecoder(strict=False).raw_decode(self._held, self._held.index("{"))
            except (ValueError, RecursionError):
                return
            text, self._held = self._held[:end], self._held[end:]
            name, arguments = call.get("name"), call.get(self.calling.syntax.arguments, call.get("arguments", {}))
            if isinstance(name, str) and name in self.calling.names and isinstance(arguments, dict):
                # Mistral's template wants an id of just nine letters or digits.
                identity = secrets.token_hex(5)[:9]
                self._calls.append(
                    ToolCall(len(self._calls), identity, name, json.dumps(arguments, ensure_ascii=False))
                )
                yield self._calls[-1]
                self.finish_reason = "stop" if self.calling.at_most_one else None
            elif not self._calls:
                self._in_call = False
                yield text


def _start_of_unfinished(text: str, signs: Sequence[str]) -> int:
    """Where the longest end of `text` starts that begins one of `signs`."""
    return next((at for at in range(len(text)) if any(sign.startswith(text[at:]) for sign in signs)), len(text))
