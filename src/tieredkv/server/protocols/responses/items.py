"""The items of a conversation, each as a part of a chat's message."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, TypeAdapter
from pydantic_core import to_json

from tieredkv.server.content import Content, Text, content_of, joined, other_part
from tieredkv.server.parsing import Array, by_type, log_ignored
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.responses.tools import Tools, flat_name, names_in
from tieredkv.server.protocols.turns import call_of
from tieredkv.server.schema import custom_arguments


class Message(BaseModel):
    """In every item other fields are passed over, since clients send back whole items as they got them."""

    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def part(self) -> Json:
        return {"role": self.role, "content": content_of(self.content)}


class AgentMessage(Message):
    """From another agent, such as the task that one of Codex's gives to another."""

    role: Literal["user", "assistant", "system", "developer"] = "user"


class Reasoning(BaseModel):
    content: Array[Text] | None = None
    summary: Array[Text] | None = None

    def part(self) -> Json:
        return {"role": "assistant", "reasoning_content": joined(self.content or self.summary)}


class FunctionCall(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def part(self) -> Json:
        return _call(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomToolCall(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def part(self) -> Json:
        return _call(self.call_id, flat_name(self.namespace, self.name), custom_arguments(self.input))


class BuiltInCall(BaseModel):
    """A call of a tool that OpenAI defines and the client runs, such as `shell_call`."""

    type: str
    call_id: str
    arguments: Json | str = Field({}, validation_alias=AliasChoices("arguments", "action", "operation"))

    def part(self) -> Json:
        return _call(self.call_id, self.type.removesuffix("_call"), self.arguments)


class CallOutput(BaseModel):
    call_id: str | None = Field(None, min_length=1)
    name: str | None = None
    output: Content

    def part(self) -> Json:
        if self.call_id is None:  # templates take no result without its call
            title = Text(text=f"Output of {self.name or 'a tool'}:")
            return {"role": "user", "content": content_of([title, *self.output])}
        return _result(self.call_id, content_of(self.output))


class BuiltInOutput(BaseModel):
    call_id: str = Field(min_length=1)
    output: Any = ""

    def part(self) -> Json:
        output = self.output
        if isinstance(output, dict) and isinstance(output.get("type"), str) and (part := other_part(output)):
            output = part.text
        return _result(self.call_id, output if isinstance(output, str) else to_json(output).decode())


class MoreTools(BaseModel):
    """Tools that join those of the request: the result of a search for them, or an `additional_tools` item."""

    call_id: str | None = None
    tools: Tools

    def part(self) -> Json | None:
        if not self.call_id:
            return None
        return _result(self.call_id, f"Tools found: {', '.join(names_in(self.tools)) or 'none'}")


class Reference(BaseModel):
    id: str


def _call(identity: str, name: str, arguments: str | Json) -> Json:
    return {"role": "assistant", "tool_calls": [call_of(identity, name, arguments)]}


def _result(identity: str, content: str | list[Any]) -> Json:
    return {"role": "tool", "tool_call_id": identity, "content": content}


def _typed(given: Any) -> Any:
    """A message and a reference can both leave out their type."""
    is_reference = isinstance(given, dict) and not given.get("type") and "id" in given and "role" not in given
    return given | {"type": "item_reference"} if is_reference else given


def _other_item(given: Json) -> BuiltInCall | BuiltInOutput | None:
    """None if it is ignored, as the record of a hosted tool's work is."""
    kind = given["type"]
    if given.get("call_id") and kind.endswith("_call"):
        return BuiltInCall.model_validate(given)
    if given.get("call_id") and kind.endswith("_output"):
        return BuiltInOutput.model_validate(given)
    log_ignored("item type", kind)
    return None


_ITEM_TYPES: dict[str, type[BaseModel]] = {
    "message": Message,
    "agent_message": AgentMessage,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomToolCall,
    "custom_tool_call_output": CallOutput,
    "tool_search_output": MoreTools,
    "additional_tools": MoreTools,
    "item_reference": Reference,
}
Call = FunctionCall | CustomToolCall | BuiltInCall
Output = CallOutput | BuiltInOutput
Item = Annotated[
    Message | Reasoning | Call | Output | MoreTools | Reference | None,
    by_type(_ITEM_TYPES, "message", otherwise=_other_item),
    BeforeValidator(_typed),
]
_ITEM: TypeAdapter[Any] = TypeAdapter(Item)


def part_of(output: Json) -> Json:
    """Of an item that the server wrote: just what it would be if the client sent it back."""
    part: Json = _ITEM.validate_python(output).part()
    return part
