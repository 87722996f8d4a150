"""From a request to the jobs that answer it. All that can be refused is refused here, before any is run."""

import secrets
from array import array
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.base import Runtime
from tieredkv.server import schema
from tieredkv.server.archives import Archives, Documents
from tieredkv.server.capacity import Capacity
from tieredkv.server.claims import ANYONE, Owner
from tieredkv.server.constraints import Constraints, blaming
from tieredkv.server.grammar import Grammars
from tieredkv.server.job import Job
from tieredkv.server.prompt import Prompt
from tieredkv.server.rendering import messages_of, options_of, prompt_of
from tieredkv.server.schema import CHAT_TOKENS, COMPLETION_TOKENS, ApiError, ChatRequest, CompletionRequest, Generation
from tieredkv.server.search import Search
from tieredkv.server.store import Store
from tieredkv.server.uploads import Uploads
from tieredkv.session.drafts import WINDOW
from tieredkv.session.logprobs import Logprobs
from tieredkv.session.model import ChatModel, ChatOptions
from tieredkv.session.reply import Reply
from tieredkv.session.sampling import CHAT_OPTIONS, Sampler, chat_options


class Service:
    def __init__(
        self,
        name: str,
        runtime: Runtime,
        store: Store,
        archive: str | int | None = None,
        aliases: Sequence[str] = (),
        documents: Documents | None = None,
        passage_tokens: int | None = None,
        draft: bool = True,
    ) -> None:
        """`archive` is the size of each conversation's archive. Without one, no history is searched.

        Clients are shown the `aliases` in place of `name`, which they can still use.
        """
        self.names, self.own_name = list(dict.fromkeys(aliases or [name])), name
        self.name, self._runtime, self._store, self._capacity = self.names[0], runtime, store, Capacity(store)
        self.archives = None if archive is None else Archives(archive)
        self._model = model = ChatModel(runtime)
        self.drafts = draft
        self.uploads = Uploads(model.encoder, self._capacity.file_tokens, documents)
        self.can_chat, self.thinks = model.can_chat, model.thinks
        self.usual_tokens = model.max_tokens(CHAT_TOKENS, ChatOptions(effort="none"))  # of an answer with no thoughts
        if self.can_chat:
            self._constraints = Constraints(model, self._grammars)
            self._search = Search(model, self._capacity, self.archives, documents, passage_tokens)

    @cached_property
    def _grammars(self) -> Grammars:
        """With no chat template, only `logprobs` needs them."""
        ends = self._model.template.stops if self.can_chat else self._runtime.end_tokens
        return Grammars(self._runtime.vocabulary, self._runtime.vocab_size, ends)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.own_name, *self.names):
            served = ", ".join(self.names)
            raise ApiError(f"the model {name} is not served here, only {served}", "model", 404, "model_not_found")

    def completion(self, request: CompletionRequest) -> list[Job]:
        self._check(request)
        choices = len(request.prompt) * request.n
        if choices > schema.MOST_CHOICES:
            raise ApiError(f"a request can have at most {schema.MOST_CHOICES} choices, over all its prompts", "prompt")
        jobs = []
        for given in request.prompt:
            prompt = Prompt(self._model.encoder, [self._ids(given)])
            length = self._capacity.length(prompt, "prompt")
            most = self._capacity.max_new_tokens(length, request.max_tokens or COMPLETION_TOKENS)
            replies = [
                self._model.continuation(
                    self._sampler(request, index, self._runtime.end_tokens),
                    most,
                    request.stop,
                    self._logprobs(request, most * choices),
                )
                for index in range(request.n)
            ]
            jobs += _chained(prompt, replies, self._capacity.state_bytes(prompt, length + most))
        return self._with_drafters(jobs)

    def chat(self, request: ChatRequest, owner: Owner = ANYONE) -> list[Job]:
        """The states and the archive that it leaves behind belong to `owner`."""
        self._check_chat(request)
        model, options = self._model, options_of(request)
        calling, grammar = self._constraints.calling(request), self._constraints.format(request)
        with blaming("messages"):
            request, attached = self.uploads.read(request, owner)
            prompt = prompt_of(model, messages_of(request), options, self._capacity)
            length = self._capacity.length(prompt, "messages")
            found = self._search.find(request, attached, prompt, length, owner)
        if branch := found.branch:
            self._store.longest(prompt, branch.replaces)  # it may have to resume earlier, and so need more tokens
            length += len(branch.ids) - branch.replaces
        usual = model.max_tokens(CHAT_TOKENS, options)
        if request.likeliest is not None:
            usual = min(usual, CHAT_TOKENS)
        most = self._capacity.max_new_tokens(length, request.max_completion_tokens or request.max_tokens or usual)
        replies = [
            model.reply(
                prompt.ending,
                options,
                self._sampler(request, index, model.template.stops),
                most,
                grammar and grammar.fork(),
                calling and calling.fork(),
                self._logprobs(request, most * request.n),
            )
            for index in range(request.n)
        ]
        nbytes = self._capacity.state_bytes(prompt, length + most) * (2 if branch else 1)
        return self._with_drafters(_chained(prompt, replies, nbytes, found=found, owner=owner))

    def count(self, request: ChatRequest) -> int:
        """The tokens of its prompt."""
        self._check_chat(request)
        with blaming("messages"):
            request, _ = self.uploads.read(request, Owner())  # which claims nothing
            return self._markup(self._model.render(messages_of(request), options_of(request))).count()

    def drop_abandoned(self) -> None:
        """Drops the archives and files that only deleted responses need."""
        self.uploads.drop_abandoned()
        if self.archives:
            self.archives.drop_abandoned()

    def expected_tokens(self, job: Job) -> tuple[int, int]:
        """Those of its prompt, and how many of them are cached. That can change before it runs."""
        key, sequence = self._store.longest(job.prompt, job.pending)
        return len(sequence), key.tokens if key else 0

    def ids_of_markup(self, text: str) -> list[int]:
        """For a completion of a text in which the names of special tokens stand for those."""
        ids, first = self._model.encode(text), self._model.encoder.first_tokens
        return ids if ids[: len(first)] == first else first + ids

    def _check(self, request: Generation) -> None:
        self.require_model(request.model)
        if max(request.logit_bias, default=0) >= (size := self._runtime.vocab_size):
            raise ApiError(f"logit_bias names a token past the model's last, {size - 1}", "logit_bias")

    def _check_chat(self, request: ChatRequest) -> None:
        self._check(request)
        try:
            self._model.require_chat()
        except UnsupportedError as error:
            raise ApiError(f"{error}, or use /v1/completions", "model") from None

    def _markup(self, text: str) -> Prompt:
        return Prompt.of_markup(self._model.encoder, text)

    def _ids(self, given: str | list[int]) -> Sequence[int]:
        encoder, size = self._model.encoder, self._runtime.vocab_size
        ids: Sequence[int]
        if isinstance(given, str):
            text = Prompt(encoder, [given])
            self._capacity.require_fit(text, "prompt", besides=len(encoder.first_tokens))
            ids = array("q", encoder.first_tokens) + text.segment(0)
        else:
            ids = given
        if not ids or max(ids) >= size:
            raise ApiError(f"a prompt needs at least one token, and the ids end at {size - 1}", "prompt")
        return ids

    def _with_drafters(self, jobs: list[Job]) -> list[Job]:
        last_tokens = cache(lambda prompt: prompt.last_tokens(WINDOW))  # the choices of a request share a prompt
        for job in jobs if self.drafts else ():
            before = last_tokens(job.prompt)
            if job.branch:
                before = before[: -job.branch.replaces] + array("q", job.branch.ids[-WINDOW:])
            job.drafter = self._model.drafter(job.reply, before)
        return jobs

    def _sampler(self, request: Generation, index: int, ends: list[int]) -> Sampler:
        """Each choice has a seed of its own, so its neighbours in a batch make no difference."""
        given = {name: getattr(request, name) for name in request.model_fields_set.intersection(CHAT_OPTIONS)}
        if "top_k" in given:
            given["top_k"] = max(0, request.top_k)
        defaults = self._runtime.generation_defaults
        options = chat_options(defaults, given) | {"suppress_tokens": defaults.get("suppress_tokens")}
        seed = secrets.randbits(64) if (given_seed := options.get("seed")) is None else given_seed + index
        return Sampler({}, options | {"seed": seed, "eos_token_id": ends}, request.logit_bias)

    def _logprobs(self, request: Generation, tokens: int) -> Logprobs | None:
        """`tokens` is the most that all the choices of the request can have."""
        if request.likeliest is None:
            return None
        if tokens > schema.MOST_LOGPROBS:
            limit = f"with logprobs a request can have at most {schema.MOST_LOGPROBS:,} tokens, over all its choices"
            raise ApiError(f"max_tokens is too large: {limit}", "max_tokens")
        return Logprobs(request.likeliest, self._grammars.spelling)


def _chained(prompt: Prompt, replies: list[Reply], nbytes: int, **rest: Any) -> list[Job]:
    first = Job(prompt, replies[0], nbytes, **rest)
    return [first, *(Job(prompt, reply, nbytes, follows=first, **rest) for reply in replies[1:])]
