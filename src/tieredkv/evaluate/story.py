"""The whole-story measure: how likely reference answers are, to questions that come only after a text has been read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from tieredkv.checked import parsed
from tieredkv.errors import InputError
from tieredkv.evaluate import asking
from tieredkv.evaluate.reader import Model, Reader
from tieredkv.runtimes.base import Runtime
from tieredkv.session.tokenizer import Encoder

ANSWER_TOKENS = 200  # of each answer are scored
_MESSAGE = "\U000f0001"  # stands for the user's message in a chat template

Words = Annotated[str, msgspec.Meta(pattern=r"\S")]


@dataclass(frozen=True)
class Reference:
    question: Words
    answer: Words

    def __post_init__(self) -> None:
        (self.question + self.answer).encode()  # JSON can spell half a surrogate pair, which no tokenizer takes


@dataclass(frozen=True)
class Question:
    question: list[int]  # tokens, up to the start of the answer
    answer: list[int]


@dataclass(frozen=True)
class Story:
    opening: list[int]  # of the prompt
    text: list[int]
    ending: list[int]  # a blank line
    questions: list[Question]

    @property
    def ids(self) -> list[int]:
        """All that comes before a question."""
        return self.opening + self.text + self.ending

    @property
    def room(self) -> int:
        """The tokens that a full cache must hold."""
        return len(self.ids) + max(len(each.question + each.answer) for each in self.questions)

    def without_text(self) -> "Story":
        return replace(self, text=[])


def parse_references(text: str, name: str) -> list[Reference]:
    """`text` is the JSON of the file `name`."""
    try:
        if references := parsed(list[Reference], text):
            return references
        cause = "the list is empty"
    except ValueError as error:
        cause = str(error)
    raise InputError(f'{name} must be JSON of the form [{{"question": "...", "answer": "..."}}, ...]: {cause}')


def prepare(runtime: Runtime, text: str, references: Sequence[Reference], length: int) -> Story:
    """The first `length` tokens of `text`, or fewer if the questions would pass the trained length.

    For a chat model, the text and a question are one message of the user.
    """
    encoder = Encoder(runtime.vocabulary)

    def tokens(part: str, markup: bool = False) -> list[int]:
        return [token for ids in encoder.push(part, markup) for token in ids] + encoder.finish()

    if runtime.has_chat_template:
        before, _, after = runtime.render_chat([{"role": "user", "content": _MESSAGE}], None).partition(_MESSAGE)
        opening, label, space = tokens(before, markup=True), "", ""
    else:
        opening, label, after, space = encoder.first_tokens, "Question: ", "\nAnswer:", " "
    ids, ending = tokens(text)[:length], tokens("\n\n")
    questions = [
        Question(
            tokens(label + each.question.strip()) + tokens(after, markup=True),
            tokens(space + each.answer.strip())[:ANSWER_TOKENS],
        )
        for each in references
    ]
    story = Story(opening, [], ending, questions)
    if story.room >= runtime.trained_length:
        raise InputError(
            f"a question and its answer take {story.room:,} tokens, which leaves no room for the text in the "
            f"trained length of {runtime.trained_length:,}"
        )
    return replace(story, text=ids[: runtime.trained_length - story.room])


def measure(model: Model, story: Story, spec: str | None) -> tuple[list[float], int]:
    """Each answer's cross-entropy, and the bytes of the cache. `spec` None is the model's ordinary cache."""
    reader = Reader(model, spec, story.room)
    reader.prefill(story.ids)
    return asking.losses(reader, story.questions), reader.nbytes


def share(loss: float, without_text: float, full: float) -> float | None:
    """How much of the full cache's gain over no text a memory keeps. None if there is no such gain."""
    return (without_text - loss) / (without_text - full) if full < without_text else None
