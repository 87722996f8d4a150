"""A request of Ollama's as a chat request, or as a completion request if no template is to be applied."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import count, cycle
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from tieredkv.server.parsing import Array, Strict, by_type
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.ollama.context import unpacked
from tieredkv.server.protocols.turns import call_of, with_prefill
from tieredkv.server.refusals import ApiError
from tieredkv.server.schema import CHAT_TOKENS, MOST_TOOLS, ChatRequest, CompletionRequest
from tieredkv.server.service import Service

LATEST = ":latest"
_NAMES = {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "(stop|seed|temperature|top_k|top_p|min_p|frequency_penalty|presence_penalty)": r"options.\1",
    "response_format": "format",
    "reasoning_effort": "think",
}


def served_name(service: Service, given: str) -> str:
    """Refuses one that is not served."""
    name = given if given in service.names else given.removesuffix(LATEST)
    service.require_model(name)
    return name


class Options(Strict):
    """A sampling option that the client does not give stays unset, so that the model's own default applies."""

    # How to load a model and cut its context, and samplers that Ollama itself no longer has.
    _IGNORED: ClassVar = ["num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram"]
    _IGNORED += ["f16_kv", "logits_all", "vocab_only", "use_mmap", "use_mlock", "embedding_only", "draft_num_predict"]
    _IGNORED += ["mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "penalize_newline"]
    _NEUTRAL: ClassVar = {"typical_p": [1, 1.0]}

    num_predict: int = -1
    seed: int = -1
    stop: Array[str] = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def as_generation(self, usual_tokens: int | None = None) -> Json:
        return self.model_dump(exclude={"num_predict", "repeat_penalty", "repeat_last_n"}) | {
            "max_tokens": self.num_predict if self.num_predict > 0 else usual_tokens,
            "seed": self.seed if self.seed >= 0 else None,
            "repetition_penalty": 1 if self.repeat_last_n == 0 else self.repeat_penalty,
        }


class _Request(Strict):
    _IGNORED: ClassVar = ["keep_alive", "truncate", "shift"]
    names: ClassVar = _NAMES

    model: str
    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | Json = ""
    think: Literal[True, False, "low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def _chat(self, service: Service, messages: list[Json], tools: list[Json]) -> ChatRequest:
        schema = {} if isinstance(self.format, str) else self.format
        chat = {
            "model": served_name(service, self.model),
            **(with_prefill(messages) if self.format == "" else {"messages": messages}),
            "tools": tools,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}
            if self.format != ""
            else None,
            "reasoning_effort": "medium" if self.think is True else "none" if self.think is False else self.think,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs * self.logprobs,
        }
        return ChatRequest.of(chat | self.options.as_generation())


class CalledFunction(BaseModel):
    name: str
    arguments: Json | None = None


class Called(BaseModel):
    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    """Other fields are passed over, since clients send back whole messages as they got them."""

    role: Annotated[
        Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda x: x.lower() if type(x) is str else x)
    ]
    content: str | None = None
    thinking: str | None = None
    tool_calls: Array[Called] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: Any = None

    @field_validator("images")
    @classmethod
    def _without_images(cls, images: Any) -> None:
        if images:
            raise ValueError("images are not supported by this server")


class Tool(Strict):
    _IGNORED: ClassVar = ["type"]

    function: Json


class Chat(_Request):
    messages: Array[Message] = []
    tools: Array[Annotated[Tool, by_type({"function": Tool}, "function")]] = Field([], max_length=MOST_TOOLS)

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def translated(self, service: Service) -> ChatRequest:
        tools = [{"type": "function", "function": tool.function} for tool in self.tools]
        return self._chat(service, list(self._with_ids()), tools)

    def _with_ids(self) -> Iterator[Json]:
        """A result answers the first open call of its tool, or of any tool if it names none."""
        ids = (f"{number:09}" for number in count())  # Mistral's templates want 9 letters or digits
        open_calls: defaultdict[str | None, deque[str]] = defaultdict(deque)
        for given in self.messages:
            message: Json = {"role": given.role, "content": given.content or "", "reasoning_content": given.thinking}
            if given.role == "tool":
                waiting = open_calls[given.tool_name or None]
                identity = given.tool_call_id or (waiting.popleft() if waiting else next(ids))
                message |= {"tool_call_id": identity, "name": given.tool_name}
            elif given.tool_calls:
                open_calls.clear()
                message["tool_calls"] = []
                for call in given.tool_calls:
                    identity, function = call.id or next(ids), call.function
                    message["tool_calls"].append(call_of(identity, function.name, function.arguments or {}))
                    open_calls[function.name].append(identity)
                    open_calls[None].append(identity)
            yield message


class Generate(_Request):
    _NEUTRAL: ClassVar = {"suffix": [""], "template": [""], "images": [[]]}
    names: ClassVar = _NAMES | {"messages": "prompt", "logprobs": "top_logprobs"}

    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: Array[int] = []

    @cached_property
    def texts(self) -> list[str]:
        """The system message, each earlier prompt and its response, and this prompt."""
        system, *earlier = unpacked(self.context)
        return [self.system or system, *earlier, self.prompt]

    @property
    def only_loads(self) -> bool:
        return not self.prompt

    def translated(self, service: Service) -> ChatRequest | CompletionRequest:
        if self.raw and self.context:
            raise ApiError("context is not supported with raw", "context")
        system, *turns = self.texts
        if service.can_chat and not self.raw:
            said = [("system", system)] * bool(system) + list(zip(cycle(["user", "assistant"]), turns))
            return self._chat(service, [{"role": role, "content": text} for role, text in said], [])
        if unusable := next((name for name in ("system", "format") if getattr(self, name) != ""), None):
            reason = "with raw" if self.raw else "for a model that has no chat template"
            raise ApiError(f"{unusable} is not supported {reason}", unusable)
        completion = {
            "model": served_name(service, self.model),
            # A raw prompt is one to which the client has applied a template, so it can name special tokens.
            "prompt": service.ids_of_markup(self.prompt) if self.raw else "".join(turns),
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return CompletionRequest.of(completion | self.options.as_generation(CHAT_TOKENS))


class Show(Strict):
    _IGNORED: ClassVar = ["verbose", "system", "template", "options"]

    model: str = ""
    name: str = ""  # as older clients call it
