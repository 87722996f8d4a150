"""Word documents (.docx), with tracked changes as if accepted."""

import posixpath
import re
from collections.abc import Iterator
from typing import IO

from tieredkv.documents.layout import LINE, PARAGRAPH, SPACE, Layout
from tieredkv.documents.numbering import Elements, Numbering
from tieredkv.documents.package import Attributes, Package
from tieredkv.documents.reading import Part, Reading

_USUAL_BODY = "word/document.xml"
_LEFT_OUT = frozenset(
    {"del", "moveFrom", "pPrChange", "rPrChange", "tabs", "rt"}
)  # tabs are tab stops, and rt is furigana
_HEADING = re.compile(r"heading ?([1-6])", re.IGNORECASE)
_AROUND = {"num": ("(", ")"), "den": ("/(", ")"), "sup": ("^(", ")"), "sub": ("_(", ")")}  # the parts of a formula
_NOTE_PREFIXES = {"footnote": "", "endnote": "e"}


def body_of(package: Package) -> str | None:
    """The member with the main text, if this is a Word document."""
    bodies = [name for kind, name in _related(package, "") if kind == "officeDocument"]
    if bodies:
        return bodies[0] if bodies[0].lower().startswith("word/") else None
    return _USUAL_BODY if _USUAL_BODY in package else None


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    package = Package(file, reading)
    body = body_of(package) or _USUAL_BODY
    related = [(kind, name) for kind, name in _related(package, body) if name in package]
    order = ["header", "body", "footnotes", "endnotes", "footer"]
    members = {name: kind for kind in order for each, name in [("body", body), *sorted(related)] if each == kind}
    lists = {kind: package.elements(name) for kind, name in dict(related).items() if kind in ("styles", "numbering")}
    styles, numbering = _styles(lists.get("styles", [])), Numbering(lists.get("numbering", []))
    size, done, gap, margins = package.admit(members), 0, "", set()
    for name, kind in members.items():
        story, margin, has_text = _Story(styles, numbering), "", False
        for length in package.parse(name, story.start, story.end, story.text):
            done += length
            reading.done = done / size
            if kind in ("header", "footer"):
                margin += story.layout.take()
            elif text := story.layout.take():
                yield Part(text if has_text else gap + text)
                has_text = True
        if margin and margin not in margins:  # each section repeats them, for its first, odd and even pages
            margins.add(margin)
            yield Part(gap + margin)
            has_text = True
        if has_text:
            yield Part(LINE)
            gap = LINE


def _related(package: Package, name: str) -> list[tuple[str, str]]:
    """The kind and name of each member that `name` refers to."""
    folder, file = posixpath.split(name)
    listing = posixpath.join(folder, "_rels", f"{file}.rels")
    return [
        (found.get("Type", "").rpartition("/")[2], package.resolve(name, found["Target"]))
        for _, found in (package.elements(listing) if listing in package else [])
        if "Target" in found
    ]


def _styles(elements: Elements) -> dict[str, Attributes]:
    """What each style says of its paragraphs. Its id is in the language of the writer, but its name is in English."""
    styles: dict[str, Attributes] = {}
    style: Attributes = {}
    for tag, found in elements:
        if tag == "style":
            style = styles[found.get("styleId", "")] = {}
        elif tag in ("name", "basedOn", "numId", "ilvl"):
            style[tag] = found.get("val", "")
    return styles


class _Story:
    """The text of one member: the body, a header, the footnotes."""

    def __init__(self, styles: dict[str, Attributes], numbering: Numbering) -> None:
        self.layout = Layout()
        self._styles, self._numbering = styles, numbering
        self._paragraph: Attributes = {}
        self._is_raised = False
        self._around_boxes: list[tuple[Layout, list[str], str]] = []
        self._boxes: list[str] = []  # set after their paragraph, whose sentence they would cut
        self._gap_after = PARAGRAPH
        self._depth_left_out = 0
        self._in_text = False
        self._texts = 0
        self._texts_before_choice: list[int] = []

    def start(self, name: str, attributes: Attributes) -> None:
        if self._depth_left_out or name in _LEFT_OUT or (name == "Fallback" and self._choice_had_text()):
            self._depth_left_out += 1
            if name in ("del", "moveFrom"):
                self._paragraph["removed"] = name
        elif name == "t":
            self._in_text = True
        elif name == "p":
            self._paragraph, self._gap_after = {}, PARAGRAPH
        elif name in ("pStyle", "numId", "ilvl"):
            self._paragraph[name] = attributes.get("val", "")
        elif name in ("r", "vertAlign"):
            self._is_raised = attributes.get("val") == "superscript"
        elif name in _AROUND:
            self.layout.write(_AROUND[name][0])
        elif name in ("tab", "ptab"):
            self.layout.gap(SPACE)
        elif name in ("br", "cr"):
            self.layout.line_break()
        elif name == "noBreakHyphen":
            self.layout.write("-")
        elif name == "tc":
            self.layout.start_cell()
        elif name == "tbl":
            self.layout.table_edge()
        elif name.removesuffix("Reference") in _NOTE_PREFIXES:
            self._label_note(name, attributes.get("id", ""))
        elif name == "AlternateContent":
            self._texts_before_choice.append(self._texts)
        elif name == "txbxContent":
            self._around_boxes.append((self.layout, self._boxes, self._gap_after))
            self.layout, self._boxes = Layout(), []

    def end(self, name: str) -> None:
        if self._depth_left_out:
            self._depth_left_out -= 1
        elif name == "t":
            self._in_text = False
        elif name == "p":
            self._end_paragraph()
        elif name == "pPr":
            self._mark_paragraph()
        elif name in _AROUND:
            self.layout.write(_AROUND[name][1])
        elif name == "tr":
            self.layout.row_edge()
        elif name == "tbl":
            self.layout.table_edge()
        elif name == "AlternateContent":
            self._texts_before_choice.pop()
        elif name == "txbxContent":
            box = self.layout.take()
            self.layout, self._boxes, self._gap_after = self._around_boxes.pop()
            self._boxes.append(box)

    def text(self, text: str) -> None:
        if self._in_text:
            self._texts += 1
            self.layout.write(text, self._is_raised)

    def _choice_had_text(self) -> bool:
        """A text box is stored twice, for new readers and for old. An emoji is text only in the form for old ones."""
        return bool(self._texts_before_choice) and self._texts > self._texts_before_choice[-1]

    def _mark_paragraph(self) -> None:
        if "removed" in self._paragraph:  # said among its settings, it is the paragraph's end that was removed
            self._gap_after = SPACE
            return
        style_id = self._paragraph.get("pStyle", "")
        style = self._styles.get(style_id, {})
        settings = self._styles.get(style.get("basedOn", ""), {}) | style | self._paragraph
        list_id = settings.get("numId", "0")
        label = "" if list_id == "0" else self._numbering.next_label(list_id, settings.get("ilvl"))
        if heading := _HEADING.fullmatch(style.get("name", style_id)):
            self.layout.gap(PARAGRAPH)
            self.layout.mark("#" * int(heading[1]) + " " + label.lstrip())
        elif label:
            self.layout.mark(label)
            self._gap_after = LINE

    def _label_note(self, name: str, number: str) -> None:
        label = f"[^{_NOTE_PREFIXES[name.removesuffix('Reference')]}{number}]"
        if name.endswith("Reference"):
            self.layout.write(label)
        else:
            self.layout.mark(f"{label}:")

    def _end_paragraph(self) -> None:
        self.layout.mark("")
        for box in self._boxes:
            self.layout.gap(PARAGRAPH)
            self.layout.write(box)
        self._boxes.clear()
        self.layout.gap(self._gap_after)
