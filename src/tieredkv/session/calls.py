"""Parsing the tool calls that a model writes."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tieredkv.session.sampling import Grammar
from tieredkv.session.tools import ToolSyntax

LONGEST_LITERAL = 12  # JSON that fails this near its end may just be unfinished
LONGEST_HEAD = 256  # characters between the opener of a call and its arguments
MOST_UNCLOSED = 8  # openers. With more the model loops, and a parser's patterns would take seconds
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
    tools: Sequence[Any]
    markers: dict[int, str]  # the special tokens of the opener, which would decode to nothing
    inner_markers: dict[int, str]  # and those that count within a call
    is_forced: bool
    at_most_one: bool
    grammar: Grammar | None

    def fork(self) -> Self:
        return replace(self, grammar=self.grammar and self.grammar.fork())


def next_call(text: str, calling: ToolOptions) -> tuple[str, str, str] | None:
    """Its name, its arguments and the text after it; None while it is unfinished, and ValueError if it is no call."""
    syntax, (gap, brace, rest) = calling.syntax, text.partition("{")
    stray = _without_markup(gap, syntax)
    if syntax.separator is not None:
        if len(stray) > LONGEST_HEAD:
            raise ValueError(stray)
    elif stray and (brace or not (syntax.trigger.startswith(stray) or re.fullmatch(r"<(/\w*)?", stray))):
        raise ValueError(stray)
    try:
        call, end = _DECODER.raw_decode(text := brace + rest)
        if syntax.separator is not None:
            return *_checked(re.split(r"[^\w.-]", stray)[0], call, calling), text[end:]
        call = call["function"] if isinstance(call.get("function"), dict) else call
        return *_checked(call.get("name"), call.get(syntax.arguments, call.get("arguments", {})), calling), text[end:]
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or len(text) - error.pos <= LONGEST_LITERAL:
            return None
        raise
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parsed_calls(text: str, calling: ToolOptions, is_cut_short: bool) -> list[tuple[str, str]]:
    """Those that the model's own parser finds, up to the first that is no call of a given tool.

    It is not shown an unfinished call, which it could pass as a whole one with fewer arguments.
    """
    syntax, found, unfinished = calling.syntax, [], ""
    assert syntax.parse
    if is_cut_short:
        *closed, unfinished = text.rpartition(syntax.closer) if syntax.closer else [text]
        text = "".join(closed)
    if syntax.closer and text.count(syntax.trigger) > text.count(syntax.closer) + MOST_UNCLOSED:
        return []
    with suppress(ValueError, RecursionError):
        for name, arguments in syntax.parse(text, calling.tools):
            found.append(_checked(name, arguments, calling))
        head = unfinished.partition(syntax.trigger)[2][:LONGEST_HEAD]
        if "{" not in head.lstrip()[:1]:  # JSON is left to `begun_call`
            words = re.findall(r"([\w.-]++)[^\w.-]", head)[:2]  # a keyword can come before the name
            found += [(word, "{") for word in words if word in calling.names][-1:]
    return found


def begun_call(text: str, calling: ToolOptions, is_certain: bool) -> tuple[str, str] | None:
    """The name of an unfinished call, and its arguments as far as they were written.

    If it `is_certain` to be a call, the start of a name will do where only one tool has it.
    """
    syntax = calling.syntax
    if syntax.separator is None:
        key = rf'\s*,\s*"(?:{re.escape(syntax.arguments)}|arguments)"\s*:\s*'
        pattern = rf'[^{{]*\{{\s*(?:"type": "function",\s*)?"name"\s*:\s*"([^"]*)(")?(?:{key}(.*))?'
    else:
        pattern, text = r"([\w.-]*)([^{]+)?(.*)", _without_markup(text, syntax)
    start, is_whole, arguments = head.groups() if (head := re.match(pattern, text, re.DOTALL)) else ("", None, None)
    names = [name for name in calling.names if (name == start if is_whole else is_certain and name.startswith(start))]
    return (names[0], _first_value(arguments or "")) if len(names) == 1 else None


def _without_markup(text: str, syntax: ToolSyntax) -> str:
    """That which can come before a call, or between two."""
    tag = r"</\w+>" if syntax.separator is None else r"<[^<>]+>"
    return re.sub(rf"^(?:{re.escape(syntax.trigger)}|{tag}|[\s,;\[\]])*", "", text)


def _checked(name: Any, arguments: Any, calling: ToolOptions) -> tuple[str, str]:
    if not (isinstance(name, str) and name in calling.names and isinstance(arguments, dict)):
        raise ValueError(name)
    # Encoding refuses half a character, which an escape can spell.
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


def _first_value(text: str) -> str:
    """Up to the bracket that closes its first, if there is one. It need not be JSON that Python can hold."""
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*+"?|[][{}]', text, re.DOTALL):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth:
            return text[: token.end()]
    return text
