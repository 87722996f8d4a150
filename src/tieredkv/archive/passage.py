"""A stretch of text, with where it came from."""

from typing import NamedTuple

USER, ASSISTANT, TOOL = "user", "assistant", "tool"
SPEAKERS = ("", USER, ASSISTANT, TOOL)  # a document has none
CONVERSATION, UNNAMED = "conversation", "text"  # the sources of messages, and of text that was given no name
INSTRUCTIONS = "system instructions"  # the source of those that are not pinned


class Passage(NamedTuple):
    """`start` (in characters, from 0) and `line` (from 1) count within the source, or within a message."""

    text: str
    source: str = UNNAMED
    start: int = 0
    line: int = 1
    page: int | None = None
    speaker: str = ""
    turn: int | None = None
    skimmed: bool = False  # the model has not read it
    section: str | None = None  # such as "slide 3" or "sheet Budget"
    headings: tuple[str, ...] = ()  # the lines that it stands under: headings, definitions, or a table's header

    @property
    def place(self) -> str:
        """Such as "report.pdf, page 3", "deck.pptx, slide 3", "notes.md, lines 10-14" or "turn 7, user"."""
        if self.speaker:
            return f"turn {self.turn}, {self.speaker}"
        if self.page or self.section:
            return cited(self.source, self.page, self.section)
        first = self.line + self.text[: len(self.text) - len(self.text.lstrip())].count("\n")
        last = first + self.text.strip().count("\n")
        return f"{self.source}, lines {first}-{last}" if last > first else f"{self.source}, line {first}"

    def following(self, text: str, headings: tuple[str, ...] | None = None) -> "Passage":
        """The passage of `text` that comes right after this one, under the same headings unless others are given."""
        start, line = self.start + len(self.text), self.line + self.text.count("\n")
        return Passage(text, self.source, start, line, *self[4:-1], self.headings if headings is None else headings)

    def overlaps(self, other: "Passage") -> bool:
        is_same_text = (self.source, self.speaker, self.turn) == (other.source, other.speaker, other.turn)
        return is_same_text and self.start < other.start + len(other.text) and other.start < self.start + len(self.text)

    def leads_to(self, other: "Passage") -> bool:
        """Whether `other` goes on where this ends, though perhaps on the next page or in the next section."""
        ours = (self.source, self.speaker, self.turn, self.start + len(self.text))
        return ours == (other.source, other.speaker, other.turn, other.start)


Entry = tuple[Passage, bytes]  # with its embedding, which may be empty


def cited(source: str, page: int | None, section: str | None) -> str:
    return source + (f", {section}" if section else "") + (f", page {page}" if page else "")
