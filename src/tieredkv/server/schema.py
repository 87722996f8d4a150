"""The requests of OpenAI's Chat Completions and Completions APIs, into which every other protocol translates."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from tieredkv.server import sizing
from tieredkv.server.content import Content, File, Text, current_question, joined, refuse_attachments
from tieredkv.server.parsing import Array, RequestModel, by_type, one_of, same, skip_tool
from tieredkv.server.refusals import ApiError as ApiError

MOST_CHOICES = 16
MOST_NEW_TOKENS = 1 << 20
CHAT_TOKENS, COMPLETION_TOKENS = 2048, 16  # unless a request says: no full context ends a model that loops
MOST_TOOLS = 1024
MOST_LIKELIEST = 20
MOST_LOGPROBS = MOST_CHOICES * CHAT_TOKENS  # tokens in a request: each takes kilobytes until it is sent
MOST_SCHEMA_VALUES = 200_000  # a template may indent each by its depth
_OLD_CALL = "function0"  # Mistral's templates want 9 letters and digits

_Biases = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False)]]
_BIASES = TypeAdapter(_Biases)
_CONTENT = TypeAdapter(Content)

ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
Effort = Annotated[str | None, one_of("reasoning effort", *_EFFORTS)]


class StreamOptions(RequestModel):
    include_usage: bool = False


class Generation(RequestModel):
    """What both endpoints take."""

    # Those of OpenAI, llama.cpp and vLLM that constrain the answer, change the prompt or ask for more in the reply.
    _REFUSED: ClassVar = {
        **{name: [] for name in ("moderation", "json_schema", "structured_outputs", "chat_template")},
        **{name: [] for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "prompt_logprobs")},
        **{name: [[]] for name in ("allowed_token_ids", "bad_words", "stop_token_ids", "documents", "lora")},
        **{name: [False] for name in ("echo", "continue_final_message")},
        "grammar": [""],
        "n_probs": [0],
        "add_generation_prompt": [True],
    }
    _UNLIMITED: ClassVar[int | None] = CHAT_TOKENS

    model: str | None = None
    max_tokens: int | None = Field(
        None, ge=1, le=MOST_NEW_TOKENS, validation_alias=AliasChoices("max_tokens", "n_predict")
    )
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Array[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=16)
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: _Biases = {}
    # Not OpenAI's, but usual among local servers.
    top_k: int = Field(0, ge=-1, le=1 << 31)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(
        1, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )

    @property
    def likeliest(self) -> int | None:
        """How many other tokens' log probabilities come with each token's own. None if those are not wanted either."""
        raise NotImplementedError

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _first_faulty_part(cls, biases: Any) -> Any:
        """All of it, if there is none. A dict cannot be told to stop at its first error."""
        items = iter(biases.items() if isinstance(biases, dict) else ())
        while part := dict(islice(items, 256)):
            try:
                _BIASES.validate_python(part)
            except ValidationError:
                return part
        return biases

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] * bool(stop) if isinstance(stop, str) else stop

    @field_validator("max_tokens", "max_completion_tokens", mode="before", check_fields=False)
    @classmethod
    def _with_a_limit(cls, most: Any) -> Any:
        """To clients of llama.cpp, -1 means none."""
        return cls._UNLIMITED if same(most, -1) else most


class CompletionRequest(Generation):
    _REFUSED: ClassVar = Generation._REFUSED | {"best_of": [1], "suffix": [""], "response_format": [{"type": "text"}]}

    prompt: Array[str] | Array[Array[Annotated[int, Field(ge=0, strict=True)]]] = Field(min_length=1)
    logprobs: int | None = Field(None, ge=0, le=MOST_LIKELIEST)

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @field_validator("logprobs", mode="before")
    @classmethod
    def _none_if_false(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt


class CalledFunction(BaseModel):
    name: str
    arguments: str


class Called(BaseModel):
    id: str
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_a_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(custom := given.get("custom"), dict):
            return given | {"function": custom | {"arguments": custom_arguments(custom.get("input", ""))}}
        return given


class Message(BaseModel):
    """Other fields are passed over, since clients send back whole messages as they got them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    parts: Sequence[Text] = Field((), validation_alias="content")  # the same in parts, if one of them is a file
    name: str | None = None
    tool_calls: Array[Called] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @property
    def words(self) -> str:
        """Its content without its files."""
        return joined([part for part in self.parts if not isinstance(part, File)]) if self.parts else self.content or ""

    @model_validator(mode="before")
    @classmethod
    def _as_tools(cls, given: Any) -> Any:
        """A history can hold the calls and results of the API that came before tools. Those have no ids."""
        if isinstance(given, dict) and given.get("role") == "function":
            return given | {"role": "tool", "tool_call_id": _OLD_CALL, "content": given.get("content") or ""}
        if isinstance(given, dict) and given.get("function_call") and not given.get("tool_calls"):
            return given | {"tool_calls": [{"id": _OLD_CALL, "function": given["function_call"]}]}
        return given

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        return joined(_CONTENT.validate_python(content)) if isinstance(content, list) else content

    @field_validator("parts", mode="plain")
    @classmethod
    def _with_a_file(cls, content: Any) -> Sequence[Text]:
        parts = _CONTENT.validate_python(content) if isinstance(content, list) else []
        return list(filter(None, parts)) if any(isinstance(part, File) for part in parts) else ()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("a tool message needs a tool_call_id")
        return self


class Function(RequestModel):
    _REFUSED: ClassVar = {"input_schema": []}  # Anthropic's name for the parameters

    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(RequestModel):
    type: Literal["function"]
    function: Function


class CustomFunction(RequestModel):
    """A tool whose input is free text. Models know only functions, so it is shown as one that takes a string."""

    name: ToolName
    description: str = ""
    format: dict[str, Any] = {}

    def as_function(self) -> dict[str, Any]:
        grammar = self.format.get("grammar", self.format)  # Chat Completions nests it, and Responses does not
        text: dict[str, Any] = {"type": "string"}
        if isinstance(grammar, dict) and "definition" in grammar:
            text["description"] = f"Text in this {grammar.get('syntax')} grammar:\n{grammar['definition']}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"name": self.name, "description": self.description or None, "parameters": parameters}


def custom_arguments(text: Any) -> str:
    """The arguments of the function that stands for a custom tool."""
    return to_json({"input": text}).decode()


class CustomTool(Tool):
    """A custom tool after its translation to a function. Its class tells the reply to translate its calls back."""

    @model_validator(mode="before")
    @classmethod
    def _as_a_function(cls, given: Any) -> Any:
        return {"type": "function", "function": CustomFunction.model_validate(given.get("custom")).as_function()}


_TOOL_TYPES: dict[str, type[BaseModel]] = {"function": Tool, "custom": CustomTool}
_Tools = Annotated[
    Array[Annotated[Tool, by_type(_TOOL_TYPES, otherwise=skip_tool)]],
    Field(max_length=MOST_TOOLS),
    AfterValidator(lambda tools: [tool for tool in tools if tool]),
]


class Allowed(RequestModel):
    mode: Literal["auto", "required"]
    tools: _Tools


class AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Schema(RequestModel):
    _REFUSED: ClassVar = {"type": [], "properties": []}  # of a schema that was put here, and not under `schema`

    name: str = ""
    description: str = ""
    strict: bool = False
    body: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_a_bare_schema(cls, given: Any) -> Any:
        """Clients of llama.cpp put the schema beside the type."""
        if isinstance(given, dict) and given.get("schema") and not given.get("json_schema"):
            return {"type": "json_schema", "json_schema": {"schema": given["schema"]}}
        return given


class ChatRequest(Generation):
    _REFUSED: ClassVar = Generation._REFUSED | {
        "functions": [[]],
        "function_call": ["none"],
        "modalities": [["text"]],
        "audio": [],
        "web_search_options": [],
    }
    _UNLIMITED: ClassVar = None  # the default, which depends on the model

    messages: Array[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    response_format: ResponseFormat = ResponseFormat()
    tools: _Tools = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LIKELIEST)
    reasoning_effort: Effort = None
    # Not OpenAI's.
    thinking_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = {}
    prefill: str = ""  # the start of the answer, which the model continues

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def forces_a_call(self) -> bool:
        choice = self.tool_choice
        return (choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice) not in ("none", "auto")

    @property
    def callable_names(self) -> set[str]:
        """The model is still shown every tool, so that a change of choice leaves the prefix as it is."""
        choice = self.tool_choice
        chosen = choice.allowed_tools.tools if isinstance(choice, AllowedTools) else self.tools
        return {tool.function.name for tool in ([choice] if isinstance(choice, Tool) else chosen)}

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _with_a_custom_tool(cls, choice: Any) -> Any:
        is_custom = isinstance(choice, dict) and choice.get("type") == "custom"
        return CustomTool.model_validate(choice) if is_custom else choice

    @field_validator("messages", mode="wrap")
    @classmethod
    def _asking_about_text(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> list[Message]:
        messages: list[Message] = validate(given)
        index = current_question([message.role for message in messages])
        if index is not None and isinstance(given[index], dict) and isinstance(parts := given[index]["content"], list):
            refuse_attachments(_CONTENT.validate_python(parts), f"messages[{index}].content")
        return messages

    @field_validator("top_logprobs")
    @classmethod
    def _with_logprobs(cls, count: int, others: ValidationInfo) -> int:
        if count and not others.data.get("logprobs"):
            raise ValueError("it needs logprobs to be true")
        return count

    @model_validator(mode="after")
    def _without_a_grammar(self) -> Self:
        if self.prefill and (self.forces_a_call or self.response_format.type != "text"):
            raise ValueError("a prefill of the answer cannot be combined with a format or a forced call")
        return self

    @field_validator("chat_template_kwargs")
    @classmethod
    def _not_the_servers_own(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if own := variables.keys() & {"messages", "tools", "documents", "add_generation_prompt", "chat_template"}:
            raise ValueError(f"{min(own)} cannot be set")
        return variables

    @field_validator("messages")
    @classmethod
    def _with_few_objects(cls, messages: list[Message]) -> list[Message]:
        """The arguments of calls are JSON within strings, and are parsed too."""
        texts = [call.function.arguments.encode() for message in messages for call in message.tool_calls or []]
        if sizing.is_too_dense(texts, most := sizing.most_objects(sum(map(len, texts)))):
            raise ValueError(f"the arguments of calls can have at most {most:,} strings, arrays and objects in all")
        return messages

    @field_validator("tools", "response_format", "chat_template_kwargs", mode="before")
    @classmethod
    def _with_few_values(cls, given: Any) -> Any:
        if any(True for _ in islice(sizing.values_in(given), MOST_SCHEMA_VALUES, None)):
            raise ValueError(f"it can have at most {MOST_SCHEMA_VALUES:,} values")
        return given
