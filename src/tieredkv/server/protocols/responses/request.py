"""A request for a response as a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from tieredkv.server.content import current_question, refuse_attachments
from tieredkv.server.parsing import Array, RequestModel, by_type, skip_tool
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.responses.items import Item, Message, MoreTools, Output
from tieredkv.server.protocols.responses.tools import Tools, ToolSet, echoed
from tieredkv.server.protocols.turns import finite, merged
from tieredkv.server.refusals import ApiError
from tieredkv.server.schema import MOST_TOOLS, ChatRequest, Effort

NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    r"(tools\[\d+\])\.function": r"\1",
    "tool_choice.*": "tool_choice",
}
MOST_METADATA = 16
_LOGPROBS = "message.output_text.logprobs"


class NamedTool(RequestModel):
    type: Literal["function", "custom"]
    name: str

    def as_chat(self, tools: ToolSet) -> Json:
        return {"type": "function", "function": {"name": tools.name_of(self.name)}}


_NAMED_TYPES: dict[str, type[BaseModel]] = {"function": NamedTool, "custom": NamedTool}


class AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Array[Annotated[NamedTool | None, by_type(_NAMED_TYPES, otherwise=skip_tool)]] = Field(max_length=MOST_TOOLS)

    def as_chat(self, tools: ToolSet) -> Json:
        allowed = [tool.as_chat(tools) for tool in self.tools if tool]
        return {"type": self.type, self.type: {"mode": self.mode, "tools": allowed}}


class Format(RequestModel):
    _REFUSED: ClassVar = {"schema": []}

    type: Literal["text", "json_object"] = "text"

    def as_chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(RequestModel):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool = False
    body: Json = Field(alias="schema")

    def as_chat(self) -> Json:
        return {"type": self.type, self.type: {"schema": self.body, "strict": self.strict}}


class TextOptions(RequestModel):
    format: Annotated[
        Format | SchemaFormat, by_type({"text": Format, "json_object": Format, "json_schema": SchemaFormat})
    ] = Format()


class ReasoningOptions(RequestModel):
    effort: Effort = None


class ResponseRequest(RequestModel):
    _REFUSED: ClassVar = {"background": [False], "conversation": [], "prompt": [], "moderation": []}
    _REFUSED |= {"messages": [], "response_format": [], "stop": [[]]}  # of Chat Completions, sent here by mistake

    model: str | None = None
    input: Array[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int = 0
    include: Array[str] = []
    tools: Tools = []
    tool_choice: Annotated[
        str | NamedTool | AllowedTools, by_type(_NAMED_TYPES | {"allowed_tools": AllowedTools}, or_string=True)
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = {}

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("metadata", mode="before")
    @classmethod
    def _with_few_keys(cls, given: Any) -> Any:
        """Before its values are checked, since a dict cannot be told to stop at its first error."""
        if isinstance(given, dict) and len(given) > MOST_METADATA:
            raise ValueError(f"it can have at most {MOST_METADATA} keys")
        return given

    def tool_set(self) -> ToolSet:
        added = [tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools]
        return ToolSet([*self.tools, *added])

    def refuse_attachments(self) -> None:
        """In the message that is being answered."""
        index = current_question(list(map(_role, self.input)))
        if index is not None and isinstance(message := self.input[index], Message):
            refuse_attachments(message.content, f"input[{index}].content")

    def as_chat(self, parts: list[Json], tools: ToolSet) -> ChatRequest:
        """`parts` are those of the whole conversation, this request's included."""
        _require_calls(parts)
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = {
            "messages": [*instructions, *merged(parts, ("assistant",))],
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "tools": tools.as_chat(),
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_chat(tools),
            "response_format": self.text.format.as_chat(),
            "reasoning_effort": self.reasoning.effort,
        }
        alike = {"model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls"}
        return ChatRequest.of(chat | self.model_dump(include=alike))

    def echo(self) -> Json:
        """The fields that a response repeats."""
        plain = {"instructions", "previous_response_id", "store", "max_output_tokens", "temperature", "top_p"}
        plain |= {"top_logprobs", "parallel_tool_calls", "reasoning", "metadata"}
        choice = self.tool_choice
        nested = {
            "tools": echoed(self.tools),
            "tool_choice": choice if isinstance(choice, str) else _given(choice),
            "text": {"format": self.text.format.model_dump(by_alias=True)},
        }
        return finite(self.model_dump(include=plain) | nested)


def _role(item: Item) -> str | None:
    if isinstance(item, Message):
        return item.role
    return "tool" if isinstance(item, Output) else None


def _given(choice: NamedTool | AllowedTools) -> Json:
    if isinstance(choice, NamedTool):
        return dict(choice)
    return {"type": choice.type, "mode": choice.mode, "tools": [dict(tool) for tool in choice.tools if tool]}


def _require_calls(parts: list[Json]) -> None:
    """A result without its call means that the client left out previous_response_id."""
    called: set[str] = set()
    for part in parts:
        called.update(call["id"] for call in part.get("tool_calls", ()))
        if part["role"] == "tool" and (identity := part["tool_call_id"]) not in called:
            raise ApiError(f"input: no call comes before the output with the call_id {identity}", "input")
