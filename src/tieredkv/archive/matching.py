"""How well the words of each passage match a question's.

A passage scores the inverse document frequency of each term that it has. Passages are short and of like length, so
BM25's counts and lengths would add little, and its frequencies would take in passages that this fork cannot see.

In a large archive a common word is in millions of passages, and reading them all would take seconds. So only a sample
of them is read, and the word is then looked for in the passages that are likely to be the best.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tieredkv.archive.archive import Archive
from tieredkv.archive.index import Positions, Sample
from tieredkv.archive.passage import CONVERSATION
from tieredkv.archive.segment import Column
from tieredkv.archive.words import Term

# What a term counts for when it is not in the passage, but in the one before, the one after, or the name of its source.
BEFORE, AFTER, IN_NAME = 0.6, 0.3, 0.5
NAME = 1.3  # a question that is put in other words keeps its names

EXACT = 1 << 16  # passages. In an archive of no more, every match is read
SAMPLE = 1 << 11  # matches of a term that are read in each segment of a larger one
_BONUS_SAMPLE = 1 << 8  # those of a bonus, which is mostly a pair of words, and far slower to find
_CHECKED = 48  # passages of each kind in which the sampled phrases are looked for

Scores = NDArray[np.float64]


class Matches:
    """Passages go by their position in the archive. Each list here has an item for each term."""

    def __init__(self, archive: Archive, terms: Sequence[Term]) -> None:
        self._index, self._terms, self.count = archive.index, terms, archive.count
        self.passage = cache(archive.index.passage)
        told, named = self._sampled("told"), self._sampled("name")
        frequencies = [len(each.positions) + each.unseen for each in told]
        self._weights = np.array([self._weight(*each) for each in zip(terms, frequencies, strict=True)])
        is_needed = np.array([not term.is_bonus for term in terms], bool)
        self.whole = float(self._weights[is_needed].sum() or self._weights.sum())  # the score of a full match
        checked = self._promising(told, named) if any(each.unseen for each in told + named) else []
        self._told, self._named = self._completed(told, "told", checked), self._completed(named, "name", checked)
        self._echoed = [_union([self._index.having([each], "echo") for each in _phrases(term)]) for term in terms]

    @property
    def lacks_a_name(self) -> bool:
        """Whether the question names something that no passage does."""
        found = zip(self._terms, self._told, self._named, strict=True)
        return any(term.is_name and not len(told) and not len(named) for term, told, named in found)

    def has_a_name(self, position: int) -> bool:
        return any(term.is_name and has for term, has in zip(self._terms, _have(self._told, position), strict=True))

    def has_a_term(self, position: int) -> bool:
        return bool(_have(self._told, position).any() or _have(self._named, position).any())

    def score(self, position: int) -> float:
        shares = np.maximum(_have(self._told, position), IN_NAME * _have(self._named, position))
        for other, share in ((position - 1, BEFORE), (position + 1, AFTER)):
            first, second = sorted((position, other))
            if 0 <= other < self.count and self.passage(first).leads_to(self.passage(second)):
                shares = np.maximum(shares, share * _have(self._told, other))
        return float((self._weights * shares).sum())

    def likely(self) -> Iterator[int]:
        """Best first by a bound on `score`, which takes no heed of where a source ends. The older of equals leads."""
        return (position for position, _ in _best_first(self._bounds(self._told, self._named)))

    def echoes(self) -> Iterator[tuple[int, float]]:
        """Questions and answers with their scores, best first."""
        scores = np.zeros(self.count)
        for weight, echoed in zip(self._weights, self._echoed, strict=True):
            scores[echoed] += weight
        return _best_first(scores)

    def _bounds(self, told: list[Positions], named: list[Positions]) -> Scores:
        # Both have a place before the first passage and after the last, for the neighbours of those.
        bounds, shares = np.zeros(self.count + 2), np.zeros(self.count + 2)
        for weight, own, in_name in zip(self._weights, told, named, strict=True):
            kinds = sorted([(AFTER, own), (IN_NAME, in_name + 1), (BEFORE, own + 2), (1, own + 1)], key=lambda k: k[0])
            for share, places in kinds:  # the largest share comes last, and stays
                shares[places] = share
            for _, places in kinds:
                bounds[places] += weight * shares[places]
                shares[places] = 0
        return bounds[1:-1]

    def _sampled(self, column: Column) -> list[Sample]:
        samples = []
        for term in self._terms:
            most = -1 if self.count <= EXACT else _BONUS_SAMPLE if term.is_bonus else SAMPLE
            found = [self._index.sample(phrase, column, most) for phrase in _phrases(term)]
            samples.append(Sample(_union([each.positions for each in found]), sum(each.unseen for each in found)))
        return samples

    def _promising(self, told: list[Sample], named: list[Sample]) -> list[int]:
        """The best passages by the rarer terms, the first that have every word or every pair, and all messages.

        Their neighbours come too, since those add to a score.
        """
        rare = [[each.positions[:0] if each.unseen else each.positions for each in kind] for kind in (told, named)]
        best = [position for position, _ in islice(_best_first(self._bounds(*rare)), _CHECKED)]
        present = [term for term, each in zip(self._terms, told, strict=True) if len(each.positions)]
        needed = [term.words for term in present if not term.is_bonus]
        pairs = [term.words for term in present if " " in term.words]
        for phrases in (needed, pairs):
            if len(phrases) > 1:
                best += self._index.having(phrases, "told", _CHECKED).tolist()
        near = {at + step for at in best for step in (-1, 0, 1) if 0 <= at + step < self.count}
        return sorted(near.union(self._index.of_source(CONVERSATION)))

    def _completed(self, samples: list[Sample], column: Column, checked: list[int]) -> list[Positions]:
        completed = []
        for term, sample in zip(self._terms, samples, strict=True):
            more = [self._index.among(checked, phrase, column) for phrase in _phrases(term) if sample.unseen]
            completed.append(_union([sample.positions, *more]))
        return completed

    def _weight(self, term: Term, frequency: float) -> float:
        # A word that no passage has counts as one that a single passage has, or it would swamp a small archive.
        rarity = math.log(1 + (self.count + 1) / max(frequency, 1) / 1.5)
        return rarity * term.share * (NAME if term.is_name else 1)


def _phrases(term: Term) -> tuple[str, ...]:
    return (term.words, *term.also)


def _union(found: list[Positions]) -> Positions:
    return reduce(np.union1d, found)


def _have(found: list[Positions], position: int) -> NDArray[np.bool_]:
    """For each term, whether the passage at `position` is among those found for it."""
    return np.array([each.searchsorted(position) < each.searchsorted(position + 1) for each in found], bool)


def _best_first(scores: Scores) -> Iterator[tuple[int, float]]:
    (positions,) = scores.nonzero()
    for position in positions[np.argsort(-scores[positions].round(6), kind="stable")]:
        yield int(position), float(scores[position])
