"""How a model is told of tools, and how it writes a call. Both are read from what its template makes of a sample."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from tieredkv.errors import InputError
from tieredkv.runtimes.base import CallParser, Message
from tieredkv.session import notations
from tieredkv.session.template import ASSISTANT, MARK, USER, Template

NAME_FIELD, TYPE_FIELD = '{"name":', '{"type": "function",'
TAG, LIST_TAG = "<tool_call>\n", "<|tool_call|>["

_NAME, _ARGUMENTS, _ID = "sample_tool", {"a": 1}, "123456789"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": ""}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "", "parameters": _PARAMETERS}}]
_UNDESCRIBED = {"type": "function", "function": {"name": _NAME}}
_RESULT = "sample result"


@dataclass(frozen=True)
class ToolSyntax:
    """A call is `opener` and then a JSON object of a name and `arguments`, unless a `separator` or `parse` is given."""

    opener: str = TAG
    arguments: str = "arguments"
    is_native: bool = False  # the template itself writes tools and calls, and in this way
    separator: str | None = None  # a call is the opener, the name, this and the arguments
    parse: CallParser | None = None  # for calls that are no JSON
    closer: str = ""  # the tag that ends one of those, if it is known
    shows_tools: bool = False  # the template writes tools and results, but leaves calls out
    is_serial: bool = False  # it takes one call in a message
    has_short_ids: bool = False  # it takes only ids of nine letters or digits
    needs_descriptions: bool = False
    needs_objects: bool = False  # it refuses arguments that are no JSON object, as those of a call that was cut short
    says_or_thinks: bool = False  # it refuses a message that has text and a thought beside its calls

    @classmethod
    def of(cls, template: Template, parser: Callable[[], CallParser | None] = lambda: None) -> "ToolSyntax":
        """`parser` gives the model's own, which is only needed where a call is no JSON."""
        asked, turn = _rendered(template, []), _turn(template, [_ID])
        if _NAME not in asked or _RESULT not in turn:
            return cls()
        written = _after_header(template, turn.partition(_RESULT)[0])
        if '{"a": 1}' not in written and (own := _parsed_by_the_model(written, template, parser)):
            syntax = own
        elif found := _as_an_object(written) or _as_a_name_and_arguments(written):
            syntax = found
        else:
            openers = [each for each in (TAG, LIST_TAG) if cls(each).trigger in asked and _NAME not in written]
            return cls(openers[0], shows_tools=True) if openers else cls()
        is_serial = _turn(template, [_ID, _ID[::-1]]).partition(_RESULT)[0].count(_NAME) <= written.count(_NAME)
        syntax = replace(syntax, is_serial=is_serial, has_short_ids=not _turn(template, [f"call_{_ID}"]))
        return replace(
            syntax,
            needs_descriptions=not _rendered(template, [], [_UNDESCRIBED]),
            needs_objects=not _turn(template, [_ID], arguments='{"a'),
            says_or_thinks=not _turn(template, [_ID], content="a", thinking="b", reasoning_content="b"),
        )

    @property
    def trigger(self) -> str:
        """The text by which a call is known."""
        return self.opener.strip().removesuffix("[").strip() or NAME_FIELD

    @property
    def is_bare(self) -> bool:
        """Nothing but its first field tells a call from other JSON."""
        return self.trigger == NAME_FIELD

    @property
    def triggers(self) -> tuple[str, ...]:
        return (NAME_FIELD, TYPE_FIELD) if self.is_bare else (self.trigger,)

    def starts(self, names: Sequence[str]) -> list[str]:
        """The texts by which a call is known where an answer is JSON too."""
        if not self.is_bare:
            return [self.trigger]
        return [f'{start} "{name}"' for name in names for start in (NAME_FIELD, f'{TYPE_FIELD} "name":')]

    def head(self, name: str) -> tuple[str, str, str]:
        """What comes before a call's arguments, as text and then markup, and what comes after them."""
        if self.separator is None:
            return f'{{"name": "{name}", "{self.arguments}": ', "", "}"
        return name, self.separator, ""


def _rendered(template: Template, messages: list[Message], tools: Sequence[Any] = _TOOLS) -> str:
    try:
        return template.render([USER, *messages], tools)
    except InputError:
        return ""


def _turn(template: Template, ids: list[str], arguments: Any = _ARGUMENTS, **fields: str) -> str:
    """From the end of the user's message, through the calls and their results. Empty if the template refuses."""
    calls = [{"id": each, "type": "function", "function": {"name": _NAME, "arguments": arguments}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "name": _NAME, "content": _RESULT} for each in ids]
    called = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    return [*_rendered(template, [called, *results, ASSISTANT, USER]).split(MARK), ""][1]


def _after_header(template: Template, turn: str) -> str:
    """Without what the template writes before any answer, or an empty thought."""
    shared = commonprefix([turn, template.frames(USER, ASSISTANT, USER)[1]])
    written = turn[len(re.sub(r"<[^<>]*$", "", shared)) :]
    if (thinking := template.thinking) and written.lstrip().startswith(thinking.opener):
        return written.partition(thinking.closer)[2].lstrip()
    return written


def _as_an_object(written: str) -> ToolSyntax | None:
    try:
        start = written.index(NAME_FIELD)
        call = json.JSONDecoder().raw_decode(written, start)[0]
        (arguments,) = (key for key, value in call.items() if value == _ARGUMENTS)
    except ValueError:
        return None
    return ToolSyntax(written[:start], arguments, True)


def _as_a_name_and_arguments(written: str) -> ToolSyntax | None:
    found = re.match(rf'(.*?\S.*?){_NAME}([^{{]+)\{{"a": 1\}}', written, re.DOTALL)
    return ToolSyntax(found[1], is_native=True, separator=found[2]) if found else None


def _parsed_by_the_model(
    written: str, template: Template, parser: Callable[[], CallParser | None]
) -> ToolSyntax | None:
    """By the first parser that reads the sample back: the model's own, or one of ours."""
    for token in template.stops:
        written = written.partition(template.reserved.get(token, MARK))[0]
    if not ((tag := re.match(r"\s*<[^<>]+>\n?", written)) and _NAME in written):
        return None
    parsers = filter(None, [parser(), *notations.PARSERS])
    if not (parse := next((each for each in parsers if each(written, _TOOLS) == [(_NAME, _ARGUMENTS)]), None)):
        return None
    name = re.sub(r"_(start|begin)$", "", tag[0].strip().strip("<|>"))
    closer = re.search(rf"<[^<>]*{re.escape(name)}[^<>]*>", written.partition(_NAME)[2])
    return ToolSyntax(tag[0], is_native=True, parse=parse, closer=closer[0] if closer else "")


def described(tools: Sequence[Any]) -> str:
    """For a model whose template knows no tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"""You can call these tools:
{listed}

To call one, write this and then stop:
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>
Its result will come between <tool_response> and </tool_response>."""
