"""How a model is told of tools, and how it writes a call."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from tieredkv.errors import InputError
from tieredkv.runtimes.base import Message
from tieredkv.stream.template import ASSISTANT, USER, Template

NAME_FIELD = '{"name":'
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write this and then stop:
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>
Its result will come between <tool_response> and </tool_response>."""


@dataclass(frozen=True)
class ToolSyntax:
    """A call is `opener` and then a JSON object of a name and `arguments`."""

    opener: str = "<tool_call>\n"
    arguments: str = "arguments"
    is_native: bool = False  # the template itself writes tools and calls, and in this way

    @classmethod
    def of(cls, template: Template) -> "ToolSyntax":
        """Has the template write a sample call, and takes its way if the call is such an object."""
        function = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        call = {"id": "123456789", "type": "function", "function": {"name": "sample_tool", "arguments": {"a": 1}}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "sample_tool", "content": "1"}
        try:
            asked, whole = (
                template.render([USER], tools),
                template.render([USER, called, result, ASSISTANT, USER], tools),
            )
            turn = whole.split(USER["content"])[1]
            start = turn.index(NAME_FIELD)
            written = json.JSONDecoder().raw_decode(turn, start)[0]
            (arguments,) = (key for key, value in written.items() if value == {"a": 1})
        except (InputError, IndexError, ValueError):
            return cls()
        opener = turn[len(commonprefix([turn[:start], template.frames(USER, ASSISTANT, USER)[1]])) : start]
        return cls(opener, arguments, True) if "sample_tool" in asked else cls()

    @property
    def trigger(self) -> str:
        """The text by which a call is known."""
        return self.opener.strip().removesuffix("[").strip() or NAME_FIELD

    def presented(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[list[Message], Sequence[Any]]:
        """The messages and tools to give the template. One that knows no tools gets them as plain messages."""
        if self.is_native:
            return list(messages), tools
        plain: list[Message] = []
        if tools:
            listed = "\n".join(_dumped(tool["function"]) for tool in tools)
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            plain.append({"role": "system", "content": "\n\n".join([*own, _INSTRUCTIONS.format(tools=listed)])})
            messages = messages[len(own) :]
        runs: list[list[Message]] = []  # each becomes one message, since some templates want the roles to alternate
        for before, message in zip([USER, *messages], messages, strict=False):
            if message["role"] == "tool":
                message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            elif calls := message.get("tool_calls"):
                written = [f"{self.opener}{_dumped(call['function'])}\n</tool_call>" for call in calls]
                message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *written]))}
            if before["role"] == "tool" and message["role"] == "user":
                runs[-1].append(message)
            else:
                runs.append([message])
        for run in runs:
            plain.append({"role": "user", "content": "\n".join(each["content"] for each in run)} if run[1:] else run[0])
        return plain, []


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
