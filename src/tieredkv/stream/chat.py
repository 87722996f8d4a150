"""A conversation on a stream, framed by the model's chat template."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Self

from tieredkv.errors import InputError
from tieredkv.stream.stream import Stream
from tieredkv.stream.template import BREAK, MARK, USER, Template

SPEAKER_NOTE, SYSTEM_NOTE = "speaker", "system"  # where a state file keeps them
PARAGRAPH = "\n\n"


class Chat:
    """Writes the template's markup between the messages, which stay plain text and can be of any length.

    `speaker` is whose turn is open: "user", "assistant", "ready" if the user's is open and still empty, or "" before
    the first. With the `system` message that the stream began with, it is all the state there is.
    """

    def __init__(self, stream: Stream, speaker: str = "", system: str | None = None) -> None:
        self.stream = stream
        self.speaker = speaker
        self._template = Template(stream.model, stream.tokenizer, system)

    def fork(self) -> Self:
        twin = copy(self)
        twin.stream = self.stream.fork()
        return twin

    def instruct(self, instructions: str | None) -> None:
        """Open with a pinned system message or, if the template has none, with a pinned start of the first message.

        With None it pins the template's own opening, which often holds a default system message.
        """
        self._template = template = Template(self.stream.model, self.stream.tokenizer, instructions)
        self.stream.feed(template.before_first.split(BREAK), pin=True, markup=True)
        if instructions and not template.system:
            self.stream.feed(instructions + PARAGRAPH, pin=True)
        self.speaker = "ready"

    def say(self, text: str | Iterable[str]) -> None:
        """Add to the user's message, which begins here unless it is open."""
        if self.speaker in ("", "assistant"):
            self.stream.feed(self._rest_of_turn() if self.speaker else self._template.before_first, markup=True)
        self.speaker = "user"
        self.stream.feed(text)

    def add(self, text: str | Iterable[str]) -> None:
        """As `say`, in a paragraph of its own."""
        if self.speaker == "user":
            self.stream.feed(PARAGRAPH)
        self.say(text)

    def ask(self, message: str) -> None:
        """Add the last paragraph of the user's message, as the template would write it. Many trim it."""
        self.add(self._as_written(message))

    def end_message(self) -> None:
        """Hand the turn to the assistant."""
        self.stream.feed(self._template.before_answer, markup=True)
        self.speaker = "assistant"

    def read_answer(self, answer: str) -> None:
        """End the user's message, and read `answer` as the template writes a past turn."""
        between = self._template.frames(USER, {"role": "assistant", "content": answer.replace(MARK, "")}, USER)[1]
        self.stream.feed(between.split(BREAK), markup=True)
        self.speaker = "ready"

    def generate(self, max_new_tokens: int, **options: Any) -> Iterator[str]:
        """Go on with the open turn. The assistant may end its own; the user's stays open for a question."""
        stops = self._template.stops
        if self.speaker == "user":
            return self.stream.generate(max_new_tokens, suppress_tokens=[*self._template.specials, *stops], **options)
        if self.answered or self.speaker == "ready":
            raise InputError("the last answer is complete, so there is nothing to continue: give a prompt or a file")
        return self.stream.generate(max_new_tokens, eos_token_id=stops, **options)

    @property
    def answered(self) -> bool:
        """Whether the assistant has ended its turn."""
        return self.speaker == "assistant" and self.stream.last_token in self._template.stops

    def _as_written(self, text: str) -> str:
        template = self._template
        before, after = template.before_first, template.before_answer
        written = template.render([*template.system, USER | {"content": text}])
        is_framed_alike = written.startswith(before) and written.endswith(after)
        return written.removeprefix(before).removesuffix(after).replace(BREAK, "") if is_framed_alike else text

    def _rest_of_turn(self) -> str:
        """The markup up to the next user message, less the end token if the model wrote it."""
        after = self._template.after_answer
        written = self.stream.tokenizer.convert_ids_to_tokens(self.stream.last_token) if self.answered else None
        return after.lstrip().removeprefix(written) if written and after.lstrip().startswith(written) else after
