"""The passages that bear on a question, best first."""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from tieredkv.archive import semantic, words
from tieredkv.archive.archive import Archive
from tieredkv.archive.matching import Matches
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, USER, Passage
from tieredkv.archive.segment import told_and_echoed
from tieredkv.archive.words import Term

# Shares of a full match. Under WEAK a passage is beside the point, and over STRONG the reranker cannot make it so.
WEAK, STRONG = 0.35, 0.6
UNRELATED = -7.0  # the reranker's logit, midway between questions about a text and questions about something else
LOGIT = 0.04  # what one counts for, where the best match of words counts 1
ASKING = 0.7  # a message that also asks is more likely to repeat a subject than to tell of it
OWN = 2.5  # what the user told counts this much more in a question about the user
ECHO = 1.5  # an earlier answer must match this much better than anything that was told
_BY_WORDS, _BY_MEANING = 8, 4  # passages that the reranker reads
_CANDIDATES, _MOST_SEEN, _OF_AN_ANSWER = 24, 2000, 3  # passages


class Hit(NamedTuple):
    position: int
    passage: Passage
    score: float  # 1 for the best match of words
    is_relevant: bool  # enough to rest an answer on
    is_context: bool = False  # it matches only through its neighbours


def search(archive: Archive, query: str, limit: int) -> list[Passage]:
    """Every word counts here, however weak the match, and a query of common words alone is taken as a phrase."""
    terms = words.terms(query) or [Term(" ".join(words.words_of(query)[: words.MOST_TERMS]))]
    return [hit.passage for hit in rank(archive, query, terms, limit) if not hit.is_context][:limit]


def rank(archive: Archive, question: str, terms: Sequence[Term], count: int = 0) -> list[Hit]:
    """What was told comes before the questions and answers that echo it, however many those are."""
    archive.close()
    if not terms or not archive.count:
        return []
    matches, asked = Matches(archive, terms), frozenset(words.words_of(question))
    scores = dict(islice(_told(matches, asked, matches.likely()), 3 * count + _CANDIDATES))
    if words.is_about_the_user(question):
        messages = set(archive.of_source(CONVERSATION))
        likely = (at for at in islice(matches.likely(), _MOST_SEEN) if at in messages)
        own = islice(_told(matches, asked, likely), _CANDIDATES)
        scores |= {
            at: OWN * score for at, score in own if _is_relevant(matches, at, score) and _is_own(matches, at, asked)
        }
    best = max(scores.values(), default=0)
    hits = [
        Hit(at, matches.passage(at), score / best, _is_relevant(matches, at, score), not matches.has_a_term(at))
        for at, score in sorted(scores.items(), key=lambda item: (-round(item[1], 6), item[0]))
    ]
    if semantic.suits(question):
        hits = _reranked(archive, question, hits, best / matches.whole)
    bar = ECHO * best if any(hit.is_relevant for hit in hits) else 0
    if words.asks_for_an_answer(question):
        asked = frozenset()  # its question may well be this one over again
        if hits and hits[0].is_relevant:
            hits[1:1] = [
                Hit(at, matches.passage(at), hits[0].score, True) for at in _answer_to(matches, hits[0].position)
            ]
    echoes = _echoes(matches, asked, max(bar, STRONG * matches.whole), count)
    return hits + [echo for echo in echoes if all(echo.position != hit.position for hit in hits)]


def _told(matches: Matches, asked: frozenset[str], likely: Iterator[int]) -> Iterator[tuple[int, float]]:
    seen = set()
    for position in islice(likely, _MOST_SEEN):
        passage, score = matches.passage(position), matches.score(position)
        if not score or (key := (passage.source, passage.text)) in seen:
            continue
        seen.add(key)
        if passage.speaker == USER and (words.told_and_asked(passage.text)[1] or adds_nothing(passage, asked)):
            score *= ASKING
        if told_and_echoed(passage)[0].strip():
            yield position, score


def _is_own(matches: Matches, position: int, asked: frozenset[str]) -> bool:
    return matches.passage(position).speaker == USER and not adds_nothing(matches.passage(position), asked)


def _is_relevant(matches: Matches, position: int, score: float) -> bool:
    if matches.lacks_a_name:
        return score >= (WEAK + STRONG) / 2 * matches.whole
    return score >= WEAK * matches.whole or matches.has_a_name(position)


def _reranked(archive: Archive, question: str, hits: list[Hit], strength: float) -> list[Hit]:
    """`strength` is the share of a full match that a score of 1 stands for."""
    judged, known = hits[:_BY_WORDS], {hit.position: hit for hit in hits}
    positions, vectors = archive.index.vectors()
    if (similarities := semantic.similarities(question, vectors)) is not None:
        for position in positions[np.argsort(-similarities, kind="stable")[:_BY_MEANING]].tolist():
            hit = known.get(position) or Hit(position, archive.passage(position), 0, False)
            judged += [hit] * all(hit.passage.text != other.passage.text for other in judged)
    logits = semantic.relevance(question, [told_and_echoed(hit.passage)[0] for hit in judged])
    if logits is None:
        return hits
    # A passage may answer only together with its neighbour, so one good passage vouches for the other matches.
    is_related, better = logits.max() > UNRELATED, []
    for hit, logit in zip(judged, logits.tolist(), strict=True):
        is_relevant = logit > UNRELATED or (hit.is_relevant and (is_related or hit.score * strength >= STRONG))
        if hit.score or is_relevant:
            score = hit.score + LOGIT * max(logit - UNRELATED, 0)
            better.append(hit._replace(score=score, is_relevant=is_relevant))
    rest = [hit._replace(is_relevant=hit.is_relevant and is_related) for hit in hits if hit not in judged]
    return sorted(better + rest, key=lambda hit: -hit.score)


def _echoes(matches: Matches, asked: frozenset[str], bar: float, count: int) -> list[Hit]:
    """Only the oldest that reaches `bar` is relevant: later ones were most likely drawn from it."""
    scores = list(islice(matches.echoes(), _MOST_SEEN))
    reaching = sorted(position for position, score in scores if score >= bar)
    first = next((at for at in reaching if not adds_nothing(_question_of(matches, at), asked)), None)
    shown = [] if first is None else [first, *_answer_to(matches, first)]
    hits = [Hit(at, matches.passage(at), 1, True) for at in shown]
    rest = (at for at, _ in scores if at not in shown and not matches.has_a_term(at))
    return hits + [Hit(at, matches.passage(at), 0, False) for at in islice(rest, count)]


def _answer_to(matches: Matches, position: int) -> list[int]:
    """The start of it, if the passage is the user's."""
    following = range(position + 1, min(position + 1 + _OF_AN_ANSWER, matches.count))
    is_asked = matches.passage(position).speaker == USER
    return list(takewhile(lambda at: is_asked and matches.passage(at).speaker == ASSISTANT, following))


def _question_of(matches: Matches, position: int) -> Passage:
    while position and matches.passage(position).speaker == ASSISTANT:
        position -= 1
    return matches.passage(position)


def adds_nothing(message: Passage, asked: frozenset[str]) -> bool:
    """Whether it is the question over again, whose answer is no evidence."""
    return message.speaker == USER and set(words.words_of(message.text)) - words.STOP_WORDS <= asked
