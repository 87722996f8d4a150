"""Scores passages by the words that they share with a question.

The score is BM25's, for passages of like length. A term counts once if a passage has it, once more if its titles do,
and a fraction for each neighbour that has it, so a passage within a stretch on the subject beats a stray mention.

In a large archive a common word is in millions of passages, and reading them all would take seconds. So only a sample
of them is read, and the word is then looked for in the passages that are likely to be the best.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tieredkv.archive.index import Index, Positions, Sample
from tieredkv.archive.outline import Kind, kind_of
from tieredkv.archive.passage import CONVERSATION, Passage
from tieredkv.archive.query import Term
from tieredkv.archive.segment import COLUMNS, Column
from tieredkv.archive.words import shared_start

SATURATION = 1.2  # BM25's k1
BEFORE, AFTER = 0.25, 0.2  # what a term counts for in the passage before and the one after
FADING = 0.8  # of that is left after each further step
REACH = 5  # passages on each side

EXACT = 1 << 16  # passages. In an archive of no more, every match is read
SAMPLE = 1 << 11  # matches of a term that are read in each segment of a larger one
_BONUS_SAMPLE = 1 << 8  # those of a bonus, which is mostly a pair of words, and far slower to find
_LONG_WORD = 7  # letters
_CHECKED = 16  # passages of each kind in which the sampled phrases are looked for

Scores = NDArray[np.float64]
Samples = dict[Column, list[Sample]]  # one for each term


class Matches:
    """The passages that may match best. Its arrays have a row for each term, and a column for each of `positions`."""

    def __init__(self, index: Index, terms: Sequence[Term], is_english: bool, count: int, more: Sequence[int]) -> None:
        """It takes the best `count` by their own words, and `more` whatever their words, with all their neighbours."""
        self._index, self.terms = index, terms
        self._phrases = [self._phrase(term, is_english) for term in terms]
        samples = {column: self._sampled(column) for column in COLUMNS}
        told, answered, titled = ([len(each.positions) + each.unseen for each in row] for row in samples.values())
        # One title can stand over many passages, so its words are less common than their count says.
        frequencies = np.maximum(np.add(told, answered), np.sqrt(titled))
        self.weights = np.array([self._weight(*each) for each in zip(terms, frequencies, strict=True)])

        self.positions = self._around([*self._likely(samples, count), *more])
        self.passages = [passage for passage, _ in index.entries(self.positions.tolist())]
        in_text = self._presence(samples, "told") | self._presence(samples, "answer")
        in_titles, in_neighbours = self._presence(samples, "title"), self._in_neighbours(in_text)
        self.has, self.has_nearby = in_text | in_titles, in_text | in_titles | (in_neighbours > 0)
        counted = in_neighbours + in_text + in_titles
        self.scores: Scores = np.einsum("t,tp->p", self.weights, counted * (SATURATION + 1) / (counted + SATURATION))

    def _phrase(self, term: Term, is_english: bool) -> str:
        """The index stems English. A word of another language is looked up by the start that its forms share.

        So is a long one in an English question, if no passage has it as it is.
        """
        if is_english and (len(term.spelling) < _LONG_WORD or self._is_known(term.words)):
            return term.words
        start = shared_start(term.spelling)
        return f"{start}*" if start and (not is_english or len(start) >= _LONG_WORD) else term.words

    def _is_known(self, phrase: str) -> bool:
        return any(len(self._index.having([phrase], column, 1)) for column in COLUMNS)

    def _sampled(self, column: Column) -> list[Sample]:
        samples = []
        for term, phrase in zip(self.terms, self._phrases, strict=True):
            most = -1 if self._index.count <= EXACT else _BONUS_SAMPLE if term.is_bonus else SAMPLE
            samples.append(self._index.sample(phrase, column, most))
        return samples

    def _weight(self, term: Term, frequency: float) -> float:
        # A word that no passage has counts as one that a single passage has, or it would swamp a small archive.
        return term.share * math.log(1 + (self._index.count + 1) / (max(frequency, 1) + 0.5))

    def _likely(self, samples: Samples, count: int) -> list[int]:
        """Documents, messages and answers each compete among themselves, since many turns can repeat one source."""
        messages = self._index.of_source(CONVERSATION)
        is_sampled = any(sample.unseen for row in samples.values() for sample in row)
        count = count // 4 if is_sampled else count
        positions, scores = self._own_scores(samples, ["told", "title"])
        is_message = np.isin(positions, messages)
        return [
            *_best(positions[~is_message], scores[~is_message], count),
            *_best(positions[is_message], scores[is_message], count),
            *_best(*self._own_scores(samples, ["answer"]), count // 2),
            *(self._promising(samples["told"], messages) if is_sampled else []),
        ]

    def _own_scores(self, samples: Samples, columns: Sequence[Column]) -> tuple[Positions, Scores]:
        found = [sample.positions for column in columns for sample in samples[column]]
        positions, places = np.unique(np.concatenate(found), return_inverse=True)
        weights = np.repeat(np.tile(self.weights, len(columns)), [len(each) for each in found])
        return positions, np.bincount(places, weights).astype(np.float64).round(6)

    def _promising(self, told: list[Sample], messages: list[int]) -> list[int]:
        """What a sample may miss: the first passages that have every word or every pair, and the last messages."""
        present = [number for number, sample in enumerate(told) if len(sample.positions)]
        needed = [self._phrases[number] for number in present if not self.terms[number].is_bonus]
        pairs = [self._phrases[number] for number in present if " " in self._phrases[number]]
        found = [self._index.having(phrases, "told", _CHECKED) for phrases in (needed, pairs) if len(phrases) > 1]
        for column in ("told", "answer"):
            found += [self._index.among(messages, phrase, column)[-_CHECKED:] for phrase in needed]
        return [position for each in found for position in each.tolist()]

    def _around(self, positions: Sequence[int]) -> Positions:
        near = np.unique(np.add.outer(np.array(positions, np.int64), np.arange(-REACH, REACH + 1)))
        return near[(near >= 0) & (near < self._index.count)]

    def _presence(self, samples: Samples, column: Column) -> NDArray[np.bool_]:
        rows = []
        for phrase, sample in zip(self._phrases, samples[column], strict=True):
            found = self._index.among(self.positions.tolist(), phrase, column) if sample.unseen else sample.positions
            rows.append(np.isin(self.positions, found))
        return np.array(rows)

    def _in_neighbours(self, in_text: NDArray[np.bool_]) -> Scores:
        """Where a text ends, its last passage stands in for those missing, or short texts could never do as well."""
        pairs, is_next = list(pairwise(self.passages)), np.diff(self.positions) == 1
        goes_on = is_next & np.array([_goes_on(*pair) for pair in pairs], bool)
        ends = is_next & np.array([first.source != second.source for first, second in pairs], bool)
        counted, before, after = np.zeros(in_text.shape), BEFORE * in_text, AFTER * in_text
        for _ in range(REACH if pairs else 0):
            before = np.pad(before[:, :-1] * goes_on + before[:, 1:] * ends, [(0, 0), (1, 0)])
            after = np.pad(after[:, 1:] * goes_on + after[:, :-1] * ends, [(0, 0), (0, 1)])
            counted += before + after
            before, after = FADING * before, FADING * after
        return counted


def _best(positions: Positions, scores: Scores, count: int) -> list[int]:
    """Of equals it takes the oldest, and a few of the newest, which may correct those."""
    oldest, newest = np.argsort(-scores, kind="stable")[:count], np.argsort(scores, kind="stable")[-4:]
    return [*positions[oldest].tolist(), *positions[newest].tolist()]


def _goes_on(first: Passage, second: Passage) -> bool:
    """Prose keeps its subject past a heading. One definition tells nothing of the next."""
    return first.source == second.source and (first.headings == second.headings or kind_of(first.source) is Kind.PROSE)
