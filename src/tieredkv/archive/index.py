"""The passages of an archive in order, and the search for their words.

An `Index` never changes: each operation returns a new one that shares most of its segments. So a fork costs nothing, a
failed operation leaves the old index as it was, and a segment is freed when the last index that uses it is.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tieredkv.archive import records
from tieredkv.archive.passage import Entry, Passage
from tieredkv.archive.segment import Column, Rows, Segment, runs_of

Positions = NDArray[np.int64]  # of passages in an index, from 0 and rising
Change = Callable[[int, Entry], Iterable[Entry]]  # gives what takes the place of the passage at a position

# Bytes of passages that stay in memory before they go to a file. A larger archive holds more, so it has few files.
SMALL_SEGMENT, LARGE_SEGMENT = 4 << 20, 32 << 20
_FEW_PARTS, _MERGED = 8, 4  # with more than a few parts, small ones are merged this many at a time
_SPARSE = 8  # a segment is rebuilt when it is this many times the size of what is left in it
_BATCH = 2048  # passages


class Part(NamedTuple):
    """The rows of a segment that one index has. The others were removed from it, or were added by a fork."""

    segment: Segment
    rows: Rows
    nbytes: int

    @classmethod
    def whole(cls, segment: Segment) -> "Part":
        return cls(segment, np.arange(segment.count, dtype=np.int32), segment.nbytes)

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Part":
        """A new segment, which is in a file unless it is small."""
        segment, entries = Segment(), iter(entries)
        while batch := list(islice(entries, _BATCH)):
            segment.append(batch, segment.count)
        part = cls.whole(segment)
        return part.spilled() if part.nbytes >= SMALL_SEGMENT else part

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == self.segment.count

    def entries(self, rows: Rows | None = None) -> Iterator[Entry]:
        batches = self.segment.records(self.rows if rows is None else rows)
        return map(records.entry, chain.from_iterable(batches))

    def finished(self) -> "Part":
        """The same passages in a segment that holds no others, and never will."""
        part = self
        while not part.segment.finish(len(part.rows)):
            part = Part.of(part.entries())
        return part

    def spilled(self) -> "Part":
        part = self.finished()
        return part._replace(segment=part.segment.spilled()) if part.segment.is_in_memory else part

    def places(self, rows: Rows) -> Positions:
        """Where each of `rows` comes in this part. Those that it lacks are left out."""
        if self.rows[-1] == len(self.rows) - 1:
            return rows[rows < len(self.rows)].astype(np.int64)
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return places[self.rows[places] == rows]

    def between(self, runs: Sequence[tuple[int, int]]) -> list[list[int]]:
        """For each range of rows, the range of places that it has in this part."""
        return np.searchsorted(self.rows, np.array(runs, np.int32).reshape(-1, 2)).tolist()


class Sample(NamedTuple):
    """Some of the passages that have a phrase."""

    positions: Positions
    unseen: float  # an estimate of how many more there are. It is 0 only if there are none


class Index:
    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = tuple(part for part in parts if len(part.rows))
        self._starts = [0, *accumulate(len(part.rows) for part in self.parts)]
        self.count, self.nbytes = self._starts[-1], sum(part.nbytes for part in self.parts)

    def passage(self, position: int) -> Passage:
        number = bisect_right(self._starts, position) - 1
        part = self.parts[number]
        return records.entry(part.segment.record(int(part.rows[position - self._starts[number]])))[0]

    def entries(self, positions: Sequence[int] | None = None) -> Iterator[Entry]:
        """The passages at `positions`, or all of them, in order."""
        if positions is None:
            return chain.from_iterable(part.entries() for part in self.parts)
        return chain.from_iterable(part.entries(part.rows[places]) for part, _, places in self._split(positions))

    def sources(self) -> list[str]:
        names: dict[str, None] = {}
        for part in self.parts:
            runs = part.segment.runs()
            for (name, _, _), (first, end) in zip(runs, part.between([run[1:] for run in runs]), strict=True):
                if first < end:
                    names[name] = None
        return list(names)

    def of_source(self, source: str) -> list[int]:
        positions: list[int] = []
        for part, start in self._placed():
            if runs := part.segment.runs_of(source, int(part.rows[-1]) + 1):
                for first, end in reversed(part.between(runs)):
                    positions += range(start + first, start + end)
        return positions

    def last_of(self, source: str) -> int | None:
        for part, start in reversed(self._placed()):
            before = int(part.rows[-1]) + 1
            while runs := part.segment.runs_of(source, before, most=8):
                for first, end in part.between(runs):
                    if first < end:
                        return start + end - 1
                before = runs[-1][0]
        return None

    def embeddings(self) -> tuple[Positions, NDArray[np.int8]]:
        """The passages that have an embedding, and those."""
        positions, vectors = [], [np.zeros((0, records.VECTOR_BYTES), np.int8)]
        for part, start in self._placed():
            rows, embeddings = part.segment.embeddings()
            positions.append(start + part.places(rows))
            vectors.append(embeddings if len(positions[-1]) == len(rows) else embeddings[np.isin(rows, part.rows)])
        return _joined(positions), np.concatenate(vectors)

    def having(self, phrases: Sequence[str], column: Column, most: int | None = None) -> Positions:
        """The passages that have all the phrases, or the first `most` of them."""
        found: list[Positions] = []
        for part, start in self._placed():
            if most is not None and sum(map(len, found)) >= most:
                break
            limit = -1 if most is None else most + part.segment.count - len(part.rows)
            found.append(start + part.places(part.segment.having(phrases, column, most=limit)))
        return _joined(found)[:most]

    def newest_having(self, phrase: str, column: Column, count: int) -> Iterator[int]:
        """Among the newest `count` passages, the first of each segment that has a phrase, newest segment first."""
        for part, start in reversed(self._placed()):
            if (skipped := max(0, self.count - count - start)) < len(part.rows):
                rows = part.segment.having([phrase], column, int(part.rows[skipped]), most=1)
                yield from (start + part.places(rows)).tolist()

    def sample(self, phrase: str, column: Column, most: int) -> Sample:
        """The first passages of each segment that have a phrase, up to `most` in each."""
        found, unseen = [], 0.0
        for part, start in self._placed():
            rows = part.segment.having([phrase], column, most=most)
            found.append(start + part.places(rows))
            if len(rows) == most:
                rest = len(part.rows) - np.searchsorted(part.rows, rows[-1], "right")
                unseen += float(rest * most / (rows[-1] - rows[0] + 1))
        return Sample(_joined(found), unseen)

    def among(self, positions: Sequence[int], phrase: str, column: Column) -> Positions:
        """Those of `positions` that have a phrase. It costs a query for each stretch of them."""
        found = []
        for part, start, places in self._split(positions):
            for first, end in runs_of(places):
                rows = part.segment.having([phrase], column, int(part.rows[first]), int(part.rows[end - 1]) + 1)
                found.append(start + part.places(rows))
        return _joined(found)

    def extended(self, entries: Sequence[Entry]) -> "Index":
        if not entries:
            return self
        if self.parts:
            *parts, last = self.parts
            at = int(last.rows[-1]) + 1
            if (nbytes := last.segment.append(entries, at)) is not None:
                rows = np.concatenate([last.rows, np.arange(at, at + len(entries), dtype=np.int32)])
                return Index([*parts, Part(last.segment, rows, last.nbytes + nbytes)])._within_memory()
        return Index([*self._merged(), Part.of(entries)])._within_memory()

    def without(self, positions: Sequence[int]) -> "Index":
        """The segments still hold these passages, until `purged`."""
        parts = []
        for part, _, places in self._split(positions):
            if len(places) == len(part.rows):
                continue
            if len(places):
                nbytes = sum(sum(map(len, batch)) for batch in part.segment.records(part.rows[places]))
                part = Part(part.segment, np.delete(part.rows, places), part.nbytes - nbytes)
                if not part.segment.is_in_memory and part.nbytes * _SPARSE < part.segment.nbytes:
                    part = Part.of(part.entries())
            parts.append(part)
        return Index(parts)._within_memory()

    def only(self, positions: Sequence[int]) -> "Index":
        """Just these passages, in segments that hold no others."""
        parts = []
        for part, _, places in self._split(positions):
            if len(places) == part.segment.count:
                parts.append(part)
            elif len(places):
                parts.append(Part.of(part.entries(part.rows[places])))
        return Index(parts)

    def changed(self, positions: Sequence[int], change: Change) -> "Index":
        """With other passages, or none, in the place of those at `positions`. Their segments are rebuilt."""

        def edited(part: Part, start: int, places: set[int]) -> Iterator[Entry]:
            for place, entry in enumerate(part.entries()):
                yield from change(start + place, entry) if place in places else [entry]

        parts = []
        for part, start, places in self._split(positions):
            parts.append(Part.of(edited(part, start, set(places.tolist()))) if len(places) else part)
        return Index(parts)._within_memory()

    def purged(self) -> "Index":
        """The same passages, in files that hold no others."""
        return Index(part if part.segment.is_in_memory else part.finished() for part in self.parts)._within_memory()

    def _within_memory(self) -> "Index":
        """Move the segments that are in memory to files, if they have outgrown their share."""
        held = [part for part in self.parts if part.segment.is_in_memory]
        in_files = self.nbytes - sum(part.nbytes for part in held)
        if sum(part.segment.nbytes for part in held) < min(max(in_files, SMALL_SEGMENT), LARGE_SEGMENT):
            return self
        if self.nbytes - in_files < SMALL_SEGMENT // 2:  # they are mostly passages that this index lacks
            return Index(part.finished() if part.segment.is_in_memory else part for part in self.parts)
        return Index(part.spilled() for part in self.parts)

    def _merged(self) -> list[Part]:
        """The parts, with one group of small neighbours joined if there are many.

        None of a group is more than half of it, so a passage is merged only a logarithmic number of times.
        """
        parts = list(self.parts)
        if len(parts) > _FEW_PARTS:
            for start in reversed(range(len(parts) - _MERGED + 1)):
                group = parts[start : start + _MERGED]
                sizes = [part.nbytes for part in group]
                if 2 * max(sizes) <= sum(sizes) <= LARGE_SEGMENT:
                    parts[start : start + _MERGED] = [Part.of(Index(group).entries())]
                    break
        return parts

    def _placed(self) -> list[tuple[Part, int]]:
        """Each part, with the position of its first passage."""
        return list(zip(self.parts, self._starts, strict=False))

    def _split(self, positions: Sequence[int]) -> Iterator[tuple[Part, int, Positions]]:
        """Each part, with the position of its first passage, and the places that `positions` have in it."""
        rising = np.array(positions, np.int64)
        edges = np.searchsorted(rising, self._starts)
        for number, (part, start) in enumerate(self._placed()):
            yield part, start, rising[edges[number] : edges[number + 1]] - start


def _joined(found: list[Positions]) -> Positions:
    return np.concatenate([np.zeros(0, np.int64), *found])
