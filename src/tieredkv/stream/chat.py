"""A conversation on a stream, framed by the model's chat template."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Self

from tieredkv.errors import InputError
from tieredkv.stream.stream import Stream
from tieredkv.stream.template import BREAK, MARK, SYSTEM, USER, Template

SPEAKER_NOTE = "speaker"  # where a state file keeps it
PARAGRAPH = "\n\n"


class Chat:
    """Writes the template's markup between the messages, which stay plain text and can be of any length.

    `speaker` is whose turn is open: "user", "assistant", "ready" if the user's is open and still empty, or "" before
    the first. It is all the state there is.
    """

    def __init__(self, stream: Stream, speaker: str = "") -> None:
        self.stream = stream
        self.speaker = speaker
        self._template = Template(stream.model, stream.tokenizer)

    def fork(self) -> Self:
        twin = copy(self)
        twin.stream = self.stream.fork()
        return twin

    def instruct(self, instructions: str | None) -> None:
        """Open with a pinned system message or, if the template has none, with a pinned start of the first message.

        With None it pins the template's own opening, which often holds a default system message.
        """
        template = self._template
        before, after = template.before_first, PARAGRAPH if instructions else ""
        if instructions and template.has_system:
            before, after, _ = template.frames(SYSTEM, USER)
            instructions = self._as_written(SYSTEM, instructions, USER)
        self.stream.feed(before, pin=True, markup=True)
        self.stream.feed(instructions or "", pin=True)
        self.stream.feed(after, pin=True, markup=True)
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
        self.add(self._as_written(USER, message))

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
        if self.speaker in ("user", "ready"):
            self.speaker = "user"
            return self.stream.generate(max_new_tokens, suppress_tokens=[*self._template.specials, *stops], **options)
        if self.answered:
            raise InputError("the last answer is complete, so there is nothing to continue: give a prompt or a file")
        return self.stream.generate(max_new_tokens, eos_token_id=stops, **options)

    @property
    def answered(self) -> bool:
        """Whether the assistant has ended its turn."""
        return self.speaker == "assistant" and self.stream.last_token in self._template.stops

    def _as_written(self, message: dict[str, str], text: str, *later: dict[str, str]) -> str:
        before, after = self._template.render([message, *later]).split(MARK, 1)
        written = self._template.render([message | {"content": text}, *later])
        is_framed_alike = written.startswith(before) and written.endswith(after)
        return written.removeprefix(before).removesuffix(after).replace(BREAK, "") if is_framed_alike else text

    def _rest_of_turn(self) -> str:
        """The markup up to the next user message, less the end token if the model wrote it."""
        after = self._template.after_answer
        written = self.stream.tokenizer.convert_ids_to_tokens(self.stream.last_token) if self.answered else None
        return after.lstrip().removeprefix(written) if written and after.lstrip().startswith(written) else after
