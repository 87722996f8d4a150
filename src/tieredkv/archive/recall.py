"""Chooses the passages that a model is shown before it answers."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, takewhile
from typing import NamedTuple

from tieredkv.archive import query, words
from tieredkv.archive.index import Index
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, TOOL, USER, Passage
from tieredkv.archive.query import Term
from tieredkv.archive.ranking import SURE, Hit, rank
from tieredkv.archive.units import Selection

NEAR = 0.3  # of the best score, below which a passage only distracts
BETWEEN = 0.5  # the same for one that has no word of the question, and only stands near those that do
RERANKED_SCALE = 0.5  # of both, since the reranker about doubles the best score
DROP = 0.6  # of the score before it, below which a passage ends the list
WHOLE = 0.95  # of the best score, from which the unit around a passage is shown
WEAK, STRONG = 0.35, 0.7  # shares of the question that a passage has
UNRELATED, RELATED = -8.0, -2.0  # logits of the reranker
MARGIN = 6.0  # logits below a sure passage, within which another may still answer
EARLIER = 0.6  # what the words of the turn before count for in a follow-up
_LOOK_BACK = 32  # passages
_BRIDGES = 8  # names from which a second search is made


class Recalled(NamedTuple):
    passages: list[Passage]  # best first, with neighbours joined
    hits: list[Hit]  # from which they were made


def recall(
    index: Index, question: str, most_tokens: int, count_tokens: Callable[[str], int], recent: Iterable[Passage] = ()
) -> Recalled:
    """`recent` has the messages before the question, the last first."""
    asked, terms = _with_subject(question, recent)
    hits = _of_turn(index, question)
    if not hits:
        # In an agent's loop the archive has the question itself.
        hits = [hit for hit in rank(index, asked, terms) if not hit.passage.speaker or hit.passage.text != question]
        if not _bear_on(hits, question, terms):
            return Recalled([], [])
        hits = [hit._replace(score=hit.score / hits[0].score) for hit in hits]
        hits = _corrections_first(index, _without_rivals(hits, question))
        hits[1:1] = _answer_to(index, hits[0], question) + _second_hop(index, asked, terms, hits)
    scale = 1 if hits[0].logit is None else RERANKED_SCALE
    hits = [hit for hit in hits if hit.score >= scale * (NEAR if hit.terms or hit.logit is not None else BETWEEN)]
    selection = Selection(index, asked, most_tokens, count_tokens)
    for hit in hits:
        selection.add(hit.position, with_unit=hit.score >= WHOLE and hit.passage.speaker in ("", USER))
    return Recalled(selection.passages(), hits)


def _bear_on(hits: list[Hit], question: str, terms: list[Term]) -> bool:
    """Whether any is to the point. A remark or a task matches by chance more easily than a question, so needs more."""
    if not hits or not hits[0].score:
        return False
    coverage = max((hit.coverage for hit in hits[:8] if hit.terms), default=0)
    has_name = any(term.is_name and term.words.isalpha() for term in hits[0].terms)
    logit = max((hit.logit for hit in hits if hit.logit is not None), default=None)
    if not query.asks(question):
        needed = {term for term in terms if not term.is_bonus}
        has_most = any(len(hit.terms & needed) > STRONG * len(needed) for hit in hits[:8])  # without its neighbours
        return has_most or (has_name and coverage >= WEAK) or (logit is not None and logit > RELATED)
    has_several = sum(not term.is_bonus for term in hits[0].terms) > 1
    if logit is None:
        return coverage >= WEAK or has_name or (has_several and coverage >= WEAK / 2)
    return logit > UNRELATED or coverage >= STRONG or ((has_name or has_several) and coverage >= WEAK)


def _without_rivals(hits: list[Hit], question: str) -> list[Hit]:
    """Cut where the scores drop, or where one passage surely answers. The rest would only mislead a small model.

    What people tell of themselves changes, and is told in many ways, so no one passage is enough there. Nor is
    it for a list.
    """
    best = hits[0]
    if best.passage.speaker not in ("", TOOL) or query.speaker_meant(question) or query.asks_for_several(question):
        return hits
    count = next((at for at in range(1, len(hits)) if hits[at].score < DROP * hits[at - 1].score), len(hits))
    kept = [hit for hit in hits[:count] if not _is_sure(best) or _logit(hit) > _logit(best) - MARGIN]
    return [hit for hit in hits if hit in kept or (hit.passage.speaker and not best.passage.speaker)]


def _is_sure(hit: Hit) -> bool:
    return _logit(hit) >= SURE


def _logit(hit: Hit) -> float:
    return -math.inf if hit.logit is None else hit.logit


def _corrections_first(index: Index, hits: list[Hit]) -> list[Hit]:
    """If the best is a message of the user, later ones that say as much on the subject come before it."""
    best = hits[0]
    if best.passage.speaker != USER:
        return hits
    subject = {term for term in best.terms if not term.is_bonus}
    later = [hit for hit in hits if hit.passage.speaker == USER and hit.position > best.position]
    later = [hit for hit in later if subject and hit.terms >= subject and words.told_and_asked(hit.passage.text)[0]]
    following = next((at for at in _after(index, best.position) if index.passage(at).speaker == USER), None)
    if following is not None and query.takes_back(index.passage(following).text):
        later.append(best._replace(position=following, passage=index.passage(following)))
    newest = sorted({hit.position: hit._replace(score=1) for hit in later}.values(), key=lambda hit: -hit.position)[:3]
    return newest + [hit for hit in hits if all(hit.position != each.position for each in newest)]


def _answer_to(index: Index, best: Hit, question: str) -> list[Hit]:
    """The start of the answer to the best, if that is a message and the question is about what the model said."""
    if best.passage.speaker != USER or query.speaker_meant(question) != ASSISTANT:
        return []
    following = (best._replace(position=at, passage=index.passage(at)) for at in _after(index, best.position)[:3])
    return list(takewhile(lambda hit: hit.passage.speaker == ASSISTANT, following))


def _after(index: Index, position: int) -> range:
    return range(position + 1, min(position + _LOOK_BACK, index.count))


def _second_hop(index: Index, question: str, terms: list[Term], hits: list[Hit]) -> list[Hit]:
    """The passages that have a name from the best one, and the words of the question that it lacks."""
    best, asked = hits[0], words.stems(question)
    needed = {term for term in terms if not term.is_bonus}
    lacking = needed - best.terms
    names = [term for term in query.terms(best.passage.text) if term.is_name and not term.words.isdigit()]
    names = [term for term in names if not words.stems(term.words) <= asked][:_BRIDGES]
    if not names or _is_sure(best) or any(hit.terms >= needed for hit in hits):
        return []
    found = rank(index, question, [*sorted(lacking), *names], count=_BRIDGES, by_meaning=False)
    linked = [hit for hit in found if hit.terms >= lacking and hit.terms.intersection(names)]
    return [hit._replace(score=NEAR, terms=hit.terms & needed, coverage=best.coverage) for hit in linked[:2]]


def _of_turn(index: Index, question: str) -> list[Hit]:
    """The message that a question names by its place in the conversation, such as "my first question"."""
    if not (named := query.turn_named(question)):
        return []
    number, speaker = named
    positions = index.of_source(CONVERSATION)
    said = ((at, index.passage(at)) for at in (positions if number > 0 else reversed(positions)))
    messages = groupby((each for each in said if each[1].speaker == speaker), lambda each: each[1].turn)
    for _, message in islice(messages, abs(number) - 1, None):
        return [Hit(at, passage, 1, frozenset(), 1) for at, passage in sorted(message)]
    return []


def _with_subject(question: str, recent: Iterable[Passage]) -> tuple[str, list[Term]]:
    """The question and its terms, with what it borrows from the turn before."""
    earlier: list[Term] = []
    own, messages = query.terms(question), takewhile(lambda each: each.speaker, islice(recent, _LOOK_BACK))
    if query.follows_up(question):
        subject, earlier = _subject(messages)
        question = f"{subject} {question}".strip()
    elif query.points_back(question):
        earlier = [term._replace(is_bonus=True) for term in _subject(messages)[1] if term.is_name]
    return question, query.unique([*earlier, *own])


def _subject(messages: Iterator[Passage]) -> tuple[str, list[Term]]:
    """The last message that stands by itself, and its terms with the names in the answers since."""
    terms: list[Term] = []
    for passage in messages:
        found = query.terms(passage.text)
        terms += found if passage.speaker == USER else [term for term in found if term.is_name][:4]
        if passage.speaker == USER and not query.follows_up(passage.text):
            return passage.text, [term._replace(share=EARLIER * term.share) for term in query.unique(terms)]
    return "", []
