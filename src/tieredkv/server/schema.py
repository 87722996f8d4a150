"""The requests of OpenAI's API, as far as they can be honoured. Any other option is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

MOST_CHOICES = 16
MOST_NEW_TOKENS = 1 << 20
CHAT_TOKENS, COMPLETION_TOKENS = 2048, 16  # unless a request says: a model that loops would never run out of room


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        error = {"message": str(self), "type": kind or "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": error}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(_Strict):
    """What both endpoints take."""

    # Options that change no answer, and those that are taken only at the values at which they ask for nothing.
    _IGNORED: ClassVar = ("user", "metadata", "safety_identifier", "prompt_cache_key")
    _NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=16)
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    # Not OpenAI's, but usual among local servers.
    top_k: int = Field(0, ge=-1, le=1 << 31)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
        # A step in a union's location names a type, not a field.
        steps = [each for each in error["loc"] if isinstance(each, int) or (each != "str" and "[" not in each)]
        param = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in steps).removeprefix(".")
        if error["type"] == "extra_forbidden":
            raise ApiError(f"{param} is not supported by this server", param, code="unsupported_parameter")
        raise ApiError(f"{param or 'the request'}: {error['msg'].removeprefix('Value error, ')}", param or None)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_options(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        idle = [*cls._IGNORED]
        idle += [name for name, values in cls._NEUTRAL.items() if any(_same(given.get(name), x) for x in values)]
        return {name: value for name, value in given.items() if name not in idle}

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(Generation):
    _NEUTRAL: ClassVar = {"echo": [False], "best_of": [1], "suffix": [""], "logprobs": [False]}

    prompt: list[str] | list[list[Annotated[int, Field(ge=0, strict=True)]]] = Field(min_length=1)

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


class Message(BaseModel):
    """Other fields are passed over, since clients send back whole messages as they got them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[Called] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in ("text", "refusal"):
                raise ValueError(f"a part of type {kind} is not supported, only text")
            if not isinstance(part.get(kind), str):
                raise ValueError(f"a part of type {kind} needs a string named {kind}")
            texts.append(part[kind])
        return "\n".join(texts)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("a tool message needs a tool_call_id")
        return self


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class Schema(_Strict):
    name: str = ""
    description: str = ""
    strict: bool = False
    body: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


class ChatRequest(Generation):
    _NEUTRAL: ClassVar = {
        "logprobs": [False],
        "top_logprobs": [0],
        "store": [False],
        "functions": [[]],
        "function_call": ["none"],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
    }

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


def _same(left: Any, right: Any) -> bool:
    """`logprobs: 0` asks for something, and `false` does not."""
    return type(left) is type(right) and left == right
