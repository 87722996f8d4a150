"""Decides whether a question needs passages, finds them, and writes them into the message that the model is shown."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tieredkv.archive import words
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import ASSISTANT, TOOL, USER, Passage, cited
from tieredkv.archive.recall import is_long, question_of, recall

MOST_TOKENS = 320  # of passages for one answer
SHORT_RUN = 3  # turns of calls that a message can take and still be the subject of the next
_ORIGINS = {USER: "I wrote earlier", ASSISTANT: "You wrote earlier", TOOL: "A tool returned earlier"}
_SPEAKER = re.compile(r"(?:^|\] )[A-Z]\w*(?: \w+)?: \S", re.MULTILINE)


class Question(NamedTuple):
    message: str  # the user's last
    tool_result: str | None = None  # the last message of the prompt, if a tool wrote it
    steps: int = 0  # the assistant's turns of calls since `message`


class Retrieval(NamedTuple):
    passages: list[Passage] | None  # best first, or None if there was no search
    shown: str | None  # takes the place of the prompt's last message, if anything was added to it

    def cited(self, answer: str) -> list[Passage]:
        """The passages on which a finished answer rests, best first. With none, the answer is not supported."""
        told = set(words.words_of(answer)) - words.STOP_WORDS
        return [passage for passage in self.passages or [] if told.intersection(words.words_of(passage.text))]


def retrieve(
    question: Question,
    archive: Archive | None,
    exact_tokens: int,
    count_tokens: Callable[[str], int],
    notes: Sequence[str] = (),
) -> Retrieval:
    """`archive` holds what came before the last message. It is None where the memory still holds all of that exactly.

    `notes` are shown with the question, whether or not there are passages.
    """
    asked, passages = question_of(question.message), None
    # A task in general words matches passages by chance, and each step of a long run would pay to read them.
    if archive and question.steps > SHORT_RUN and not words.asks_or_names(asked):
        passages = []
    elif archive:
        passages = recall(archive, question.message, tokens_for(exact_tokens), count_tokens, question.tool_result)
    if not (passages or notes):
        return Retrieval(passages, None)
    # After a document or a tool's result the question comes again: passages put before those might not outlast them.
    before = question.tool_result
    if before is None and is_long(question.message):
        before = question.message
    shown = quoted(passages or [], notes, asked) + asked
    return Retrieval(passages, shown if before is None else f"{before}\n\n{shown}")


def tokens_for(exact_tokens: int) -> int:
    """The allowance for passages. They must not push each other out of a small memory."""
    return min(MOST_TOKENS, exact_tokens // 2)


def quoted(passages: Sequence[Passage], notes: Sequence[str] = (), question: str = "") -> str:
    """What comes before `question`. It is plain text, and must be tokenised as such."""
    blocks = [_origin(passage) + passage.text.strip() for passage in reversed(passages)]
    # Without a label a small model often leaves the passages aside. After a transcript it takes one for a speaker.
    is_labelled = passages and not _SPEAKER.search(passages[0].text) and words.told_and_asked(question)[1]
    label = "Question: " if is_labelled else ""
    return "".join(block + "\n\n" for block in [*blocks, *notes]) + label


def heading(source: str, page: int | None = None, section: str | None = None) -> str:
    """How the model is told where a text comes from."""
    return f"[From {cited(source, page, section)}]\n"


def _origin(passage: Passage) -> str:
    if passage.speaker:
        return f"[{_ORIGINS[passage.speaker]}]\n"
    return heading(passage.source, passage.page, passage.section)
