"""Chooses the passages that a model is shown before it answers."""

from collections.abc import Callable
from itertools import islice

from tieredkv.archive import words
from tieredkv.archive.archive import Archive
from tieredkv.archive.excerpt import lone_statement
from tieredkv.archive.passage import TOOL, USER, Passage
from tieredkv.archive.ranking import Hit, adds_nothing, rank
from tieredkv.archive.words import Term

LONGEST_QUESTION = 1000  # characters. A longer message holds a text as well as a question
MOST_EMBEDDED = 16_000  # characters that can arrive at once and still be embedded, which is slow
NEAR = 0.5  # of the best score, below which a passage only distracts
RIVAL = 0.75  # the same, beside a sentence that answers by itself
EARLIER = 0.6  # what the words of the turn before count for in a follow-up
_LOOK_BACK = 32  # passages


def is_long(message: str) -> bool:
    return len(message) > LONGEST_QUESTION


def question_of(message: str) -> str:
    """The message, or of a long one a paragraph that asks, at its end or its start. Failing that, its end."""
    if not is_long(message):
        return message
    end, start = message.rstrip()[-LONGEST_QUESTION:], message.lstrip()[:LONGEST_QUESTION]
    cut, *last = end.split("\n\n")
    first, is_whole, _ = start.partition("\n\n")
    for paragraph in [*last[:-3:-1], *[first] * bool(is_whole)]:
        if words.told_and_asked(paragraph)[1]:
            return paragraph
    return last[-1] if last else cut.partition(" ")[2] or cut


def recall(
    archive: Archive, message: str, most_tokens: int, count_tokens: Callable[[str], int], tool_result: str | None = None
) -> list[Passage]:
    """The passages that bear on `message`, best first, with neighbours joined. The best is given whatever it costs.

    The archive holds all but the last message of the prompt, which is `tool_result` if there is one, else `message`.
    """
    question = question_of(message)
    terms, asked = words.terms(question), frozenset(words.words_of(question))
    earlier: list[Term] = []
    if words.follows_up(question):
        subject, earlier = _subject(archive)
        question = f"{subject} {question}"
    elif words.points_back(question):
        earlier = [term._replace(is_bonus=True) for term in _subject(archive)[1] if term.is_name]
    terms = list({term.words.casefold(): term for term in [*earlier, *terms]}.values())
    last, speaker = (message, USER) if tool_result is None else (tool_result, TOOL)
    if is_long(last):  # its own text may be more than the memory holds
        archive = archive.fork()
        archive.add_message(last, speaker, embed=len(last) <= MOST_EMBEDDED)
    hits = [hit for hit in rank(archive, question, terms) if hit.is_relevant and not adds_nothing(hit.passage, asked)]
    if hits and (lone := lone_statement(_with_neighbours(archive, hits[0].position), question, terms)):
        rivals = [hit for hit in hits[1:] if hit.score >= RIVAL * hits[0].score and not hit.is_context]
        hits = [hits[0]._replace(passage=lone), *(hit for hit in rivals if lone.text.strip() not in hit.passage.text)]
    chosen: list[Hit] = []
    for hit in hits:
        cost = count_tokens(hit.passage.text)
        if not chosen or (hit.score >= NEAR * hits[0].score and cost <= most_tokens):
            chosen.append(hit)
            most_tokens -= cost
    return _joined(chosen)


def _subject(archive: Archive) -> tuple[str, list[Term]]:
    """The last message that stands by itself, and its terms with the names in the answers since."""
    terms: list[Term] = []
    for passage in islice(archive.newest(), _LOOK_BACK):
        if not passage.speaker:
            break
        found = words.terms(passage.text)
        terms += found if passage.speaker == USER else [term for term in found if term.is_name][:4]
        if passage.speaker == USER and not words.follows_up(passage.text):
            return passage.text, [term._replace(share=EARLIER * term.share) for term in terms[-words.MOST_TERMS :]]
    return "", []


def _with_neighbours(archive: Archive, position: int) -> Passage:
    near = range(max(position - 1, 0), min(position + 2, archive.count))
    return _joined([Hit(at, archive.passage(at), 0, True) for at in sorted(near, key=lambda at: at != position)])[0]


def _can_join(first: Passage, second: Passage) -> bool:
    return first.leads_to(second) and (first.page, first.section) == (second.page, second.section)


def _joined(hits: list[Hit]) -> list[Passage]:
    runs: list[tuple[int, Passage]] = []  # with the best rank in each
    for place, hit in sorted(enumerate(hits), key=lambda item: item[1].position):
        if runs and _can_join(runs[-1][1], hit.passage):
            best, run = runs[-1]
            runs[-1] = min(best, place), run._replace(text=run.text + hit.passage.text)
        else:
            runs.append((place, hit.passage))
    return [passage for _, passage in sorted(runs, key=lambda run: run[0])]
