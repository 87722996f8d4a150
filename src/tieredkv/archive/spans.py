"""A set of passage ids, as runs."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Spans:
    """It never changes. Ids are given out in order, so an archive of any size is usually one run."""

    def __init__(self, edges: Iterable[int] = ()) -> None:
        """`edges` rise: a run's first id, the id after its last, the next run's first, and so on."""
        self._edges: Ids = np.fromiter(edges, np.int64)
        self._before: Ids = np.concatenate([[0], np.cumsum(self._edges[1::2] - self._edges[::2])])

    @classmethod
    def of(cls, ids: Iterable[int]) -> Self:
        members = np.unique(np.fromiter(ids, np.int64))
        return cls(np.setxor1d(members, members + 1))

    def __len__(self) -> int:
        return int(self._before[-1])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """The runs, as `range` takes them."""
        return zip(self._edges[::2].tolist(), self._edges[1::2].tolist(), strict=True)

    def __or__(self, other: "Spans") -> "Spans":
        edges = np.union1d(self._edges, other._edges)
        return _where(edges, self.holds(edges) | other.holds(edges))

    def __sub__(self, other: "Spans") -> "Spans":
        edges = np.union1d(self._edges, other._edges)
        return _where(edges, self.holds(edges) & ~other.holds(edges))

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        return np.searchsorted(self._edges, ids, "right") % 2 == 1

    def positions(self, ids: Ids) -> Ids:
        """Where each of `ids` comes among the members. Those that are none are left out."""
        ids = ids[self.holds(ids)]
        runs = np.searchsorted(self._edges, ids, "right") // 2
        return self._before[runs] + ids - self._edges[2 * runs]

    def at(self, position: int) -> int:
        run = np.searchsorted(self._before, position, "right") - 1
        return int(self._edges[2 * run] + position - self._before[run])


def _where(edges: Ids, inside: NDArray[np.bool_]) -> Spans:
    return Spans(edges[np.diff(inside, prepend=False)])
