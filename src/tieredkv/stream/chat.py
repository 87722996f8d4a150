"""A conversation on a stream, framed by the model's chat template."""

from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import TemplateError

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.stream.sampling import token_list
from tieredkv.stream.stream import Stream

# The template is rendered around these marks, so a message never passes through it and can be of any length.
_MARK = "\ue000message\ue001"
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": _MARK} for role in ("system", "user", "assistant"))


class Chat:
    """Writes the template's markup between the messages, which stay plain text.

    `speaker` is whose turn is open: "user", "assistant", or "" before the first. It is all the state there is.
    """

    def __init__(self, stream: Stream, speaker: str = "") -> None:
        self.stream = stream
        self.speaker = speaker
        try:
            self._before_first, self._before_answer = self._frames(_USER)
            self._after_answer = self._frames(_USER, _ASSISTANT, _USER)[2]
        except TemplateError as error:
            raise UnsupportedError(f"the model's chat template cannot be used: {error}") from None

        tokenizer = stream.tokenizer
        self._specials = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        # Not every generation config lists the token that ends a turn.
        closers = [index for index, name in self._specials.items() if self._after_answer.lstrip().startswith(name)]
        configured = token_list(stream.model.generation_config.eos_token_id) + token_list(tokenizer.eos_token_id)
        self._stops = sorted({*closers, *configured})

    def instruct(self, instructions: str) -> None:
        """Open with a pinned system message or, if the template has none, with a pinned start of the first message."""
        try:
            before, after, _ = self._frames(_SYSTEM, _USER)
        except TemplateError:
            before, after = self._before_first, "\n\n"
        self.stream.feed(before, pin=True, markup=True)
        self.stream.feed(instructions, pin=True)
        self.stream.feed(after, pin=True, markup=True)
        self.speaker = "user"

    def say(self, text: str | Iterable[str]) -> None:
        """Add to the user's message, which begins here unless it is open."""
        if self.speaker != "user":
            self.stream.feed(self._rest_of_turn() if self.speaker else self._before_first, markup=True)
            self.speaker = "user"
        self.stream.feed(text)

    def end_message(self) -> None:
        """Hand the turn to the assistant."""
        self.stream.feed(self._before_answer, markup=True)
        self.speaker = "assistant"

    def generate(self, max_new_tokens: int, **options: Any) -> Iterator[str]:
        """Go on with the open turn. The assistant may end its own; the user's stays open for a question."""
        if self.speaker == "user":
            return self.stream.generate(max_new_tokens, suppress_tokens=[*self._specials, *self._stops], **options)
        if self.answered:
            raise InputError("the last answer is complete, so there is nothing to continue: give a prompt or a file")
        return self.stream.generate(max_new_tokens, eos_token_id=self._stops, **options)

    @property
    def answered(self) -> bool:
        """Whether the assistant has ended its turn."""
        return self.speaker == "assistant" and self.stream.last_token in self._stops

    def _rest_of_turn(self) -> str:
        """The markup up to the next user message, less the end token if the model wrote it."""
        written = self.stream.tokenizer.convert_ids_to_tokens(self.stream.last_token) if self.answered else None
        if written and self._after_answer.lstrip().startswith(written):
            return self._after_answer.lstrip().removeprefix(written)
        return self._after_answer

    def _frames(self, *messages: dict[str, str]) -> list[str]:
        """What the template writes before, between and after the messages."""
        text = self.stream.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
        frames = text.split(_MARK)
        if len(frames) != len(messages) + 1:
            raise TemplateError("it does not write each message once")
        return frames
