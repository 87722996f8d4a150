"""Parsing the tool calls that a model writes."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tieredkv.server.grammar import Grammar
from tieredkv.server.tools import ToolSyntax

LONGEST_LITERAL = 12  # JSON that fails this near its end may just be unfinished
_DECODER = json.JSONDecoder(strict=False)


class ToolCall(NamedTuple):
    number: int
    id: str
    name: str
    arguments: str


@dataclass
class ToolOptions:
    """What a request allows of tools."""

    syntax: ToolSyntax
    names: Collection[str]
    markers: dict[int, str]  # the special tokens of the opener, which would decode to nothing
    is_forced: bool  # the prompt ends with the opener
    at_most_one: bool
    grammar: Grammar | None
    opens_thinking: bool  # the prompt ends with THINK

    def fork(self) -> Self:
        return replace(self, grammar=self.grammar and self.grammar.fork())


def next_call(text: str, calling: ToolOptions) -> tuple[str, str, str] | None:
    """Its name, its arguments and the text after it; None while it is unfinished, and ValueError if it is no call."""
    gap, brace, rest = text.partition("{")
    trigger = calling.syntax.trigger
    stray = re.sub(rf"^(?:{re.escape(trigger)}|</\w+>|[\s,\[\]])*", "", gap)
    if stray and (brace or not (trigger.startswith(stray) or re.fullmatch(r"<(/\w*)?", stray))):
        raise ValueError(stray)
    try:
        call, end = _DECODER.raw_decode(text := brace + rest)
        name, arguments = call.get("name"), call.get(calling.syntax.arguments, call.get("arguments", {}))
        if not (isinstance(name, str) and name in calling.names and isinstance(arguments, dict)):
            raise ValueError(name)
        # Encoding refuses half a character, which an escape can spell.
        return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode(), text[end:]
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or len(text) - error.pos <= LONGEST_LITERAL:
            return None
        raise
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def begun_call(text: str, calling: ToolOptions, is_certain: bool) -> tuple[str, str] | None:
    """The name of an unfinished call, and its arguments as far as they were written.

    If it `is_certain` to be a call, the start of a name will do where only one tool has it.
    """
    head = re.match(r'[^{]*\{\s*"name"\s*:\s*"([^"]*)(")?', text)
    start, is_whole = (head[1], bool(head[2])) if head else ("", False)
    names = [name for name in calling.names if (name == start if is_whole else is_certain and name.startswith(start))]
    if len(names) != 1:
        return None
    key = rf'\s*,\s*"(?:{re.escape(calling.syntax.arguments)}|arguments)"\s*:\s*'
    arguments = re.match(key + "(.*)", text[head.end() :], re.DOTALL) if head else None
    return names[0], _first_value(arguments[1]) if arguments else ""


def _first_value(text: str) -> str:
    """Up to the bracket that closes its first, if there is one. It need not be JSON that Python can hold."""
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*+"?|[][{}]', text, re.DOTALL):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth:
            return text[: token.end()]
    return text
