"""Fills an allowance of tokens with matches, each with the section, definition or message around it.

In a table the unit is a row, with the table's header.
"""

from collections.abc import Callable, Iterable, Iterator

from tieredkv.archive import outline, words
from tieredkv.archive.index import Index
from tieredkv.archive.outline import Headings
from tieredkv.archive.passage import Passage

UNIT = 0.6  # of the allowance, which a definition may take, or a section that the question names
CONTEXT = 200  # tokens that any other unit may take. More would bury the match
_LABEL = 4  # tokens that are counted for what stands above a passage
_WIDEST = 6  # passages on each side over which a row is followed
_STEPS = 48  # passages that are looked at one by one, to find the end of a unit. No allowance has room for more

Pieces = dict[tuple[int, int], Passage]  # passages, or the lines of a table's, by their position and start


class Selection:
    """The first passage is taken whatever it costs."""

    def __init__(self, index: Index, question: str, most_tokens: int, count_tokens: Callable[[str], int]) -> None:
        self._index, self._asked, self._count_tokens = index, words.stems(question), count_tokens
        self._most = self._left = most_tokens
        self._taken: Pieces = {}
        self._in_rows: dict[tuple[str, Headings], list[set[str]]] = {}  # for each table, the question's words in them

    def add(self, position: int, with_unit: bool) -> None:
        passage = self._index.passage(position)
        if outline.is_in_table(passage):
            self._add_rows(position, passage)
            return
        for unit, most in self._units(position, passage) if with_unit else ():
            if self._take(self._pieces([position, *unit]), most):
                return
        self._take(self._pieces([position]))

    def passages(self) -> list[Passage]:
        """In the order in which they were added, with neighbours joined."""
        runs: list[tuple[int, Passage]] = []  # with the earliest place in each
        for place, (_, piece) in sorted(enumerate(self._taken.items()), key=lambda item: item[1][0]):
            if runs and _can_join(runs[-1][1], piece):
                first, run = runs[-1]
                runs[-1] = min(first, place), run._replace(text=run.text + piece.text)
            else:
                runs.append((place, piece))
        return [passage for _, passage in sorted(runs, key=lambda run: run[0])]

    def _pieces(self, positions: Iterable[int]) -> Pieces:
        pieces = {}
        for position in positions:
            passage = self._index.passage(position)
            piece = passage._replace(text="")
            for text in passage.text.splitlines(keepends=True) if outline.is_in_table(passage) else [passage.text]:
                piece = piece.following(text)
                pieces[position, piece.start] = piece
        return pieces

    def _take(self, pieces: Pieces, most: float | None = None) -> bool:
        new = {place: piece for place, piece in pieces.items() if place not in self._taken}
        cost = self._count_tokens(_text(new)) + _LABEL if new else 0
        if (most is not None and cost > most) or (self._taken and cost > self._left):
            return False
        self._taken |= new
        self._left -= cost
        return True

    def _add_rows(self, position: int, passage: Passage) -> None:
        """Only the rows that match best, since a small model would often answer from the next one."""
        rows, asked = self._rows(position, passage), self._asked - words.stems(passage.headings[-1])
        found = [words.stems(_text(row)) & asked for row in rows]
        seen = self._in_rows.setdefault((passage.source, passage.headings), [])
        seen += [each for each in found if each not in seen]
        best: Pieces = {}
        for row, own in zip(rows, found, strict=True):
            if not any(own < other for other in seen):
                best |= row
        if best:
            header = self._rows(self._end(position, passage, passage.headings, -1), passage)[0]
            is_kept = _text(header).startswith(passage.headings[-1])  # a full archive can have dropped it
            if is_kept and self._take(best | header, self._most / 2):
                return
            # Else the rows of this passage alone, whose heading stands in for the header.
            self._take({place: piece for place, piece in best.items() if place[0] == position})

    def _rows(self, position: int, passage: Passage) -> list[Pieces]:
        """The rows that a passage has a part of, each whole."""
        first = last = position
        while first > max(position - _WIDEST, 0) and self._runs_on(first - 1, passage):
            first -= 1
        while last < min(position + _WIDEST, self._index.count - 1) and self._runs_on(last, passage):
            last += 1
        rows: dict[int, Pieces] = {}  # by line
        for place, piece in self._pieces(range(first, last + 1)).items():
            rows.setdefault(piece.line, {})[place] = piece
        return [row for row in rows.values() if any(at == position for at, _ in row)]

    def _runs_on(self, position: int, passage: Passage) -> bool:
        """Whether the passage at a position ends within a row of this one's table."""
        first, second = self._index.passage(position), self._index.passage(position + 1)
        return not first.text.endswith("\n") and first.leads_to(second) and first.headings == passage.headings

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


def _text(pieces: Pieces) -> str:
    return "".join(piece.text for piece in pieces.values())


def _is_under(other: Passage, passage: Passage, headings: Headings) -> bool:
    is_same_text = (other.source, other.speaker, other.turn) == (passage.source, passage.speaker, passage.turn)
    return is_same_text and other.section == passage.section and other.headings[: len(headings)] == headings


def _can_join(first: Passage, second: Passage) -> bool:
    """The end of one section is not joined to the next, or it would pass for a part of that."""
    headings = tuple(heading for heading in first.headings if not outline.is_fence(heading))
    return first.leads_to(second) and first.page == second.page and _is_under(second, first, headings)
