"""HTML, as the text that a browser shows."""

import codecs
import re
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from typing import IO

from tieredkv.documents.decoding import decode, is_encoding
from tieredkv.documents.layout import LINE, PARAGRAPH, SPACE, Layout
from tieredkv.documents.reading import Part, Reading

UNSEEN = frozenset({"script", "style", "template", "svg", "iframe", "del", "rt", "rp", "annotation", "annotation-xml"})
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_PARAGRAPHS = "address article aside blockquote body details dl fieldset figure footer form header hr main nav p pre"
_LINES = "caption center dd div dt figcaption legend li option summary textarea"
_GAPS = {
    **dict.fromkeys([*_PARAGRAPHS.split(), "section", "title", *_HEADINGS], PARAGRAPH),
    **dict.fromkeys(_LINES.split(), LINE),
    **dict.fromkeys(["button", "mn", "mrow"], SPACE),  # in a formula, a half must not read as 12
}
_SPACES = re.compile(r"[ \t\n\r\f\xa0]+")
_UNFINISHED_TAG = re.compile(r"<[a-zA-Z/!?]")

# Browsers read these labels as a wider encoding, and pages rely on it.
_AS_BROWSERS_READ = {"iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932"}
_AS_BROWSERS_READ |= {"euc_kr": "cp949", "iso8859-9": "cp1254"}
_SAY_NOTHING = ("ascii", "utf-8", "utf-16", "utf-32")  # the default, or false, since the label could be read


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    for text in shown_text(decode(file, reading, declared_encoding)):
        yield Part(text)


def declared_encoding(head: bytes) -> str | None:
    from bs4.dammit import EncodingDetector

    # The library's search for <meta> takes quadratic time, but the head is short.
    label = EncodingDetector.find_declared_encoding(head, is_html=True, search_entire_document=True)
    if label is None or not is_encoding(label):
        return None
    name = codecs.lookup(label).name
    return None if name.startswith(_SAY_NOTHING) else _AS_BROWSERS_READ.get(name, name)


def shown_text(markup: Iterable[str], unseen: frozenset[str] = UNSEEN) -> Iterator[str]:
    parser, waiting = _Parser(unseen), ""
    for stretch in markup:
        waiting += stretch
        # The parser starts an unfinished tag again at each feed, and one with a picture in it has megabytes.
        if len(waiting) >= len(parser.rawdata):
            parser.feed(waiting)
            waiting = ""
            yield parser.layout.take()
    parser.feed(waiting)
    parser.close()
    yield parser.layout.finish()


class _Parser(HTMLParser):
    """Builds no tree, so neither the size of a page nor the tags that it leaves open matter."""

    def __init__(self, unseen: frozenset[str]) -> None:
        super().__init__()
        self.layout = Layout()
        self._unseen = unseen
        self._open_unseen: list[str] = []  # the outermost one, and those of its kind inside it
        self._lists: list[int | None] = []  # the next number of each open list, or None for bullets
        self._is_raised = False
        self._open_pre = 0
        self._pre_newlines: int | None = None  # held back, since those at the edges of <pre> are not its text

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._open_unseen:
            if tag == self._open_unseen[0] and tag not in ("rt", "rp"):
                self._open_unseen.append(tag)
            return
        if tag in self._unseen:
            self._open_unseen.append(tag)
            return
        self._edge(tag)
        if tag in _HEADINGS:
            self.layout.mark(_HEADINGS[tag])
        elif tag in ("td", "th"):
            self.layout.start_cell()
        elif tag == "sup":
            self._is_raised = True
        elif tag == "br":
            self.layout.line_break()
        elif tag in ("ul", "ol"):
            start = dict(attrs).get("start") or ""
            self._lists.append(None if tag == "ul" else int(start) if start.isdecimal() and len(start) < 10 else 1)
        elif tag == "li":
            self._start_item()
        elif tag == "pre":
            self._open_pre, self._pre_newlines = self._open_pre + 1, None

    def handle_endtag(self, tag: str) -> None:
        if self._open_unseen:
            if tag == self._open_unseen[0] or (tag == "ruby" and self._open_unseen[0] in ("rt", "rp")):
                self._open_unseen.pop()
            return
        if tag in ("ul", "ol") and self._lists:
            self._lists.pop()
        elif tag == "pre" and self._open_pre:
            self._open_pre -= 1
        elif tag == "sup":
            self._is_raised = False
        elif tag == "li" or tag in _HEADINGS:
            self.layout.mark("")
        self._edge(tag)

    def handle_data(self, data: str) -> None:
        if self._open_unseen:
            return
        if self._open_pre:
            self._write_preformatted(data)
            return
        text = _SPACES.sub(" ", data).replace("\xad", "")
        if text.startswith(" "):
            self.layout.gap(SPACE)
        self.layout.write(text.strip(" "), self._is_raised)
        if text.endswith(" "):
            self.layout.gap(SPACE)

    def unknown_decl(self, data: str) -> None:
        if data.startswith("CDATA["):
            self.handle_data(data.removeprefix("CDATA["))

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        try:
            return super().parse_marked_section(i, report)
        except AssertionError:  # older Pythons assert on a malformed <![, which to a browser is a comment
            return self.parse_bogus_comment(i)

    def close(self) -> None:
        # A browser drops a tag that the file ends in. Older Pythons take quadratic time to make text of it.
        if _UNFINISHED_TAG.match(self.rawdata) and ">" not in self.rawdata:
            self.rawdata = ""
        super().close()

    def _edge(self, tag: str) -> None:
        if tag in _GAPS:
            self.layout.gap(_GAPS[tag])
        elif tag in ("ul", "ol"):
            self.layout.gap(LINE if self._lists else PARAGRAPH)
        elif tag == "tr":
            self.layout.row_edge()
        elif tag == "table":
            self.layout.table_edge()

    def _start_item(self) -> None:
        number = self._lists[-1] if self._lists else None
        indent = "  " * min(len(self._lists) - 1, 8)
        self.layout.mark(indent + ("- " if number is None else f"{number}. "))
        if number is not None:
            self._lists[-1] = number + 1

    def _write_preformatted(self, data: str) -> None:
        data = data.lstrip("\n") if self._pre_newlines is None else "\n" * self._pre_newlines + data
        if data:
            text = data.rstrip("\n")
            self.layout.write(text)
            self._pre_newlines = len(data) - len(text)
