"""A loaded model as a turn sees it: how its prompts are written, how much of them is pinned, and how it replies."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

from tieredkv.archive.archive import Archive
from tieredkv.errors import SpecError, UnsupportedError
from tieredkv.memory.cache import Cache
from tieredkv.runtimes.base import Message, Runtime
from tieredkv.session.calls import ToolOptions
from tieredkv.session.drafts import UNCOMPILED_COST, Drafter, PassCosts, TimedCosts
from tieredkv.session.logprobs import Logprobs
from tieredkv.session.messages import Roles, fit_tools
from tieredkv.session.reply import Prelude, Reply, Stops
from tieredkv.session.sampling import Grammar, Sampler
from tieredkv.session.template import BREAK, MARK, USER, Template
from tieredkv.session.thinking import Splitter, switches
from tieredkv.session.tokenizer import Decoder, Encoder
from tieredkv.session.tools import ToolSyntax

LONG_REPLY = 8192  # tokens. Thoughts, or a call that writes a file, often take more than a whole answer
ENDING = 256  # characters of a prompt that tell whether it opens or closes a thought


@dataclass(frozen=True)
class ChatOptions:
    """What the user asks of a turn, beside its messages and its sampling."""

    tools: Sequence[Any] = ()
    effort: str | None = None  # of thinking: "none", a level, or None for the template's default
    thinking_budget: int | None = None  # in tokens
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    prefill: str = ""  # the start of the answer, which the model continues
    forces_a_call: bool = False
    stop: Sequence[str] = ()  # the model's own stop strings apply if there are none


class ChatModel:
    """It holds no conversation, and any thread may use it. Without a chat template it can only continue text."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._template: Template | UnsupportedError
        try:
            self._template = Template(runtime)
        except UnsupportedError as error:
            self._template = error
        self.encoder = Encoder(runtime.vocabulary, self.template.markers if self.can_chat else ())
        self.specials = runtime.special_tokens
        self._timed_costs = TimedCosts()

    @property
    def can_chat(self) -> bool:
        return isinstance(self._template, Template)

    @property
    def thinks(self) -> bool:
        return self.can_chat and self.template.thinking is not None

    @property
    def template(self) -> Template:
        return self.require_chat()

    def require_chat(self) -> Template:
        """Raises UnsupportedError, with the reason, unless the model has a template that can be used."""
        if isinstance(self._template, UnsupportedError):
            raise UnsupportedError(str(self._template))
        return self._template

    @cached_property
    def syntax(self) -> ToolSyntax:
        return ToolSyntax.of(self.template, self.runtime.call_parser)

    def encode(self, markup: str) -> list[int]:
        """The tokens of a text in which the names of special tokens stand for those."""
        return list(chain.from_iterable(self._windows(markup.split(BREAK), markup=True)))

    def count_tokens(self, text: str) -> int:
        return sum(map(len, self._windows([text], markup=False)))

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The prompt for a conversation, up to where the model takes over."""
        template, tools = self.template, options.tools
        messages = self._with_default_messages(messages)
        if tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages):
            messages, tools = fit_tools(self.syntax, messages, tools)
        variables = switches(options.effort if template.thinking else None) | dict(options.variables)
        text = template.render(self._roles.fit(messages), tools, **variables)
        if options.prefill:
            skipped = template.thinking.skip(text[-ENDING:], if_needed=True) if template.thinking else ""
            return text + skipped + " " * template.spaces_an_answer + template.escape(options.prefill)
        if options.forces_a_call and not template.thinking:  # a model that thinks begins its call after its thoughts
            return text + self.syntax.opener
        return text

    def opening(self, instructions: Sequence[Message], options: ChatOptions) -> str:
        """All that comes before the user's first message: what there is to pin."""
        return self.render([*instructions, USER], replace(options, prefill="")).rpartition(MARK)[0]

    def max_tokens(self, usual: int, options: ChatOptions) -> int:
        """The length of a reply for which the user gave none."""
        if stated := self.runtime.generation_defaults.get("max_new_tokens"):
            return stated
        return LONG_REPLY if self.will_think(options) or options.tools else usual

    def will_think(self, options: ChatOptions) -> bool:
        return self.thinks and options.effort != "none"

    def continuation(
        self, sampler: Sampler, max_tokens: int, stop: Sequence[str] = (), logprobs: Logprobs | None = None
    ) -> Reply:
        """A reply that goes on with a plain text."""
        return Reply(sampler, Decoder(self.runtime.vocabulary), max_tokens, self._stops(stop), logprobs=logprobs)

    def reply(
        self,
        prompt: str,
        options: ChatOptions,
        sampler: Sampler,
        max_tokens: int,
        grammar: Grammar | None = None,
        calling: ToolOptions | None = None,
        logprobs: Logprobs | None = None,
    ) -> Reply:
        """The assistant's reply to what `render` gave, of which `prompt` need only be the end."""
        return Reply(
            sampler,
            Decoder(self.runtime.vocabulary),
            max_tokens,
            self._stops(options.stop),
            grammar=grammar,
            calling=calling,
            prelude=self._prelude(prompt, options, grammar is not None, calling),
            drops_space=self._opens_with_a_space and not options.prefill,
            logprobs=logprobs,
        )

    def drafter(self, reply: Reply, text: Iterable[int], archive: Archive | None = None) -> Drafter:
        """For a reply that follows `text`. A pass's length affects rounding, so a repeatable reply is not timed."""
        known = (token for token in text if token < self.runtime.vocab_size)
        quotes = partial(self._quotes, archive) if archive else None
        estimate = PassCosts(UNCOMPILED_COST if self.runtime.compiles else 0)
        return Drafter(known, estimate if reply.sampler.is_repeatable else self._timed_costs, quotes)

    def _quotes(self, archive: Archive, ids: Sequence[int]) -> list[int]:
        if not (text := archive.around(self.runtime.vocabulary.decode(list(ids)))):
            return []
        tokens = chain.from_iterable(self._windows([text], markup=False))
        return [token for token in tokens if token < self.runtime.vocab_size]

    def _stops(self, given: Sequence[str]) -> Stops:
        strings = given or self.runtime.generation_defaults.get("stop_strings") or ()
        return Stops.of([strings] if isinstance(strings, str) else strings, self.specials)

    def _prelude(
        self, prompt: str, options: ChatOptions, has_format: bool, calling: ToolOptions | None
    ) -> Prelude | None:
        thinking, is_forced = self.template.thinking, options.forces_a_call
        call_starts = self.syntax.starts(list(calling.names)) if calling and has_format and not is_forced else []
        if options.prefill or not (thinking or call_starts):
            return None
        return Prelude(
            Splitter(thinking, prompt[-ENDING:], call_starts),
            self.template.thought_markers,
            closer=self.encode(thinking.cut) if thinking else [],
            # Some templates have no switch, so a thought is also closed as soon as it opens.
            budget=0 if options.effort == "none" else options.thinking_budget,
            spell=self._spell,
            precedes_grammar=is_forced or has_format,
            precedes_call=is_forced,
        )

    def _spell(self, token: int) -> str:
        return self.specials.get(token) or Decoder(self.runtime.vocabulary).push(token)

    def _with_default_messages(self, messages: Sequence[Message]) -> list[Message]:
        """The publisher's system message gives way to the user's own, and its sample turns follow either."""
        own = [each for each in messages[:1] if each["role"] == "system"]
        system = [each for each in self.runtime.default_messages if each["role"] == "system"]
        samples = [each for each in self.runtime.default_messages if each["role"] != "system"]
        return [*(own or system), *samples, *messages[len(own) :]]

    @cached_property
    def _roles(self) -> Roles:
        return Roles.of(self.template)

    @cached_property
    def _opens_with_a_space(self) -> bool:
        """Whether a space before an answer is no part of it: the template writes one, or it only marks a word."""
        second_word = self.encode("a b")[len(self.encode("a")) :]
        return self.runtime.vocabulary.decode(second_word) == "b" or self.template.spaces_an_answer

    def _windows(self, pieces: Sequence[str], markup: bool) -> Iterator[list[int]]:
        encoder = copy(self.encoder)
        for piece in pieces:
            yield from encoder.push(piece, markup)
        yield encoder.finish()


def pinnable(empty: Cache, tokens: int) -> int:
    """How many of the `tokens` of an opening to pin in a cache that has read nothing.

    All of them if they fit. Otherwise half of what would, which leaves the other half to the conversation.
    """

    def is_too_many(count: int) -> bool:
        try:
            empty.emptied().pin(count)
        except SpecError:
            return True
        return False

    if not is_too_many(tokens):
        return tokens
    return bisect_left(range(1, tokens), True, key=is_too_many) // 2
