"""A request for a response as a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from tieredkv.server.parsing import Array, Strict, by_type
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.responses.items import Item
from tieredkv.server.protocols.turns import finite, merged
from tieredkv.server.refusals import ApiError
from tieredkv.server.schema import MOST_TOOLS, ChatRequest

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


class Tool(Strict):
    _IGNORED: ClassVar = ["defer_loading", "output_schema"]
    _NEUTRAL: ClassVar = {"allowed_callers": [["direct"]], "async": [False]}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_chat(self) -> Json:
        return {"type": "function", "function": {name: value for name, value in self if name != "type"}}


_Tools = Annotated[Array[Annotated[Tool, by_type({"function": Tool})]], Field(max_length=MOST_TOOLS)]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: _Tools

    def as_chat(self) -> Json:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}}


class Format(Strict):
    type: Literal["text", "json_object"] = "text"

    def as_chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool = False
    body: Json = Field(alias="schema")

    def as_chat(self) -> Json:
        return {"type": self.type, self.type: {"schema": self.body, "strict": self.strict}}


class TextOptions(Strict):
    _IGNORED: ClassVar = ["verbosity"]

    format: Annotated[
        Format | SchemaFormat, by_type({"text": Format, "json_object": Format, "json_schema": SchemaFormat})
    ] = Format()


class ReasoningOptions(Strict):
    _IGNORED: ClassVar = ["summary", "generate_summary"]  # the thoughts come whole
    _NEUTRAL: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: str | None = None


class CacheOptions(Strict):
    _IGNORED: ClassVar = ["mode", "ttl", "comparison_response_id"]
    _NEUTRAL: ClassVar = {"prewarm": [False]}


class ResponseRequest(Strict):
    _IGNORED: ClassVar = ["user", "safety_identifier", "client_metadata", "service_tier", "stream_options"]
    _IGNORED += ["prompt_cache_key", "prompt_cache_retention", "max_tool_calls"]  # which counts built-in tools
    _IGNORED += ["truncation", "context_management"]  # the context never fills
    _NEUTRAL: ClassVar = {"background": [False]}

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
    tools: _Tools = []
    tool_choice: Annotated[
        str | Tool | AllowedTools, by_type({"function": Tool, "allowed_tools": AllowedTools}, or_string=True)
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    prompt_cache_options: CacheOptions = CacheOptions()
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

    def as_chat(self, parts: list[Json]) -> ChatRequest:
        """`parts` are those of the whole conversation, this request's included."""
        _require_calls(parts)
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = {
            "messages": [*instructions, *merged(parts, ("assistant",))],
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_chat(),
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
            "tools": [dict(tool) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else _given(choice),
            "text": {"format": self.text.format.model_dump(by_alias=True)},
        }
        return finite(self.model_dump(include=plain) | nested)


def _given(choice: Tool | AllowedTools) -> Json:
    if isinstance(choice, Tool):
        return {"type": choice.type, "name": choice.name}
    return {"type": choice.type, "mode": choice.mode, "tools": list(map(_given, choice.tools))}


def _require_calls(parts: list[Json]) -> None:
    """A result without its call means that the client left out previous_response_id."""
    called: set[str] = set()
    for part in parts:
        called.update(call["id"] for call in part.get("tool_calls", ()))
        if part["role"] == "tool" and (identity := part["tool_call_id"]) not in called:
            raise ApiError(f"input: no function_call comes before the output with the call_id {identity}", "input")
