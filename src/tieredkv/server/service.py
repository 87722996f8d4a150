"""From a request to the jobs that answer it. All that can be refused is refused here, before any is run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tieredkv.errors import InputError, SpecError, UnsupportedError
from tieredkv.server import schema
from tieredkv.server.answer import THINK, Answer, Calling
from tieredkv.server.choosing import Chooser
from tieredkv.server.engine import Job
from tieredkv.server.grammar import Grammar, Grammars
from tieredkv.server.prompt import Prompt
from tieredkv.server.schema import ApiError, ChatRequest, CompletionRequest, Generation
from tieredkv.server.store import Store
from tieredkv.server.tools import Syntax
from tieredkv.stream.decoder import Decoder
from tieredkv.stream.encoder import Encoder
from tieredkv.stream.sampling import token_list
from tieredkv.stream.template import MARK, USER, Message, Template

CHAT_TOKENS, COMPLETION_TOKENS = 2048, 16  # unless a request says: a model that loops would never run out of room


class Service:
    def __init__(self, name: str, model: Any, tokenizer: Any, store: Store) -> None:
        self.name, self._tokenizer, self._store = name, tokenizer, store
        self._encoder, self._size = Encoder(tokenizer), model.config.vocab_size
        self._ends = token_list(model.generation_config.eos_token_id) + token_list(tokenizer.eos_token_id)
        self._template: Template | UnsupportedError
        try:
            self._template = template = Template(model, tokenizer)
        except UnsupportedError as error:  # it can still complete text
            self._template = error
        else:
            self._syntax, self._has_system = Syntax.of(template), template.has_system
            self._grammars = Grammars(tokenizer, self._size, template.stops)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"the model {name} is not served here, only {self.name}", "model", 404, "model_not_found")

    def completion(self, request: CompletionRequest) -> list[Job]:
        self._check(request)
        if len(request.prompt) * request.n > schema.MOST_CHOICES:
            raise ApiError(f"a request can have at most {schema.MOST_CHOICES} choices, over all its prompts", "prompt")
        jobs = []
        for given in request.prompt:
            ids = given
            if isinstance(ids, str):
                ids = self._encoder.first_tokens + Prompt(self._encoder, [ids]).tokens_from(0)
            if not ids or max(ids) >= self._size:
                raise ApiError(f"a prompt needs at least one token, and the ids end at {self._size - 1}", "prompt")
            prompt = Prompt(self._encoder, [ids])
            most = self._room(prompt, request.max_tokens or COMPLETION_TOKENS, "prompt")
            jobs += _chained(prompt, [self._answer(request, index, self._ends, most) for index in range(request.n)])
        return jobs

    def chat(self, request: ChatRequest) -> list[Job]:
        self._check(request)
        if isinstance(template := self._template, UnsupportedError):
            raise ApiError(f"{template}, or use /v1/completions", "model")
        callings = [self._calling(request, template) for _ in range(request.n)]
        with _blaming("messages"):
            prompt = self._prompt(request, template, is_forced=bool(callings[0] and callings[0].is_forced))
        most = self._room(prompt, request.max_completion_tokens or request.max_tokens or CHAT_TOKENS, "messages")
        answers = [
            self._answer(request, index, template.stops, most, grammar=self._format(request), calling=calling)
            for index, calling in enumerate(callings)
        ]
        return _chained(prompt, answers)

    def _check(self, request: Generation) -> None:
        self.require_model(request.model)
        if max(request.logit_bias, default=0) >= self._size:
            raise ApiError(f"logit_bias names a token past the model's last, {self._size - 1}", "logit_bias")

    def _answer(self, request: Generation, index: int, ends: list[int], most: int, **rest: Any) -> Answer:
        return Answer(Chooser(request, index), Decoder(self._tokenizer), ends, request.stop, most, **rest)

    def _prompt(self, request: ChatRequest, template: Template, is_forced: bool) -> Prompt:
        tools = [tool.model_dump(exclude_unset=True) for tool in request.tools]
        messages, offered = self._syntax.presented(_messages(request), tools)

        def render(messages: list[Message], offered: Any = offered) -> str:
            if messages[0]["role"] == "system" and not self._has_system:
                first = messages[1] if messages[1:] else {"role": "user", "content": ""}
                messages = [{**first, "content": f"{messages[0]['content']}\n\n{first['content']}"}, *messages[2:]]
            return template.render(messages, offered)

        instructions = messages[:1] if messages[0]["role"] == "system" else []
        opener = self._syntax.opener * is_forced
        text = render(messages) + opener
        # A template may put the tools before the last message, where nothing can be pinned.
        openings = (render([*instructions, USER], each).rpartition(MARK)[0] for each in (offered, None))
        opening = Prompt.of_markup(self._encoder, next(filter(text.startswith, openings), ""))
        prompt = Prompt.of_markup(self._encoder, text, pins=len(opening.tokens_from(0)))
        # The last message is found from the end, in the last turn alone: a long history is slow to render again.
        turn = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=len(instructions))
        *earlier, last = *instructions, *messages[turn:]
        after_last = render([*earlier, {**last, "content": MARK}]).rpartition(MARK)[2] + opener
        prompt.last_message = prompt.last_anchor - Prompt.of_markup(self._encoder, after_last).last_anchor
        return prompt

    def _room(self, prompt: Prompt, wanted: int, param: str) -> int:
        """How many tokens can be written. It also tokenises what must be read, so that the engine need not."""
        model, too_long = self._store.empty.architecture, "context_length_exceeded"
        key, trail = self._store.longest(prompt)
        try:
            if prompt.pins > model.shapes[0].trained_length:
                raise SpecError(f"the model was trained on {model.shapes[0].trained_length:,}")
            if key is None:
                self._store.pinned(prompt.pins)
        except SpecError as error:
            what = f"the system message and the tools are pinned, and their {prompt.pins:,} tokens do not fit"
            raise ApiError(f"{what}: {error}", param, code=too_long) from None
        if len(trail) > model.limit:
            limit = f"{model.limit_reason}, so it stops at {model.limit:,} tokens"
            raise ApiError(f"{limit}, and the prompt has {len(trail):,}", param, code=too_long)
        return min(wanted, model.limit + 1 - len(trail))

    def _calling(self, request: ChatRequest, template: Template) -> Calling | None:
        choice, syntax = request.tool_choice, self._syntax
        functions = [tool.function for tool in request.tools]
        if isinstance(choice, schema.Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        is_forced = choice not in ("none", "auto")
        if is_forced and not functions:
            raise ApiError("tool_choice asks for a tool that is not among the tools", "tool_choice")
        if choice == "none" or not functions:
            return None
        if request.response_format.type != "text" and not is_forced:
            raise ApiError(
                "response_format is not supported while the model may choose to call a tool", "response_format"
            )
        grammar = None
        if is_forced or any(function.strict for function in functions):
            with _blaming("tools"):
                described = [function.model_dump() for function in functions]
                grammar = self._grammars.of_call(described, syntax.arguments, "" if is_forced else r"/[ \n\[]{0,3}/")
        markers = {index: name for index, name in template.specials.items() if name in syntax.trigger}
        thinks = template.before_answer.rstrip().endswith(THINK)
        names = {function.name for function in functions}
        return Calling(syntax, names, markers, is_forced, not request.parallel_tool_calls, grammar, thinks)

    def _format(self, request: ChatRequest) -> Grammar | None:
        wanted = request.response_format
        if wanted.type == "json_schema" and not wanted.json_schema:
            raise ApiError("a response_format of json_schema needs a json_schema", "response_format")
        given = wanted.json_schema or schema.Schema()
        with _blaming("response_format"):
            body = given.body or {"type": "object"}
            return None if wanted.type == "text" else self._grammars.of_schema(body, given.strict)


def _messages(request: ChatRequest) -> list[Message]:
    """As chat templates take them. Opening instructions become one system message."""
    messages: list[Message] = []
    for given in request.messages:
        role = "system" if given.role == "developer" else given.role
        message: dict[str, Any] = {"role": role, "content": given.content or ""}
        message |= {name: value for name in ("name", "tool_call_id") if (value := getattr(given, name))}
        if given.tool_calls:
            message["tool_calls"] = list(map(_call, given.tool_calls))
        if role == "system" and len(messages) == 1 and messages[0]["role"] == "system":
            message["content"] = f"{messages.pop()['content']}\n\n{message['content']}"
        messages.append(message)
    return messages


def _call(called: schema.Called) -> dict[str, Any]:
    try:
        arguments = json.loads(called.function.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may have spelled half a character
    except (ValueError, RecursionError):
        arguments = called.function.arguments
    return {"id": called.id, "type": "function", "function": {"name": called.function.name, "arguments": arguments}}


def _chained(prompt: Prompt, answers: list[Answer]) -> list[Job]:
    first = Job(prompt, answers[0])
    return [first, *(Job(prompt, answer, follows=first) for answer in answers[1:])]


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(f"{param}: {error}", param) from None
