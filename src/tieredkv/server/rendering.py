"""From a chat request to the session's terms, and to a prompt with the places at which its states are kept."""

from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from tieredkv.runtimes.base import Message
from tieredkv.server import schema
from tieredkv.server.capacity import Capacity
from tieredkv.server.prompt import Prompt
from tieredkv.server.schema import ChatRequest
from tieredkv.session.model import ENDING, ChatModel, ChatOptions
from tieredkv.session.template import MARK


def options_of(request: ChatRequest) -> ChatOptions:
    return ChatOptions(
        tools=[tool.model_dump(exclude_unset=True) for tool in request.tools],
        effort=request.reasoning_effort,
        thinking_budget=request.thinking_budget,
        variables=request.chat_template_kwargs,
        prefill=request.prefill,
        forces_a_call=request.forces_a_call,
        stop=request.stop,
    )


def messages_of(request: ChatRequest) -> list[Message]:
    """As chat templates take them. Opening instructions become one system message."""
    messages: list[Message] = []
    for given in request.messages:
        role = "system" if given.role == "developer" else given.role
        message: dict[str, Any] = {"role": role, "content": given.content or ""}
        message |= {name: value for name in ("name", "tool_call_id") if (value := getattr(given, name))}
        if given.reasoning_content and role == "assistant":
            message |= dict.fromkeys(["reasoning_content", "thinking"], given.reasoning_content)
        if given.tool_calls:
            message["tool_calls"] = list(map(_call, given.tool_calls))
        messages.append(message)
    if opening := next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages)):
        joined = "\n\n".join(each["content"] for each in messages[:opening])
        messages[:opening] = [{**messages[opening - 1], "content": joined}]
    return messages


def prompt_of(model: ChatModel, messages: list[Message], options: ChatOptions, capacity: Capacity) -> Prompt:
    """With its opening pinned, and its last message marked."""
    text = model.render(messages, options)
    prompt = Prompt.of_markup(model.encoder, text)
    prompt.ending = text[-ENDING:]
    instructions = messages[:1] if messages[0]["role"] == "system" else []

    opening = model.opening(instructions, options)
    if not text.startswith(opening):  # a template may put the tools before the last message, where none can be pinned
        opening = model.opening(instructions, replace(options, tools=()))
    if text.startswith(opening):
        prompt.opening, prompt.pins = capacity.pins_for(Prompt.of_markup(model.encoder, opening))

    # The last message is found from the end, in the last turn alone: a long history is slow to render again.
    turn = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=len(instructions))
    *earlier, last = *instructions, *messages[turn:]
    after_last = model.render([*earlier, {**last, "content": MARK}], options).rpartition(MARK)[2]
    prompt.last_message = prompt.last_anchor - Prompt.of_markup(model.encoder, after_last).last_anchor
    return prompt


def _call(called: schema.Called) -> dict[str, Any]:
    try:
        # Unlike Python's own parser, it refuses half a character, and a depth that a template could not walk.
        arguments = from_json(called.function.arguments or "{}")
    except ValueError:
        arguments = called.function.arguments
    return {"id": called.id, "type": "function", "function": {"name": called.function.name, "arguments": arguments}}
