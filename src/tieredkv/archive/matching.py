"""How well the words of each passage match a question's.

A passage scores the inverse document frequency of each term that it has. Passages are short and of like length, so
BM25's counts and lengths would add little, and its frequencies would take in passages that this fork cannot see.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from tieredkv.archive.archive import Archive
from tieredkv.archive.index import Column
from tieredkv.archive.words import Term

# What a term counts for when it is not in the passage, but in the one before, the one after, or the name of its source.
BEFORE, AFTER, IN_NAME = 0.6, 0.3, 0.5
NAME = 1.3  # a question that is put in other words keeps its names


class Matches:
    """Passages go by their position in the archive."""

    def __init__(self, archive: Archive, terms: Sequence[Term]) -> None:
        self._archive, self._terms, self.count = archive, terms, len(archive.ids)
        self.passage = cache(archive.passage)
        self._told, self._echoed, self._named = self._having("told"), self._having("echo"), self._having("name")
        self._weights = np.array([self._weight(*each) for each in zip(terms, self._told.sum(1), strict=True)])
        is_needed = np.array([not term.is_bonus for term in terms], bool)
        self.whole = float(self._weights[is_needed].sum() or self._weights.sum())  # the score of a full match

    @property
    def lacks_a_name(self) -> bool:
        """Whether the question names something that no passage does."""
        is_known = [row.any() for row in self._told | self._named]
        return any(term.is_name and not known for term, known in zip(self._terms, is_known, strict=True))

    def has_a_name(self, position: int) -> bool:
        return any(term.is_name and has for term, has in zip(self._terms, self._told[:, position], strict=True))

    def has_a_term(self, position: int) -> bool:
        return bool(self._told[:, position].any() or self._named[:, position].any())

    def score(self, position: int) -> float:
        shares = np.maximum(self._told[:, position], IN_NAME * self._named[:, position])
        for other, share in ((position - 1, BEFORE), (position + 1, AFTER)):
            first, second = sorted((position, other))
            if 0 <= other < self.count and self.passage(first).leads_to(self.passage(second)):
                shares = np.maximum(shares, share * self._told[:, other])
        return float((self._weights * shares).sum())

    def likely(self) -> Iterator[int]:
        """Best first by a bound on `score`, which takes no heed of where a source ends. The older of equals leads."""
        bounds = np.zeros(self.count)
        for weight, told, named in zip(self._weights, self._told, self._named, strict=True):
            shares = np.maximum(told, IN_NAME * named)
            shares[1:] = np.maximum(shares[1:], BEFORE * told[:-1])
            shares[:-1] = np.maximum(shares[:-1], AFTER * told[1:])
            bounds += weight * shares
        return _best_first(bounds)

    def echoes(self) -> Iterator[tuple[int, float]]:
        """Questions and answers with their scores, best first."""
        scores = sum(map(partial(np.multiply, dtype=float), self._weights, self._echoed), np.zeros(self.count))
        return ((position, float(scores[position])) for position in _best_first(scores))

    def _having(self, column: Column) -> NDArray[np.bool_]:
        """[terms, passages]."""
        has = np.zeros((len(self._terms), self.count), bool)
        for row, term in zip(has, self._terms, strict=True):
            for phrase in (term.words, *term.also):
                row[self._archive.ids.positions(self._archive.index.having(phrase, column))] = True
        return has

    def _weight(self, term: Term, frequency: int) -> float:
        # A word that no passage has counts as one that a single passage has, or it would swamp a small archive.
        rarity = math.log(1 + (self.count + 1) / max(frequency, 1) / 1.5)
        return rarity * term.share * (NAME if term.is_name else 1)


def _best_first(scores: NDArray[np.float64]) -> Iterator[int]:
    (positions,) = scores.nonzero()
    return map(int, positions[np.argsort(-scores[positions].round(6), kind="stable")])
