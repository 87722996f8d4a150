"""Ranks passages for a question: by their words, and with the extra `search` also by their meaning.

Each kind of evidence gives a score of about 1 to its best passage, and a passage's scores are added.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tieredkv.archive import outline, query, semantic, words
from tieredkv.archive.archive import Archive
from tieredkv.archive.index import Index
from tieredkv.archive.matching import FADING, REACH, Matches, Scores
from tieredkv.archive.passage import ASSISTANT, USER, Passage
from tieredkv.archive.query import Term

CANDIDATES = 80  # passages
RERANKED = 16  # of the best of those
SIMILAR = 24  # passages that are candidates by their embedding alone
MEANING = 0.7  # what the most similar embedding is worth
LOGITS = 15.0  # of the reranker, that are worth 1
# What a speaker's text counts for, by whom the question is about. The model mostly repeats what it was told.
SPEAKERS = {None: {ASSISTANT: 0.5}, USER: {USER: 1.25, ASSISTANT: 0.5}, ASSISTANT: {ASSISTANT: 1.0}}
NAMED = 1.2  # a passage of a section or a definition that the question names in full
OWN = 2.0  # a passage of a document in the first person, if the question is about the user
REPEAT = 0.25  # an earlier answer to the same question
SAME_MESSAGE = 0.8  # each further passage of one message, against the one before
SURE = 3.0  # the logit of a passage that answers by itself
_FIRST, _BEHIND = 4, 0.7  # passages that the reranker reads first, and the score under which the next may be left
_TURN = 4  # passages within which an answer's question is looked for


class Hit(NamedTuple):
    position: int
    passage: Passage
    score: float  # the best has 1
    terms: frozenset[Term]  # those that it has, in its text or its titles
    coverage: float  # the share of the question, by weight, that it has together with its neighbours
    logit: float | None = None  # the reranker's, if that has read it


def search(archive: Archive, text: str, limit: int) -> list[Passage]:
    """Every word counts here, however weak the match, and a query of common words alone is taken as a phrase."""
    terms = query.terms(text) or [Term(" ".join(words.words_of(text)[: query.MOST_TERMS]))]
    archive.close()
    hits = rank(archive.index, text, terms, max(limit, CANDIDATES))
    return [hit.passage for hit in hits if hit.terms or (hit.logit is not None and hit.logit > -LOGITS / 3)][:limit]


def rank(
    index: Index, question: str, terms: Sequence[Term], count: int = CANDIDATES, by_meaning: bool = True
) -> list[Hit]:
    if not terms or not index.count:
        return []
    # The models know only English, and this at least keeps other alphabets from them.
    by_meaning = by_meaning and semantic.is_wanted() and len(question.encode()) < 1.2 * len(question)
    similar = _similar(index, question) if by_meaning else {}
    best = sorted(similar, key=lambda position: -similar[position])[:SIMILAR]
    is_english = query.is_english(question)
    if not is_english:  # its words are looked up by their starts, and the very form counts more
        terms = [*terms, *(Term(term.words, 0.5, is_bonus=True) for term in terms if words.shared_start(term.spelling))]
    matches = Matches(index, terms, is_english, count, best)
    if not matches.passages:
        return []
    prior = partial(_prior, speaker_meant=query.speaker_meant(question), asked=words.stems(question))
    scores = matches.scores * [*map(prior, matches.passages)]
    scores = scores / (scores.max() or 1) + MEANING * _meanings(matches, similar)
    hits = _hits(matches, scores, count)
    if by_meaning:
        hits = _reranked(question, hits, prior)
    return _without_repeats(hits, index, question)


def _prior(passage: Passage, speaker_meant: str | None, asked: set[str]) -> float:
    """What a passage counts for, by who speaks in it or by its heading."""
    if speaker := passage.speaker or outline.speaker_of(passage.headings):
        return SPEAKERS[speaker_meant].get(speaker, 1)
    if speaker_meant == USER and query.FIRST_PERSON.search(passage.text):  # as in a diary, a mail or a transcript
        return OWN
    title = outline.title_stems(passage.headings[-1], passage.source) if passage.headings else None
    return NAMED if title and title <= asked else 1


def _similar(index: Index, question: str) -> dict[int, float]:
    """For the passages whose embedding is closer to the question's than most, how much: 1 for the closest."""
    positions, vectors = index.embeddings()
    if (cosines := semantic.similarities(question, vectors)) is None:
        return {}
    usual = min(float(np.median(cosines)), float(cosines.max()) - 0.2)
    closest = np.argsort(-cosines, kind="stable")[: 8 * SIMILAR]
    shares = ((cosines[closest] - usual) / (cosines.max() - usual)).clip(min=0)
    return dict(zip(positions[closest].tolist(), shares.tolist(), strict=True))


def _meanings(matches: Matches, similar: dict[int, float]) -> Scores:
    """Skimmed text has no embedding. Its words stand in for one, or text that has one would always win."""
    known = np.array([similar.get(position, 0) for position in matches.positions.tolist()])
    is_skimmed = np.array([passage.skimmed and passage.speaker != ASSISTANT for passage in matches.passages])
    meanings: Scores = np.where(is_skimmed & bool(similar), matches.scores / (matches.scores.max() or 1), known)
    return meanings


def _hits(matches: Matches, scores: Scores, count: int) -> list[Hit]:
    needed = matches.weights * [not term.is_bonus for term in matches.terms]
    needed = needed if needed.any() else matches.weights
    coverages = np.einsum("t,tp->p", needed / needed.sum(), matches.has_nearby)
    hits: list[Hit] = []
    seen, of_message = set(), Counter[tuple[str, int | None]]()
    for at in np.argsort(-scores.round(6), kind="stable").tolist():
        passage, score = matches.passages[at], float(scores[at])
        if not score or len(hits) == count:
            break
        if passage.text.isspace() or (key := (passage.source, passage.headings, passage.text)) in seen:
            continue
        seen.add(key)
        if passage.speaker:
            score *= SAME_MESSAGE ** of_message[passage.speaker, passage.turn]
            of_message[passage.speaker, passage.turn] += 1
        terms = frozenset(term for term, has in zip(matches.terms, matches.has[:, at], strict=True) if has)
        hits.append(Hit(int(matches.positions[at]), passage, score, terms, float(coverages[at])))
    return _sorted(hits)


def _reranked(question: str, hits: list[Hit], prior: Callable[[Passage], float]) -> list[Hit]:
    """A passage gains by how far the reranker puts it above the weaker of those that it has read."""
    texts = [_with_titles(hit.passage) for hit in hits[:RERANKED]]
    logits = semantic.relevance(question, texts[:_FIRST])
    if logits is None:
        return hits
    # Where one is sure and the others are far behind by their words, reading those would take longer than the prefill.
    if len(texts) > _FIRST and (logits.max() < SURE or hits[_FIRST].score > _BEHIND):
        logits = np.append(logits, np.asarray(semantic.relevance(question, texts[_FIRST:])))
    weak, read = float(np.percentile(logits, 25)), []
    most = max(prior(hit.passage) for hit in hits[:RERANKED])
    factors: dict[int, float] = {}  # by position. The neighbours of a passage in a document rise with it
    for hit, logit in zip(hits, logits.tolist(), strict=False):
        gain = (logit - weak) / LOGITS * prior(hit.passage) / most
        read.append(hit._replace(score=max(hit.score + gain, 0), logit=logit))
        for at in range(hit.position - REACH, hit.position + REACH + 1) if not hit.passage.speaker else ():
            factors[at] = max(factors.get(at, 1), 1 + gain * FADING ** abs(at - hit.position))
    return _sorted(read + [hit._replace(score=hit.score * factors.get(hit.position, 1)) for hit in hits[len(read) :]])


def _with_titles(passage: Passage) -> str:
    titles = outline.titles(passage.source, passage.headings)[-3:]
    return f"{' - '.join(titles)}: {passage.text}" if titles and not passage.speaker else passage.text


def _without_repeats(hits: list[Hit], index: Index, question: str) -> list[Hit]:
    """Drop earlier askings of the question, which are no evidence. Their answers count for little."""
    asked, kept = words.stems(question), []
    for hit in hits:
        message = _question_of(hit, index)
        if not (message and _repeats(message, asked)):
            kept.append(hit)
        elif hit.passage.speaker == ASSISTANT:
            kept.append(hit._replace(score=hit.score * (1 if query.speaker_meant(question) == ASSISTANT else REPEAT)))
        elif not query.asks(question):  # a search for words, which finds questions too
            kept.append(hit._replace(score=hit.score * REPEAT))
    return _sorted(kept)


def _question_of(hit: Hit, index: Index) -> Passage | None:
    """The passage itself, or for the start of an answer the end of what came before that."""
    if hit.passage.speaker != ASSISTANT:
        return hit.passage
    earlier = map(index.passage, reversed(range(max(hit.position - _TURN, 0), hit.position)))
    return next((passage for passage in earlier if passage.speaker != ASSISTANT), None)


def _repeats(message: Passage, asked: set[str]) -> bool:
    """Whether a message only asks, and has at most one word that the question lacks, which is no name or number."""
    if message.speaker != USER or message.start or len(more := words.stems(message.text) - asked) > 1:
        return False
    names = [term.words for term in query.terms(message.text) if term.is_name]
    told, asks = words.told_and_asked(message.text)
    return bool(asks) and not more & words.stems(" ".join([told, *names]))


def _sorted(hits: list[Hit]) -> list[Hit]:
    best = max((hit.score for hit in hits), default=0) or 1
    return sorted((hit._replace(score=hit.score / best) for hit in hits), key=lambda hit: -round(hit.score, 6))
