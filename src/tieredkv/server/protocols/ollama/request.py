"""A request of Ollama's as a chat request, or as a completion request if no template is to be applied."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import count, cycle
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tieredkv.server.content import Attachment, current_question
from tieredkv.server.parsing import Array, RequestModel, by_type, skip_tool
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.ollama.context import unpacked
from tieredkv.server.protocols.turns import call_of, with_prefill
from tieredkv.server.refusals import ApiError
from tieredkv.server.schema import MOST_TOOLS, ChatRequest, CompletionRequest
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
    """Refuses one that is not served. As in Ollama, case and the tag `latest` make no difference."""
    if given in service.names:
        return given
    untagged = _untagged(given)
    known = [*service.names, service.own_name]
    name = next((each for each in known if _untagged(each).lower() == untagged.lower()), untagged)
    service.require_model(name)
    return name


def _untagged(name: str) -> str:
    return name[: -len(LATEST)] if name.lower().endswith(LATEST) else name


class Options(RequestModel):
    """A sampling option that the client does not give stays unset, so that the model's own default applies."""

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


class _Request(RequestModel):
    names: ClassVar = _NAMES

    model: str
    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | Json = ""
    think: Any = None  # true, false or an effort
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
        Literal["system", "developer", "user", "assistant", "thinking", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str | None = None
    thinking: str | None = None
    tool_calls: Array[Called] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: Array[Any] | None = None

    @property
    def text(self) -> str:
        texts = [self.content] if self.content else []
        if self.images:
            texts.append(Attachment.of("image").text)
        return "\n".join(texts)


class Tool(RequestModel):
    type: str = "function"
    function: Json


_Tool = Annotated[Tool | None, by_type({"function": Tool}, "function", otherwise=skip_tool)]


class Chat(_Request):
    messages: Array[Message] = []
    tools: Array[_Tool] = Field([], max_length=MOST_TOOLS)

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def translated(self, service: Service) -> ChatRequest:
        index = current_question([message.role for message in self.messages])
        if index is not None and self.messages[index].images:
            param = f"messages[{index}].images"
            raise ApiError(f"{param}: images are not supported by this server", param)
        tools = [{"type": "function", "function": tool.function} for tool in self.tools if tool]
        return self._chat(service, list(self._chat_messages()), tools)

    def _chat_messages(self) -> Iterator[Json]:
        """A result answers the first open call of its tool, or of any tool if it names none.

        Continue sends a thought back as a message of its own, before the answer to which it belongs.
        """
        ids = (f"{number:09}" for number in count())  # Mistral's templates want 9 letters or digits
        open_calls: defaultdict[str | None, deque[str]] = defaultdict(deque)
        thoughts: list[str] = []
        for given in self.messages:
            if given.role == "thinking":
                thoughts.append(given.content or given.thinking or "")
                continue
            thought = given.thinking or "\n".join(thoughts) or None
            thoughts.clear()
            message: Json = {"role": given.role, "content": given.text}
            if given.role == "assistant":
                message["reasoning_content"] = thought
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
    _REFUSED: ClassVar = {"suffix": [""], "template": [""], "images": [[]]}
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
        return CompletionRequest.of(completion | self.options.as_generation(service.usual_tokens))


class Show(RequestModel):
    model: str = ""
    name: str = ""  # as older clients call it
