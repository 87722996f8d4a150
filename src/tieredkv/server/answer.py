"""From logits to what a client is sent: text up to a stop string, and calls of tools."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from torch import Tensor

from tieredkv.server.choosing import Chooser
from tieredkv.server.grammar import Grammar
from tieredkv.server.tools import NAME_FIELD, Syntax
from tieredkv.stream.decoder import Decoder

THINK, END_OF_THINKING = "<think>", "</think>"  # a call between them is only considered
LONGEST_LITERAL = 12  # JSON that fails this near its end may just be unfinished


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
    opens_thinking: bool  # the prompt ends with THINK

    def fork(self) -> Self:
        return replace(self, grammar=self.grammar and self.grammar.fork())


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
    _sent: str = ""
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
            ready = [*self._text(), *self._completed_calls(), *self._text()]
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
        if self._in_call or self.finish_reason:
            return
        trigger = self.calling.syntax.trigger if self.calling and not self._is_thinking() else None
        signs = [*self.stop_strings, *filter(None, [trigger])]
        found = [(at, sign) for sign in signs if (at := self._held.find(sign)) >= 0]
        at, sign = min(found, default=(_start_of_unfinished(self._held, signs), None))
        yield self._release(at)
        if sign in self.stop_strings:
            self._held, self.finish_reason = "", "stop"
        elif sign and self.calling:
            self._in_call, grammar = True, self.calling.grammar
            if grammar and grammar.take_text(self._held if sign == NAME_FIELD else self._held[len(sign) :]):
                self.grammar = grammar

    def _is_thinking(self) -> bool:
        text = THINK * bool(self.calling and self.calling.opens_thinking) + self._sent + self._held
        return text.rfind(THINK) > text.rfind(END_OF_THINKING)

    def _release(self, characters: int) -> str:
        text, self._held = self._held[:characters], self._held[characters:]
        self._sent += text
        return text

    def _completed_calls(self) -> Iterator[str | ToolCall]:
        """What looked like a first call, and is none, is text. After a call, anything but another ends the answer."""
        while self.calling and self._in_call and not self.finish_reason:
            try:
                if (found := _next_call(self._held, self.calling)) is None:
                    return
            except (ValueError, RecursionError):
                if self._calls:
                    self.finish_reason = "stop"
                else:
                    self._in_call, self.grammar = False, None
                    yield self._release(1)
                return
            name, arguments, self._held = found
            # Mistral's template wants an id of just nine letters or digits.
            self._calls.append(ToolCall(len(self._calls), secrets.token_hex(5)[:9], name, arguments))
            yield self._calls[-1]
            self.finish_reason = "stop" if self.calling.at_most_one else None


def _next_call(text: str, calling: Calling) -> tuple[str, str, str] | None:
    """Its name, its arguments and the text after it; None while it is unfinished, and ValueError if it is no call."""
    gap, brace, rest = text.partition("{")
    trigger = calling.syntax.trigger
    stray = re.sub(rf"^(?:{re.escape(trigger)}|</\w+>|[\s,\[\]])*", "", gap)
    if stray and (brace or not (trigger.startswith(stray) or re.fullmatch(r"<(/\w*)?", stray))):
        raise ValueError(stray)
    try:
        call, end = json.JSONDecoder(strict=False).raw_decode(text := brace + rest)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or len(text) - error.pos <= LONGEST_LITERAL:
            return None
        raise
    name, arguments = call.get("name"), call.get(calling.syntax.arguments, call.get("arguments", {}))
    if not (isinstance(name, str) and name in calling.names and isinstance(arguments, dict)):
        raise ValueError(name)
    # Encoding refuses half a character, which an escape can spell.
    return name, json.dumps(arguments, ensure_ascii=False).encode().decode(), text[end:]


def _start_of_unfinished(text: str, signs: Sequence[str]) -> int:
    """Where the longest end of `text` starts that begins one of `signs`."""
    return next((at for at in range(len(text)) if any(sign.startswith(text[at:]) for sign in signs)), len(text))
