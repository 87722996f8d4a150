"""Fills an allowance of tokens with matches, each with the section, definition or message around it.

In a table the unit is a row, with the table's header.
"""

from collections.abc import Callable, Iterator

from tieredkv.archive import outline, words
from tieredkv.archive.index import Index
from tieredkv.archive.outline import Headings
from tieredkv.archive.passage import Passage

UNIT = 0.6  # of the allowance, which a definition may take, or a section that the question names
CONTEXT = 200  # tokens that any other unit may take. More would bury the match
_LABEL = 4  # tokens that are counted for what stands above a passage
_STEPS = 48  # passages that are looked at one by one, to find the end of a unit. No allowance has room for more

Pieces = dict[int, list[Passage]]  # by position: the passage, or some of its rows


class Selection:
    """The first passage is taken whatever it costs."""

    def __init__(self, index: Index, question: str, most_tokens: int, count_tokens: Callable[[str], int]) -> None:
        self._index, self._asked, self._count_tokens = index, words.stems(question), count_tokens
        self._most = self._left = most_tokens
        self._taken: Pieces = {}

    def add(self, position: int, with_unit: bool) -> None:
        passage = self._index.passage(position)
        if passage.headings and outline.is_header(passage.headings[-1], outline.kind_of(passage.source)):
            self._add_rows(position, passage)
            return
        for unit, most in self._units(position, passage) if with_unit else ():
            if self._take({at: [self._index.passage(at)] for at in [position, *unit]}, most):
                return
        self._take({position: [passage]})

    def passages(self) -> list[Passage]:
        """In the order in which they were added, with neighbours joined."""
        runs: list[tuple[int, Passage]] = []  # with the earliest place in each
        for place, (_, pieces) in sorted(enumerate(self._taken.items()), key=lambda item: item[1][0]):
            for piece in pieces:
                if runs and _can_join(runs[-1][1], piece):
                    first, run = runs[-1]
                    runs[-1] = min(first, place), run._replace(text=run.text + piece.text)
                else:
                    runs.append((place, piece))
        return [passage for _, passage in sorted(runs, key=lambda run: run[0])]

    def _take(self, pieces: Pieces, most: float | None = None) -> bool:
        new = {at: each for at, each in pieces.items() if at not in self._taken}
        text = "".join(piece.text for each in new.values() for piece in each)
        cost = self._count_tokens(text) + _LABEL if new else 0
        if (most is not None and cost > most) or (self._taken and cost > self._left):
            return False
        self._taken |= new
        self._left -= cost
        return True

    def _add_rows(self, position: int, passage: Passage) -> None:
        """Only the rows that match best, since a small model would often answer from the next one."""
        rows, row = [], passage._replace(text="")
        for line in passage.text.splitlines(keepends=True):
            rows.append(row := row.following(line))
        known = words.stems(passage.headings[-1])
        counts = [len(words.stems(row.text) & self._asked - known) for row in rows]
        best = [row for row, count in zip(rows, counts, strict=True) if count == max(counts)]
        first = self._end(position, passage, passage.headings, -1)
        start = self._index.passage(first)
        header = start._replace(text=start.text.splitlines(keepends=True)[0])
        if not passage.headings[-1].startswith(header.text.strip("\r\n")):  # the archive has lost it
            self._take({position: best})
        elif first == position:
            self._take({position: list(dict.fromkeys([header, *best]))})
        else:
            self._take({position: best, first: [header]})

    def _units(self, position: int, passage: Passage) -> Iterator[tuple[range, float]]:
        """What is worth showing around a passage, the best first, and how many tokens each is worth.

        That is the innermost section or definition that the question names, then the innermost one of all, and then
        the passage's neighbours within that.
        """
        kind, large = outline.kind_of(passage.source), UNIT * self._most
        titles = [outline.title_stems(heading, passage.source) for heading in passage.headings]
        depths = [depth for depth, heading in enumerate(passage.headings, 1) if not outline.is_fence(heading)]
        named = [depth for depth in depths if 2 * len(titles[depth - 1] & self._asked) > len(titles[depth - 1])]
        for depth in dict.fromkeys([*named[-1:], *depths[-1:]] if depths else [0]):
            first, last = (self._end(position, passage, passage.headings[:depth], step) for step in (-1, 1))
            is_wanted = depth in named or (depth and outline.is_definition(passage.headings[depth - 1], kind))
            if last - first < _STEPS:
                yield range(first, last + 1), large if is_wanted else min(CONTEXT, large)
        if is_wanted and position == first:  # it is too long, and the match is its heading
            yield from ((range(first, min(first + count, last + 1)), large) for count in (8, 4))
        for start in (max(position - 1, first), position):
            yield range(start, min(position + 1, last) + 1), min(CONTEXT, large)

    def _end(self, position: int, passage: Passage, headings: Headings, direction: int) -> int:
        """The farthest position up to which all passages stand under these headings. A long table takes few steps."""
        step, steps = 1, 0
        while step:
            at = position + direction * step
            if 0 <= at < self._index.count and _is_under(self._index.passage(at), passage, headings):
                position, steps = at, steps + 1
                step *= 2 if steps > _STEPS else 1
            else:
                step //= 2
        return position


def _is_under(other: Passage, passage: Passage, headings: Headings) -> bool:
    is_same_text = (other.source, other.speaker, other.turn) == (passage.source, passage.speaker, passage.turn)
    return is_same_text and other.section == passage.section and other.headings[: len(headings)] == headings


def _can_join(first: Passage, second: Passage) -> bool:
    """The end of one section is not joined to the next, or it would pass for a part of that."""
    headings = tuple(heading for heading in first.headings if not outline.is_fence(heading))
    return first.leads_to(second) and first.page == second.page and _is_under(second, first, headings)
