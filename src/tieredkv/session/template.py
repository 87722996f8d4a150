"""A model's chat template, rendered so that the name of a special token inside a message stays text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.runtimes.base import Message, Runtime
from tieredkv.session.thinking import KNOWN, Thinking

# A lone surrogate, which no valid text holds. It cuts the name of a special token, and is dropped in tokenising.
BREAK = "\ud800"
# The tags that we write around a tool's result. Unlike those in a client's text, they may be reserved tokens.
RESULT_TAGS = f"<{BREAK * 2}tool_response>", f"<{BREAK * 2}/tool_response>"
# Stands in for a message, to find where the template puts it.
MARK, OTHER_MARK = "\ue000message\ue001", "\ue000other\ue001"
SYSTEM, USER, ASSISTANT = ({"role": role, "content": MARK} for role in ("system", "user", "assistant"))
_TOOL = {"role": "tool", "content": MARK, "name": "a", "tool_call_id": "123456789"}
# Some templates delete these words in turn, which can join the parts of a name. A thought's closer is left whole.
_SWITCH = re.compile(r"/no_think|(?<!<)/think|/think(?!>)")
# A template is a program, and can fail like one.
_FAILURES = (TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_FAILURES_OF_SIZE = (MemoryError, RecursionError)


class Template:
    """Finds out what the template writes by rendering samples. Raises UnsupportedError if it cannot frame a chat."""

    def __init__(self, runtime: Runtime) -> None:
        if not runtime.has_chat_template:
            raise UnsupportedError(f"{runtime.name} has no chat template: choose an instruction-tuned model")
        self._runtime, self.specials = runtime, runtime.special_tokens
        self._reserve(self.specials)
        try:
            self.before_first, self.before_answer = self.frames(USER)
            self.after_answer = self.frames(USER, ASSISTANT, USER)[2]
        except InputError as error:
            raise UnsupportedError(f"the model's chat template cannot be used: {error.__cause__ or error}") from None
        self.thinking = self._thinking()
        self.markers = self._markers()
        self._reserve(self.specials | self.markers)

        # Not every generation config lists the token that ends a turn.
        closers = [index for index, name in self.reserved.items() if self.after_answer.lstrip().startswith(name)]
        self.thought_markers = self.thinking.markers(self.specials) if self.thinking else {}
        self.stops = sorted({*closers, *runtime.end_tokens} - self.thought_markers.keys())

    @cached_property
    def has_system(self) -> bool:
        """Whether it takes a system message, and leaves it at the start as the turns go by."""
        try:
            text = self.render([SYSTEM | {"content": OTHER_MARK}, USER, ASSISTANT, USER])
        except InputError:
            return False
        return text.count(OTHER_MARK) == 1 and OTHER_MARK in text.partition(MARK)[0]

    @cached_property
    def spaces_an_answer(self) -> bool:
        """Whether it writes a space before a past answer, which it leaves to the model in a new one."""
        return self.frames(USER, ASSISTANT, USER)[1] == self.before_answer + " "

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None = None, /, **variables: Any) -> str:
        """Up to where the assistant answers. Every reserved token that it spells without a BREAK is the template's."""
        messages, tools = self.escape(messages), self.escape(tools) or None
        try:
            return self._runtime.render_chat(messages, tools, **self.escape(variables))
        except _FAILURES + _FAILURES_OF_SIZE as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from error

    def frames(self, *messages: Message) -> list[str]:
        """What the template writes before, between and after the messages that are a MARK."""
        return split_at_marks(self.render(messages), messages)

    def as_written(self, message: str) -> str:
        """A user's message as the template writes it. Many trim it."""
        written = self.render([USER | {"content": message}])
        if not (written.startswith(self.before_first) and written.endswith(self.before_answer)):
            return message
        return written.removeprefix(self.before_first).removesuffix(self.before_answer).replace(BREAK, "")

    def escape(self, value: Any) -> Any:
        """Puts a BREAK into every name of a reserved token, in a string or in the strings of a JSON value."""
        if isinstance(value, str):
            if "think" in value and self._names.search(_SWITCH.sub("", _SWITCH.sub("", value))):
                value = _SWITCH.sub(rf"\g<0>{BREAK}", value)
            if self._names.search(value):
                value = self._name_starts.sub(rf"\g<0>{BREAK}", value)
            for tag in RESULT_TAGS:
                value = value.replace(tag, tag.replace(BREAK, ""))
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return [self.escape(each) for each in value] if isinstance(value, list | tuple) else value

    def _reserve(self, tokens: dict[int, str]) -> None:
        """Only the template may write these."""
        self.reserved = tokens
        names = "|".join(map(re.escape, tokens.values())) or "(?!)"
        self._names, self._name_starts = re.compile(names), re.compile(f"(?={names}).", re.DOTALL)

    def _thinking(self) -> Thinking | None:
        """The markup that the template writes or speaks of, or else the one that the vocabulary has a token for."""
        thought = {"reasoning_content": OTHER_MARK, "thinking": OTHER_MARK}
        samples = [self.before_first, self.before_answer]
        for messages, switch in (([USER], True), ([USER], False), ([USER, ASSISTANT | thought], True)):
            with suppress(InputError):
                samples.append(self.render(messages, enable_thinking=switch, thinking=switch))
        written = (each for each in KNOWN if any(each.opener in text or each.closer in text for text in samples))
        in_vocabulary = (each for each in KNOWN if self._runtime.vocabulary.token_to_id(each.closer) is not None)
        return next(chain(written, in_vocabulary), None)

    def _markers(self) -> dict[int, str]:
        """The added tokens that it writes around messages, but that the vocabulary does not flag as special.

        Those of thoughts are left out, since templates look for them in a past answer.
        """
        written = ""
        for messages in ([USER, ASSISTANT, USER], [SYSTEM, USER], [USER, ASSISTANT, _TOOL]):
            with suppress(InputError):
                written += self.render(messages)
        thoughts = "".join([*self.thinking.starts, self.thinking.closer]) if self.thinking else ""
        added = self._runtime.vocabulary.get_added_tokens_decoder()
        names = {index: token.content for index, token in added.items() if not token.special}
        return {
            index: name
            for index, name in names.items()
            if name in written and name not in thoughts and len(name.strip()) > 2 and not name.strip().isalnum()
        }


def split_at_marks(text: str, messages: Sequence[Message]) -> list[str]:
    """The parts of `text`, a rendering of `messages`, around those that are a MARK."""
    frames = text.split(MARK)
    if len(frames) != 1 + sum(MARK in message["content"] for message in messages):
        raise InputError("it does not write each message once")
    return frames
