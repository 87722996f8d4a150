"""From logits to what the user is shown: thoughts, text up to a stop string, and calls of tools."""

import secrets
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from io import StringIO
from typing import NamedTuple, Self

from tieredkv.session.calls import ToolCall, ToolOptions, begun_call, next_call, parsed_calls
from tieredkv.session.logprobs import Chosen, Logprobs
from tieredkv.session.sampling import Grammar, Logits, Sampler
from tieredkv.session.thinking import Splitter, Thought, start_of_unfinished
from tieredkv.session.tokenizer import Decoder

Output = Thought | Chosen | str | ToolCall

# A model can be asked to use these where its template knows no thoughts. A call between them is only considered.
THINK, END_OF_THINKING = "<think>", "</think>"
MOST_FALSE_STARTS = 4  # of calls, in what is still held at the end. Each reads all of it again, while others wait
MOST_BLANKS = 4  # characters before an answer that a grammar will hold, or a small model can write them for ever
_FIRST_STAND_IN = 0xD800  # no decoded text holds a surrogate


class Stops(NamedTuple):
    """Stop strings. They may name special tokens, which have no text to be matched against."""

    tokens: dict[int, str]  # each is a stop string by itself
    strings: dict[str, str]  # as they are matched, and as they were given
    stand_ins: dict[int, str]  # for each token that is part of a stop string, the character that it is matched as

    @classmethod
    def of(cls, given: Sequence[str], specials: Mapping[int, str]) -> Self:
        """A model may also spell the name of a token in plain text, so the strings are matched as given too."""
        named = {token: name for token, name in specials.items() if any(name in stop for stop in given)}
        stand_ins, rewritten = {}, list(given)
        for number, token in enumerate(sorted(named, key=lambda token: -len(named[token]))):
            stand_ins[token] = chr(_FIRST_STAND_IN + number)
            rewritten = [stop.replace(named[token], stand_ins[token]) for stop in rewritten]
        tokens = {token: name for token, name in named.items() if name in given}
        return cls(tokens, dict(zip([*given, *rewritten], [*given, *given], strict=True)), stand_ins)


@dataclass
class Prelude:
    """The tokens before an answer, which no grammar holds: thoughts, and the choice between a call and a format."""

    splitter: Splitter
    markers: Mapping[int, str]  # the special tokens of the markup around thoughts
    closer: Sequence[int]  # the tokens that end a thought
    budget: int | None  # for thoughts, in tokens
    spell: Callable[[int], str]
    precedes_grammar: bool
    precedes_call: bool
    _due: deque[int] = field(default_factory=deque)  # the rest of a closer that is written for the model

    def draw(self, sampler: Sampler, logits: Logits, thought_tokens: int) -> int | None:
        """None if this token is the answer's first, and must be left to the grammar."""
        if self._due:
            return self._due.popleft()
        token = sampler.draw(logits)
        if not self.splitter.is_thinking:
            return token if not self.precedes_grammar or self._is_markup(token) else None
        is_spent = self.budget is not None and thought_tokens >= self.budget
        if is_spent or (self.precedes_grammar and token in sampler.end_tokens):
            token, *rest = self.closer
            self._due += rest
        return token

    def _is_markup(self, token: int) -> bool:
        splitter, spelled = self.splitter, self.spell(token)
        if not (lead := (splitter.held + spelled).lstrip()):
            return bool(spelled) and len(splitter.held) < MOST_BLANKS
        if self.precedes_call and splitter.has_thought:
            return False
        return any(each.startswith(lead) or lead.startswith(each) for each in splitter.awaited)


@dataclass
class Reply:
    """What the model writes in one turn, a token at a time."""

    sampler: Sampler
    decoder: Decoder
    max_tokens: int
    stops: Stops = Stops({}, {}, {})
    _: KW_ONLY
    grammar: Grammar | None = None
    calling: ToolOptions | None = None
    prelude: Prelude | None = None  # until the answer itself begins
    drops_space: bool = False  # one that opens the answer belongs to the markup
    logprobs: Logprobs | None = None

    def __post_init__(self) -> None:
        self.ids = array("q")
        self.thought_tokens = 0  # among those
        self.finish_reason: str | None = None if self.max_tokens else "length"
        self.stop_string: str | None = None  # that ended it
        self._answer, self._thoughts = StringIO(newline=""), StringIO(newline="")
        self._held = ""  # may yet turn out to be a stop string or a call
        self._released = 0  # characters that have left `_held` as text
        self._sent = ""  # just enough of those to tell whether it is between THINK and its end
        self._unseen = dict.fromkeys(map(ord, self.stops.stand_ins.values()))
        self._calls: list[ToolCall] = []
        self._in_call, self._false_starts = False, 0
        if self.calling and self.calling.is_forced:
            self._in_call, self.grammar = True, self.calling.grammar

    @property
    def text(self) -> str:
        """The answer so far, without thoughts and calls."""
        return self._answer.getvalue()

    @property
    def thoughts(self) -> str:
        return self._thoughts.getvalue()

    def advance(self, logits: Logits) -> list[Output]:
        """Samples the next token, and returns what can now be shown."""
        token = self._draw(logits)
        self.sampler.keep(token)
        self.ids.append(token)
        is_thought = bool(self.prelude and self.prelude.splitter.is_thinking)
        if self.logprobs and not self._calls and not is_thought:
            self.logprobs.note(logits, token, self._released + len(self._held))
        if not is_thought and token in self.stops.tokens:
            self.stop_string = self.stops.tokens[token]
        is_end = token in self.sampler.end_tokens or self.stop_string is not None
        is_full = len(self.ids) >= self.max_tokens

        outputs: list[Output] = []
        if thought := self._take(token, is_end, is_full):
            self._thoughts.write(thought)
            outputs.append(Thought(thought))
        if is_end or (self.grammar and self.grammar.is_complete):
            ready = self._ready("stop")
        else:
            ready = self._ready("length" if is_full else None)
        if self.logprobs:
            outputs += self.logprobs.before(self._released)
        return outputs + ready

    def _draw(self, logits: Logits) -> int:
        if self.prelude:
            if (token := self.prelude.draw(self.sampler, logits, self.thought_tokens)) is not None:
                return token
            self._begin_answer(self.prelude.splitter.held)
        return self.sampler.draw(logits, self.grammar)

    def _take(self, token: int, is_end: bool, is_full: bool) -> str:
        """Adds the token's text to what is held, and returns the part of it that is thought."""
        text, thought = "", ""
        if is_end:
            self.decoder.reset()
        else:
            text = self._text_of(token)
        if self.prelude:
            splitter, was_thinking = self.prelude.splitter, self.prelude.splitter.is_thinking
            thought, said = splitter.push(text, is_last=is_end or is_full)
            self.thought_tokens += was_thinking or splitter.is_thinking
            if self.logprobs and text and not (said or splitter.held.strip()):
                self.logprobs.clear()
            if said:
                self._begin_answer(said)
        else:
            self._held += text
            if self.grammar and not is_end:
                self.grammar.take(token)
        if not (self.prelude or self._in_call or (self.calling and token in self.calling.markers)):
            self._held += self.stops.stand_ins.get(token, "")
        return thought

    def _ready(self, ending: str | None) -> list[str | ToolCall]:
        """The text and the calls that need not be held any longer. `ending` is why the reply ends here, if it does."""
        ready: list[str | ToolCall] = []
        while not (self.finish_reason or self.prelude):
            was_in_call = self._in_call
            ready += self._completed_calls(ending) if was_in_call else self._text(ending)
            if self._in_call == was_in_call:
                break
        self.finish_reason = self.finish_reason or ending
        if self.finish_reason == "stop" and self._calls:
            self.finish_reason = "tool_calls"
        if self.finish_reason:
            self.grammar = self.calling = None  # they can be large, and other choices may go on for long
        return [each for each in ready if each]

    def _begin_answer(self, said: str) -> None:
        """What was `said` before a grammar takes over stays only if it fits."""
        self.prelude, calling = None, self.calling
        if self._in_call:
            said = ""
        elif calling and said.lstrip().startswith(tuple(calling.syntax.starts(list(calling.names)))):
            self.grammar = None
        elif self.grammar:
            self.calling, said = None, said.lstrip() if self.grammar.take_text(said.lstrip()) else ""
        self._held += said

    def _text_of(self, token: int) -> str:
        markers = [self.prelude.markers] if self.prelude else []
        if self.calling and not (self.prelude and self.prelude.splitter.is_thinking):
            markers += [self.calling.markers, self.calling.inner_markers if self._in_call else {}]
        text = self.decoder.push(token) + next((each[token] for each in markers if token in each), "")
        if text and self.drops_space:
            text, self.drops_space = text.removeprefix(" "), False
        return text

    def _text(self, ending: str | None) -> Iterator[str]:
        triggers = self.calling.syntax.triggers if self.calling and not _is_thinking(self._sent + self._held) else ()
        signs = [*self.stops.strings, *triggers]
        found = [(at, sign) for sign in signs if (at := self._held.find(sign)) >= 0]
        at, sign = min(found, default=(len(self._held) if ending else start_of_unfinished(self._held, signs), None))
        yield self._release(at)
        if sign in self.stops.strings:
            self._held, self.finish_reason, self.stop_string = "", "stop", self.stops.strings[sign]
        elif sign and self.calling:
            self._in_call, grammar = True, self.calling.grammar
            if grammar and grammar.take_text(self._held if self.calling.syntax.is_bare else self._held[len(sign) :]):
                self.grammar = grammar

    def _release(self, characters: int) -> str:
        self._released += characters
        text, self._held = self._held[:characters].translate(self._unseen), self._held[characters:]
        sent = self._sent + text
        self._sent = THINK * _is_thinking(sent) + sent[1 - len(END_OF_THINKING) :]
        self._answer.write(text)
        return text

    def _completed_calls(self, ending: str | None) -> Iterator[str | ToolCall]:
        """What looked like a first call, and is none, is text. After a call, anything but another ends the answer."""
        assert self.calling
        is_broken = False
        if self.calling.syntax.parse and not self.grammar and not self._calls:  # which needs all of the text
            if not ending:
                return
            if calls := parsed_calls(self._held, self.calling, ending == "length"):
                yield from (self._call(*each) for each in calls[: 1 if self.calling.at_most_one else None])
                return
        try:
            while not self.finish_reason and (found := next_call(self._held, self.calling)):
                name, arguments, self._held = found
                yield self._call(name, arguments)
                self.finish_reason = "stop" if self.calling.at_most_one else None
        except ValueError:
            is_broken = True
        is_certain = bool(self.grammar) and not self._calls  # a grammar allows nothing but a call
        if self.finish_reason or not (ending or (is_broken and not is_certain)):
            return
        is_cut_short = is_certain or (ending == "length" and not is_broken)
        if is_cut_short and (begun := begun_call(self._held, self.calling, is_certain)):
            yield self._call(*begun)
        elif self._calls:
            self.finish_reason = "stop" if is_broken else ending
        elif not is_certain:
            self._in_call, self._false_starts = False, self._false_starts + bool(ending)
            if self._false_starts == MOST_FALSE_STARTS:
                self.calling = None
            yield self._release(1)

    def _call(self, name: str, arguments: str) -> ToolCall:
        # Mistral's template wants an id of just nine letters or digits.
        self._calls.append(ToolCall(len(self._calls), secrets.token_hex(5)[:9], name, arguments))
        return self._calls[-1]


def _is_thinking(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_OF_THINKING)
