"""Decides whether a question needs passages, finds them, and writes them into the message that the model is shown."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from tieredkv.archive import outline, query, whole, words
from tieredkv.archive.archive import MOST_EMBEDDED, Archive
from tieredkv.archive.index import Index
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, INSTRUCTIONS, TOOL, USER, Passage, cited
from tieredkv.archive.recall import recall
from tieredkv.errors import InputError
from tieredkv.session.support import Evidence

MOST_TOKENS = 1300  # of passages for one answer, by default
_FOR_A_FACT = re.compile(
    r"(?:\w+ )?(?:who|when|where|which|how (?:many|much|long|old|often|far|big|large|heavy)|"
    r"what(?:'s| is| was) (?:the|my|our)|what (?!is|are|was|were|do|did|ha[sdp]|can|should|would|if|about|chang)\w+)"
    r"\b[^?\n]*\?\s*$",
    re.IGNORECASE,
)
_FIELD = re.compile(r'"(?P<name>[\w -]{1,60})": ?(?P<value>"[^"\\]{1,120}"|[\w.+-]+(?=\s*[,}]))')
_RECENT = 32  # passages

# Gives the passages on which a finished answer rests, or None if its question called for no source.
Check = Callable[[str], list[Passage] | None]


class Question(NamedTuple):
    message: str  # the user's last
    tool_result: str | None = None  # the last message of the prompt, if a tool wrote it
    recent: Sequence[Passage] | None = None  # the messages before it, the last first. By default those of the archive
    given: Sequence[str] | None = None  # the sources that came with this conversation, if the archive has others too


@dataclass(frozen=True)
class Retrieval:
    passages: list[Passage] | None = None  # best first, or None if there was no search
    shown: str | None = None  # takes the place of the prompt's last message, if anything was added to it
    cited: Check = lambda answer: None
    whole: Sequence[str] = ()  # the sources that the question is about as a whole


def allowance(exact_tokens: int, wanted: int | None = None) -> int:
    """The tokens of passages for one answer. By default they do not push each other out of a small memory."""
    if wanted is not None and (type(wanted) is not int or wanted < 1):
        raise InputError(f"the allowance for passages is a number of tokens, 1 or more, not {wanted!r}")
    return wanted or min(MOST_TOKENS, exact_tokens // 2)


def retrieve(
    question: Question,
    archive: Archive | None,
    most_tokens: int,
    count_tokens: Callable[[str], int],
    notes: Sequence[str] = (),
) -> Retrieval:
    """`archive` holds what came before the last message. It is None where the memory still holds all of that exactly.

    `notes` are shown with the question, whether or not there are passages.
    """
    message, result = question.message, question.tool_result
    asked, sources = query.question_of(message), None
    if archive:
        recent = list(islice(archive.newest(), _RECENT)) if question.recent is None else question.recent
        has_answered = bool(recent) and recent[0].speaker == ASSISTANT
        sources = whole.sources_meant(message, archive.index, has_answered, question.given)
        if sources is None and asked and asked != message and whole.sources_meant(asked, Index(), False) is not None:
            sources = []  # the request follows its text
    if not archive or asked is None or sources is not None or query.is_creative(asked):
        shown = "".join(f"{note}\n\n" for note in notes) + message if notes and result is None else None
        return Retrieval(shown=shown, whole=sources if sources and result is None else ())

    if query.is_long(last := message if result is None else result):  # it may be more than the memory holds
        text, speaker = (message.replace(asked, " " * len(asked)), USER) if result is None else (result, TOOL)
        archive = archive.with_message(text, speaker, embed=len(text) <= MOST_EMBEDDED)
    # Each step of an agent pays for its passages again.
    passages, hits = recall(archive.index, asked, most_tokens // (1 if result is None else 4), count_tokens, recent)
    if not (passages or notes):
        return Retrieval(passages, cited=lambda answer: [] if query.asks(asked) else None)
    shown = quoted(passages, notes, asked) + asked
    # After a document or a tool's result the question comes again: passages put before those might not outlast them.
    if result is not None or query.is_long(message):
        shown = f"{last}\n\n{shown}"
    return Retrieval(passages, shown, Evidence(asked, passages, hits, count_tokens).cited)


def from_memory(question: str, archive: Archive, most_tokens: int, count_tokens: Callable[[str], int]) -> Check:
    """For a question about documents that the memory holds exactly. Its passages are looked for only to cite them."""
    if set(archive.sources) <= {CONVERSATION, INSTRUCTIONS}:
        return Retrieval.cited
    found = cache(partial(retrieve, Question(question), archive.fork(), most_tokens, count_tokens))
    return lambda answer: found().cited(answer)


def quoted(passages: Sequence[Passage], notes: Sequence[str] = (), question: str = "") -> str:
    """What comes before `question`. It is plain text, and must be tokenised as such.

    The best passage of a document is nearest to the question. Messages stand in the order in which they were written,
    so that a correction is seen to come later.
    """
    documents = [_document(each) for each in reversed(passages) if not each.speaker and not _is_header(each)]
    messages = sorted((each for each in passages if each.speaker), key=lambda each: (each.turn, each.speaker != USER))
    lines = [_message(passage, is_later=number > 0) for number, passage in enumerate(messages)]
    told = ["\n".join(lines).rstrip()] if lines else []
    blocks = [*documents, *told] if passages and passages[0].speaker else [*told, *documents]
    if not passages or not query.asks(question):
        return "".join(block + "\n\n" for block in [*blocks, *notes])
    before, after, instruction = _guidance(passages, question)
    return "".join(block + "\n\n" for block in [*before, *blocks, *after, *notes]) + f"{instruction}Question: "


def _guidance(passages: Sequence[Passage], question: str) -> tuple[list[str], list[str], str]:
    """What a small model needs before the passages, after them, and before the question."""
    best = passages[0]
    if best.speaker == TOOL:  # unless it knows the question while it reads, it answers from the newest result
        return [f"Question: {question}"], _field_asked(best, question), ""
    if not _FOR_A_FACT.match(question):
        return [], [], ""
    turns = [passage.turn or 0 for passage in passages if passage.speaker == USER == best.speaker]
    if len(set(turns)) < 2:  # it would follow the right fact with invented ones
        return [], [], "Answer in one sentence, from the text above. "
    if turns[0] > turns[1] and not query.is_long(best.text):  # of two values it would take the first
        return [], [f'The latest on this is: "{best.text.strip()}"'], "Answer in one sentence, by the latest. "
    return [], [], "Answer in one sentence, by the latest of these. "


def _field_asked(record: Passage, question: str) -> list[str]:
    """The one field of a JSON record whose name the question has, and whose value it lacks.

    Far past its trained length a small model copies the wrong field, even from the right record.
    """
    asked = words.stems(question)
    fields = [each for each in _FIELD.finditer(record.text) if words.stems(each["name"]) & asked]
    unknown = [each[0] for each in fields if not words.stems(each["value"]) <= asked]
    return [f"The closest part is: {unknown[0]}"] if len(unknown) == 1 else []


def heading(source: str, page: int | None = None, section: str | None = None) -> str:
    """How the model is told where a text comes from."""
    return f"[From {cited(source, page, section)}]\n"


def _document(passage: Passage) -> str:
    """With its origin, and the headings that it stands under and does not have itself."""
    text, kind = passage.text.strip("\r\n").rstrip(), outline.kind_of(passage.source)
    above = [each for each in passage.headings[-3:] if outline.title(each, kind) not in text]
    return heading(passage.source, passage.page, passage.section) + "\n".join([*above, text])


def _is_header(passage: Passage) -> bool:
    """Whether it is only a table's header, which stands above each of its rows anyway."""
    return outline.is_in_table(passage) and passage.text.rstrip() == passage.headings[-1].rstrip()


def _message(passage: Passage, is_later: bool) -> str:
    if passage.speaker == TOOL:
        return f"[In turn {passage.turn} a tool returned]\n{passage.text.strip()}\n"
    when, who = "Later" if is_later else "Earlier", "I" if passage.speaker == USER else "you"
    return f'{when}, in turn {passage.turn}, {who} wrote: "{passage.text.strip()}"'
