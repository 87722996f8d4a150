"""Reshapes a conversation until the model's template takes it.

Clients send roles, tools, calls and results in any form and order. Many templates refuse some of those, or silently
leave a message out.
"""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from tieredkv.errors import InputError
from tieredkv.runtimes.base import Message
from tieredkv.session.template import MARK, RESULT_TAGS, USER, Template
from tieredkv.session.tools import LIST_TAG, TAG, ToolSyntax, described


@dataclass(frozen=True)
class Roles:
    """The orders of roles that a template takes."""

    has_system: bool
    has_later_system: bool
    alternates: bool  # the user opens, and nobody speaks twice running

    @classmethod
    def of(cls, template: Template) -> Self:
        opening, turn = ["system"] * template.has_system, ["user", "assistant"]
        irregular = ["user", "user"], [*turn, "assistant", "user"], ["assistant", "user"]
        return cls(
            template.has_system,
            _keeps(template, [*opening, *turn, "system", "user"]),
            not all(_keeps(template, [*opening, *roles]) for roles in irregular),
        )

    def fit(self, messages: list[Message]) -> list[Message]:
        start = int(messages[0]["role"] == "system")
        rest = messages[start:]
        if not self.has_later_system:
            rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in rest]
        if self.alternates and rest:
            opening: list[Message] = [{"role": "user", "content": ""}] * (rest[0]["role"] == "assistant")
            rest = [*opening, *map(_joined, _runs(rest))]
        if start and not self.has_system:
            first, *rest = rest or [{"role": "user", "content": ""}]
            return [{**first, "content": f"{messages[0]['content']}\n\n{first['content']}"}, *rest]
        return messages[:start] + rest


def _keeps(template: Template, roles: Sequence[str]) -> bool:
    """Whether it writes a message of each of these roles, in their order."""
    try:
        text = template.render([{"role": role, "content": f"{MARK}{at}"} for at, role in enumerate(roles)])
    except InputError:
        return False
    return [after[:1] for after in text.split(MARK)[1:]] == list(map(str, range(len(roles))))


def _runs(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """The messages of each side's turn. A tool's result is the user's turn too."""
    run = [messages[0]]
    for message in messages[1:]:
        roles = run[-1]["role"], message["role"]
        if roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant")) and "tool_calls" not in run[-1]:
            run.append(message)
        else:
            yield run
            run = [message]
    yield run


def _joined(run: list[Message]) -> Message:
    content = "\n\n".join(filter(None, (each["content"] for each in run)))
    return {**run[-1 if run[0]["role"] == "assistant" else 0], "content": content}


def fit_tools(syntax: ToolSyntax, messages: list[Message], tools: Sequence[Any]) -> tuple[list[Message], Sequence[Any]]:
    """The messages and tools to give the template."""
    if syntax.shows_tools:
        return [_with_calls_as_text(each, syntax.opener) for each in messages], tools
    if not syntax.is_native:
        return _as_plain_messages(messages, tools), []
    messages = list(_with_named_results(messages))
    if syntax.needs_descriptions:
        tools = [tool | {"function": {"description": "", "parameters": {}} | tool["function"]} for tool in tools]
    if syntax.needs_objects:
        messages = list(map(_with_objects, messages))
    if syntax.says_or_thinks:
        messages = list(map(_with_text_as_thought, messages))
    if syntax.is_serial:
        messages = list(_one_call_at_a_time(messages))
    return [*map(_with_short_ids, messages)] if syntax.has_short_ids else messages, tools


def _with_named_results(messages: Sequence[Message]) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", [])}
        name = names.get(message.get("tool_call_id", ""))
        yield {"name": name, **message} if name else message


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Where a message has several, each is put just before its result. Those without one come last."""
    waiting: defaultdict[str, deque[Any]] = defaultdict(deque)  # some clients give every call the same id
    said: Message = {}

    def alone(call: Any) -> Message:
        nonlocal said
        message, said = {**said, "tool_calls": [call]}, {"role": "assistant", "content": ""}
        return message

    for message in messages:
        if message["role"] != "tool":
            yield from map(alone, chain.from_iterable(waiting.values()))
            waiting.clear()
        elif answered := waiting[message["tool_call_id"]]:
            yield alone(answered.popleft())
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        said = message
        for call in calls:
            waiting[call["id"]].append(call)
    yield from map(alone, chain.from_iterable(waiting.values()))


def _with_objects(message: Message) -> Message:
    def whole(call: Any) -> Any:
        function = call["function"]
        return call if isinstance(function["arguments"], dict) else call | {"function": function | {"arguments": {}}}

    return {**message, "tool_calls": list(map(whole, message["tool_calls"]))} if "tool_calls" in message else message


def _with_text_as_thought(message: Message) -> Message:
    if not all(map(message.get, ("tool_calls", "content", "thinking"))):
        return message
    both = f"{message['thinking']}\n\n{message['content']}"
    return {**message, "content": "", "thinking": both, "reasoning_content": both}


def _with_short_ids(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [call | {"id": _short(call["id"])} for call in calls]}
    return {**message, "tool_call_id": _short(message["tool_call_id"])} if "tool_call_id" in message else message


def _short(given: str) -> str:
    return given if re.fullmatch(r"[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _with_calls_as_text(message: Message, opener: str) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    written = [f"{opener}{', '.join(calls)}]"] if opener == LIST_TAG else [f"{TAG}{x}\n</tool_call>" for x in calls]
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *written]))}


def _as_plain_messages(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    plain: list[Message] = []
    if tools:
        own = [message["content"] for message in messages[:1] if message["role"] == "system"]
        plain.append({"role": "system", "content": "\n\n".join([*own, described(tools)])})
        messages = messages[len(own) :]
    runs: list[list[Message]] = []  # each becomes one message, since some templates want the roles to alternate
    for before, message in zip([USER, *messages], messages, strict=False):
        if message["role"] == "tool":
            message = {"role": "user", "content": f"\n{message['content']}\n".join(RESULT_TAGS)}
        message = _with_calls_as_text(message, TAG)
        if before["role"] == "tool" and message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
    for run in runs:
        plain.append({"role": "user", "content": "\n".join(each["content"] for each in run)} if run[1:] else run[0])
    return plain
