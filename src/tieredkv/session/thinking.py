"""Telling a model's thoughts from its answer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Thought(NamedTuple):
    text: str


@dataclass(frozen=True)
class Thinking:
    """The markup around thoughts."""

    opener: str
    closer: str
    asides: tuple[str, ...] = ()  # these open a thought too
    headers: tuple[str, ...] = ()  # these come between a thought and the answer
    padding: str = ""  # around the closer, where models are trained with it

    @property
    def cut(self) -> str:
        """What to write in the model's place to end a thought. Without the padding it can lose its way."""
        return self.padding + self.closer + 2 * self.padding

    @property
    def starts(self) -> tuple[str, ...]:
        return self.opener, *self.asides, *self.headers

    def skip(self, prompt: str, if_needed: bool = False) -> str:
        """An empty thought, to write after a `prompt` that ends where a reply begins.

        With `if_needed`, only where no answer can come without it: a model may have this markup and never think.
        """
        splitter = Splitter(self, prompt)
        if splitter.has_thought or (if_needed and not (splitter.is_thinking or self.headers)):
            return ""
        return "".join([self.opener * (not splitter.is_thinking), self.cut, *self.headers[:1]])

    def markers(self, specials: Mapping[int, str]) -> dict[int, str]:
        """The special tokens in it, which would decode to nothing."""
        markup = "".join([*self.starts, self.closer])
        return {token: name for token, name in specials.items() if name in markup}


_NOT_BLANK = re.compile(r"\S")
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
KNOWN = (
    Thinking("<think>", "</think>", padding="\n"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking(  # gpt-oss
        f"{_CHANNEL}analysis{_MESSAGE}",
        "<|end|><|start|>assistant",
        asides=(f"{_CHANNEL}commentary{_MESSAGE}",),
        headers=(
            *(f"{_CHANNEL}final{kind}{_MESSAGE}" for kind in ("", " <|constrain|>json", " <|constrain|>JSON")),
            f"{_CHANNEL}commentary ",
            f"{_CHANNEL}analysis ",
        ),
    ),
)


def switches(effort: str | None) -> dict[str, Any]:
    """The variables by which templates switch thinking. Each template reads its own and ignores the rest."""
    if effort is None:
        return {}
    is_on, level = effort != "none", {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    given = {"enable_thinking": is_on, "thinking": is_on, "reasoning_effort": level}
    return given if is_on else given | {"thinking_budget": 0}


def without_thoughts(answer: str) -> str:
    """Strips the thoughts from the start of a whole answer, in any known markup."""
    known = next((each for each in KNOWN if answer.lstrip().startswith(each.opener)), None)
    return Splitter(known).push(answer, is_last=True)[1] if known else answer


class Splitter:
    """Takes a reply piece by piece until its answer begins. Only thoughts that open a reply count as such."""

    def __init__(self, thinking: Thinking | None, prompt: str = "", awaited: Iterable[str] = ()) -> None:
        """A `prompt` can end within a thought, or after one. Text is also held while it may be one of `awaited`."""
        self._thinking = thinking
        self.is_thinking = bool(thinking and prompt.rstrip().endswith(thinking.opener))
        self.has_thought = bool(thinking and "".join(prompt.split()).endswith(thinking.opener + thinking.closer))
        self.awaited = (*(thinking.starts if thinking else ()), *awaited)
        self.is_answering, self.held, self._is_blank = False, "", True

    def push(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """What is now known to be thought, and what to be answer. Neither has the blanks around the markup."""
        text, at, thoughts = self.held + text, 0, []
        while not self.is_answering:
            if self.is_thinking:
                thought, at = self._thought(text, at, is_last)
                thoughts.append(thought)
            if self.is_thinking or (after := self._skip_markup(text, at, is_last)) is None:
                self.held = text[at:]
                return "".join(thoughts), ""
            at = after
        self.held = ""
        return "".join(thoughts), text[at:]

    def _thought(self, text: str, at: int, is_last: bool) -> tuple[str, int]:
        """The part of the open thought that is certain, and where the rest of `text` begins."""
        assert self._thinking
        closer = self._thinking.closer
        if (end := text.find(closer, at)) >= 0:
            body, at = text[at:end], end + len(closer)
            self.is_thinking, self.has_thought = False, True
        else:
            body = text[at:]
            if not is_last:
                body = body[: start_of_unfinished(body, [closer])].rstrip()
            at += len(body)
        body = body.strip() if self._is_blank else body.rstrip()
        self._is_blank = self._is_blank and not body
        return body, at

    def _skip_markup(self, text: str, at: int, is_last: bool) -> int | None:
        """Where the next thought or the answer begins, or None while it is too early to tell which."""
        lead = match.start() if (match := _NOT_BLANK.search(text, at)) else len(text)
        if self._thinking:
            for start in self._thinking.starts:
                if text.startswith(start, lead):
                    self.is_thinking = start not in self._thinking.headers
                    return lead + len(start)
        if not is_last and any(len(each) > len(text) - lead and each.startswith(text[lead:]) for each in self.awaited):
            return None
        self.is_answering = True
        return lead if self.has_thought else at


def start_of_unfinished(text: str, signs: Sequence[str]) -> int:
    """Where the longest end of `text` starts that begins one of `signs`."""
    starts = range(max(0, len(text) - max(map(len, signs), default=0)), len(text))
    return next((at for at in starts if any(sign.startswith(text[at:]) for sign in signs)), len(text))
