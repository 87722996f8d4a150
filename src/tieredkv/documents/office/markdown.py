"""anydoc's blocks as Markdown. Its own writer escapes and styles text inside words, which hides them from a search."""

import re
from collections.abc import Iterable

from anydoc import Block, Document, Inline, List, Table

from tieredkv.documents.markdown import fenced, roman, table
from tieredkv.documents.office.symbols import RAISED, with_powers

_FALSE_START = re.compile(r"^(?=#{1,6} |```|~~~)", re.MULTILINE)  # of a heading or of code
_SIZED_BRACKET = re.compile(r"\\(?:left|right)(?=[][()|])")
_RULE = re.compile(r"\n\|( --- \|)+")  # of a table inside a cell


class Writer:
    def __init__(self, document: Document, struck_is_raised: bool) -> None:
        self._struck_is_raised = struck_is_raised
        self._notes = document.notes
        self._labels: dict[str, str] = {}
        for kind, prefix in [("footnote", ""), ("endnote", "e")]:
            ids = [note.id for note in self._notes if note.kind == kind]
            self._labels |= {each: f"[^{prefix}{number}]" for number, each in enumerate(ids, 1)}

    def notes(self) -> str:
        return "\n\n".join(f"{self._labels[note.id]}: {self.blocks(note.blocks)}" for note in self._notes)

    def blocks(self, blocks: Iterable[Block], gap: str = "\n\n") -> str:
        return gap.join(filter(None, map(self._block, blocks)))

    def line(self, inlines: Iterable[Inline] | None) -> str:
        return with_powers("".join(map(self._inline, inlines or []))).strip()

    def _inline(self, inline: Inline) -> str:
        if inline.kind == "link":
            return "".join(map(self._inline, inline.content or []))
        if inline.kind == "math":
            return f"${_SIZED_BRACKET.sub('', inline.text or '')}$"
        if inline.kind == "checkbox":
            return "☑" if inline.checked else "☐"
        if self._struck_is_raised and inline.style and inline.style.strike:
            return f"{RAISED}{inline.text}"
        return "\n" if inline.kind == "line_break" else inline.text or self._labels.get(inline.note_id or "", "")

    def _block(self, block: Block) -> str:
        if block.kind == "paragraph":
            return _FALSE_START.sub(r"\\", self.line(block.content))
        if block.kind == "heading":
            return "#" * min(block.level or 1, 6) + " " + " ".join(self.line(block.content).split())
        if block.list:
            return self._list(block.list)
        if block.table:
            return self._table(block.table)
        if block.kind == "code_block":
            return fenced(with_powers(block.text or ""))
        if block.kind == "math":
            return f"$${_SIZED_BRACKET.sub('', block.text or '')}$$"
        return re.sub(r"(?m)^(?=.)", "> ", self.blocks(block.blocks or []))

    def _list(self, found: List) -> str:
        lines = []
        for number, item in enumerate(found.items, found.start):
            label = item.marker_label or ("-" if found.marker == "bullet" else _spelled(number, found.marker) + ".")
            if text := self.blocks(item.blocks, "\n"):
                lines.append(f"{label} {text}".replace("\n", "\n  "))
        return "\n".join(lines)

    def _table(self, found: Table) -> str:
        """A merged cell's text is in its first row and column. Empty rows and columns are left out."""
        rows = [[self.blocks(slot.cell.blocks) if slot.cell else "" for slot in row] for row in found.grid]
        columns = {index for row in rows for index, text in enumerate(row) if text}
        rows = [[text for index, text in enumerate(row) if index in columns] for row in rows if any(row)]
        if len(columns) == 1 and (len(rows) == 1 or any("\n" in row[0] for row in rows)):  # a frame around text
            return "\n\n".join(row[0] for row in rows)
        return table([[_RULE.sub("", text) for text in row] + [""] * (len(columns) - len(row)) for row in rows])


def _spelled(number: int, marker: str) -> str:
    text = roman(number) if marker.endswith("roman") else str(number)
    if marker.endswith("alpha") and 0 < number <= 780:  # after z come aa and bb
        text = chr(ord("a") + (number - 1) % 26) * (1 + (number - 1) // 26)
    return text.upper() if marker.startswith("upper") else text
