"""Paragraphs, lists and tables, set as plain text."""

import re

SPACE, LINE, PARAGRAPH = " ", "\n", "\n\n"
_GAPS = ("", SPACE, LINE, PARAGRAPH)
_EXPONENT = re.compile(r"[-+−–]?\d")
_SHORT_CELL = 200  # characters; a longer cell is likely to be the frame of a page, so it keeps its breaks


class Layout:
    """Gaps and markers are owed until text follows, so empty elements leave no trace."""

    def __init__(self) -> None:
        self._written: list[str] = []
        self._has_text = False
        self._gap = ""
        self._marker = ""
        self._cell_length: int | None = None  # None outside a cell
        self._cells = 0  # begun in this row
        self._bars = 0  # owed between them
        self._row_has_text = False
        self._was_raised = False

    def write(self, text: str, raised: bool = False) -> None:
        if not text:
            return
        if raised and not self._was_raised and not self._gap and _EXPONENT.match(text):
            text = "^" + text  # or a million would read as 106
        self._was_raised = raised
        gap = self._gap if self._has_text else ""
        if self._bars:
            gap = (SPACE if self._row_has_text else gap) + "| " * self._bars
        self._written.append(gap + self._marker + text)
        self._gap, self._marker, self._bars = "", "", 0
        self._has_text = self._row_has_text = True
        if self._cell_length is not None:
            self._cell_length += len(text)

    def gap(self, gap: str) -> None:
        """Of the gaps asked for between two texts, the widest is set."""
        in_short_cell = self._cell_length is not None and self._cell_length < _SHORT_CELL
        self._gap = max(self._gap, SPACE if in_short_cell else gap, key=_GAPS.index)

    def line_break(self) -> None:
        """Two in a row make a paragraph."""
        self.gap(PARAGRAPH if self._gap == LINE else LINE)

    def mark(self, marker: str) -> None:
        """Put a bullet or the like before the next text."""
        self._marker = marker

    def start_cell(self) -> None:
        self._bars += self._cells > 0
        self._cells += 1
        self._cell_length = 0

    def row_edge(self) -> None:
        if self._cell_length is not None and self._row_has_text:
            self._gap = ""  # what the last paragraph of the cell asked for
        self._cell_length, self._cells, self._bars, self._row_has_text = None, 0, 0, False
        self.gap(LINE)

    def table_edge(self) -> None:
        self.row_edge()
        self.gap(PARAGRAPH)

    def take(self) -> str:
        """The text that was set since the last call."""
        text = "".join(self._written)
        self._written.clear()
        return text

    def finish(self) -> str:
        return self.take() + (LINE if self._has_text else "")
