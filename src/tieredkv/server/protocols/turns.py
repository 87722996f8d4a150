"""Chat messages out of the smaller parts in which other protocols give a turn, and a call's arguments both ways."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from pydantic_core import from_json, to_json

from tieredkv.server.protocols.base import Json


def call_of(identity: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else to_json(arguments).decode()
    return {"id": identity, "function": {"name": name, "arguments": text}}


def arguments_of(text: str, partial: bool = False) -> Json | None:
    """None unless they are an object. With `partial`, one that was cut short gives the fields that it finished."""
    try:
        return finite(found) if isinstance(found := from_json(text, allow_partial=partial), dict) else None
    except ValueError:
        return None


def custom_input(arguments: str) -> str:
    """The text for a custom tool, from a call of the function that stands for it. A model may misname the argument."""
    fields = arguments_of(arguments) or {}
    if isinstance(fields.get("input"), str):
        return str(fields["input"])
    texts = [value for value in fields.values() if isinstance(value, str)]
    return texts[0] if len(texts) == 1 else arguments


def finite(value: Any) -> Any:
    """With null for a number such as 1e999, which can be read but not written."""
    return from_json(to_json(value, inf_nan_mode="null"))


def with_prefill(messages: list[Json]) -> Json:
    """As fields of a chat request. A last message of the assistant's starts the answer, unless it has calls."""
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return {"messages": messages}
    return {"messages": messages[:-1], "prefill": messages[-1]["content"]}


def merged(parts: Iterable[Json], roles: Collection[str]) -> Iterator[Json]:
    """Each part is a message. Neighbours of one of these roles become one, unless they have files."""
    for role, neighbours in groupby(
        parts, lambda part: None if isinstance(part.get("content"), list) else part["role"]
    ):
        if role not in roles:
            yield from neighbours
            continue
        run = list(neighbours)
        content, thoughts = (
            "\n".join(filter(None, (x.get(key) for x in run))) for key in ("content", "reasoning_content")
        )
        calls = [call for part in run for call in part.get("tool_calls", ())]
        yield {"role": role, "content": content, "reasoning_content": thoughts or None, "tool_calls": calls or None}
