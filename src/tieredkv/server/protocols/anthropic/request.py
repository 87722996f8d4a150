"""A request of Anthropic's as a chat request."""

import base64
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasPath, BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from tieredkv.server.content import (
    Content,
    Text,
    as_parts,
    content_of,
    current_question,
    joined,
    other_part,
    refuse_attachments,
)
from tieredkv.server.parsing import Array, RequestModel, by_type, one_of, skip_tool
from tieredkv.server.protocols.anthropic.documents import SearchResult, document_of
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.turns import call_of, merged, with_prefill
from tieredkv.server.refusals import renaming
from tieredkv.server.schema import MOST_TOOLS, ChatRequest, Effort, ToolName

NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "thinking_budget": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
    r"(tools\[\d+\])\.function": r"\1",
    "tool_choice.*": "tool_choice",
}
# Claude Code opens its system prompt with a line for billing. It varies, so no prefix would ever be found again.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_CARRIER = "thought:"


def signature_of(omitted: str) -> str:
    """Nothing is signed. It carries a thought that the client asked not to see, so that the next turn still has it."""
    return _CARRIER + base64.b64encode(omitted.encode()).decode()


def _other_block(given: Json) -> Text | None:
    """Several types of block hold plain text in a field of their own."""
    kind = given["type"]
    if kind == "document":
        return document_of(given)
    if kind == "tool_reference":
        return Text(text=f"The tool {given.get('tool_name')} is available.")
    if kind not in ("search_result", "compaction"):
        return other_part(given)
    headings = [given[name] for name in ("title", "source", "context") if isinstance(given.get(name), str)]
    text = "\n".join([*headings, joined(_CONTENT.validate_python(given.get("content") or ""))])
    return SearchResult(text=text) if kind == "search_result" else Text(text=text)


_Texts = Annotated[
    Array[Annotated[Text | None, by_type({"text": Text}, otherwise=_other_block)]], BeforeValidator(as_parts)
]
_CONTENT = TypeAdapter(Content)


class Thinking(BaseModel):
    thinking: str = ""
    signature: str | None = None

    @model_validator(mode="after")
    def _recovered(self) -> Self:
        if not self.thinking and self.signature and self.signature.startswith(_CARRIER):
            try:
                self.thinking = base64.b64decode(self.signature.removeprefix(_CARRIER), validate=True).decode()
            except ValueError:
                raise ValueError("its signature is damaged") from None
        return self

    def part(self, role: str) -> Json:
        return {"role": role, "reasoning_content": self.thinking}


class ToolUse(BaseModel):
    id: str
    name: str
    input: Json

    def part(self, role: str) -> Json:
        return {"role": role, "tool_calls": [call_of(self.id, self.name, self.input)]}


class ToolResult(BaseModel):
    tool_use_id: str = Field(min_length=1)
    content: _Texts | None = None
    is_error: bool | None = None
    status: str | None = None

    def part(self, role: str) -> Json:
        content = content_of(self.content)
        if self.is_error or self.status == "failed":
            content = f"Error: {content}" if isinstance(content, str) else [*as_parts("Error:"), *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Tool(RequestModel):
    type: str = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json
    input_examples: Array[Json] = []
    strict: bool = False
    allowed_callers: Array[str] = ["direct"]

    def as_function(self) -> Json:
        examples = [f"For example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        function = {"name": self.name, "description": description or None, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict or None}}


_Tool = Annotated[Tool | None, by_type({"custom": Tool}, "custom", otherwise=skip_tool)]


class ToolAddition(BaseModel):
    """It can define a tool in the middle of a conversation. We show the model all its tools from the start."""

    definition: _Tool = Field(None, validation_alias=AliasPath("tool", "definition"))


_BLOCK_TYPES: dict[str, type[BaseModel]] = {
    "text": Text,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolAddition,
}
_Block = Annotated[
    Text | Thinking | ToolUse | ToolResult | ToolAddition | None, by_type(_BLOCK_TYPES, otherwise=_other_block)
]
_ROLES: dict[type, str] = {Thinking: "assistant", ToolUse: "assistant", ToolResult: "user"}


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Array[_Block], BeforeValidator(as_parts)]

    @model_validator(mode="after")
    def _with_its_own_blocks(self) -> Self:
        for index, block in enumerate(self.content):
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise ValueError(f"content[{index}] can only be in a message whose role is {role}")
        return self

    @property
    def speaker(self) -> str:
        """The role that it has in a chat, where a tool's result is not the user's."""
        return "tool" if any(isinstance(block, ToolResult) for block in self.content) else self.role

    def parts(self) -> list[Json]:
        parts = []
        spoken = [block for block in self.content if isinstance(block, Text | Thinking | ToolUse | ToolResult)]
        for is_text, blocks in groupby(spoken, lambda block: isinstance(block, Text)):
            run: list[Any] = list(blocks)
            if is_text:
                parts.append({"role": self.role, "content": content_of([block for block in run if block.text])})
            else:
                parts += [block.part(self.role) for block in run]
        if not parts and self.role != "system":
            parts.append({"role": self.role, "content": ""})
        return parts


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self

    def as_chat(self) -> str | Json:
        named = {"type": "function", "function": {"name": self.name}}
        return named if self.type == "tool" else "required" if self.type == "any" else self.type


class ThinkingConfig(RequestModel):
    type: Annotated[str | None, one_of("thinking type", "disabled", "enabled", "adaptive")]
    budget_tokens: int | None = None
    display: Annotated[str | None, one_of("thinking display", "summarized", "omitted", "updates", "titles")] = None

    @property
    def hides_thoughts(self) -> bool:
        """`updates` and `titles` ask for short notes in place of the thoughts, and our models write none."""
        return self.display in ("omitted", "updates", "titles")


class Format(RequestModel):
    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: Effort = None
    format: Format | None = None


class CountRequest(RequestModel):
    _REFUSED: ClassVar = {"thread": [], "compaction": [], "response_format": []}

    model: str
    messages: Array[Message] = Field(min_length=1)
    system: _Texts = []
    tools: Array[_Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # where the format was while it was in beta

    def as_chat(self, **generation: Any) -> ChatRequest:
        texts = filter(None, (_BILLING.sub("", block.text) for block in self.system if block))
        parts = [{"role": "system", "content": text} for text in texts]
        parts += (part for message in self.messages for part in message.parts())
        thinks, wanted = self.thinking.type != "disabled", self.output_config.format or self.output_format
        chat = {
            "model": self.model,
            **with_prefill(list(merged(parts, ("system", "user", "assistant")))),
            "tools": [tool.as_function() for tool in self._callable_tools()],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": (self.output_config.effort or "medium") if thinks else "none",
            "thinking_budget": self.thinking.budget_tokens if thinks else None,
            "response_format": wanted
            and {"type": "json_schema", "json_schema": {"schema": wanted.body, "strict": True}},
        }
        with renaming(NAMES | ({} if self.output_config.format else {"response_format": "output_format"})):
            return ChatRequest.of(chat | generation)

    def blocks(self) -> Iterator[Any]:
        """Those of all its messages, with the ones in tools' results, in the order by which citations count."""
        for message in self.messages:
            for block in message.content:
                yield from block.content or () if isinstance(block, ToolResult) else [block]

    def _callable_tools(self) -> list[Tool]:
        added = [block.definition for block in self.blocks() if isinstance(block, ToolAddition)]
        by_name = {tool.name: tool for tool in [*self.tools, *added] if tool}
        return [tool for tool in by_name.values() if "direct" in tool.allowed_callers]


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: Array[str] = []
    temperature: float | None = Field(None, le=1)
    top_p: float | None = None
    top_k: int | None = None

    def as_chat(self, **generation: Any) -> ChatRequest:
        if (index := current_question([message.speaker for message in self.messages])) is not None:
            refuse_attachments(self.messages[index].content, f"messages[{index}].content")
        own = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        return super().as_chat(stop=self.stop_sequences, **own, **generation)
