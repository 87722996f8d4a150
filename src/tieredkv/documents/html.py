"""HTML as Markdown. turbohtml parses it as a browser does and writes it; we mend lists, tables and exponents."""

import io
import re
import unicodedata
from collections.abc import Iterator
from html import escape
from typing import IO, Any

from tieredkv.documents.decoding import decode, encoding_of
from tieredkv.documents.reading import Part, Reading

_UNSEEN = (
    "script, style, template, img, iframe, noembed, noframes, del, rt, rp, annotation, annotation-xml, desc, metadata"
)
_HEAD = 2**16  # bytes that may declare the encoding
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")
_ASCII_LABEL = re.compile(rb"""charset=["']?(us-)?ascii""", re.IGNORECASE)
_XHTML = re.compile(r"<\?xml|<html[^<>]*xmlns=")
_PREFIX = re.compile(r"(</?)(?:svg|m|mml|x?html):")
_SELF_CLOSED = re.compile(r"""<(?!br\b)([\w:-]++)((?:[^<>"'/]|"[^<"]*+"|'[^<']*+')*+)/>""")
_CDATA = re.compile(r"<!\[CDATA\[((?:(?!<!\[CDATA\[).)*?)]]>", re.DOTALL)
_EXPONENT = re.compile(r"[-+−–]?\d")
_INTEGER = re.compile(r"\s*([-+]?\d{1,9})")
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_INDENTED = "ul, ol, menu, blockquote"
_DEEPEST = 8  # levels of indent; the writer sets much deeper ones as HTML
_LONG_CELL = 2000  # characters; a longer cell is part of a page's frame
_WIDEST_SPAN = 1000  # columns, as in a browser
_REPEATED = 100  # characters; the text of a merged cell is repeated in each place, if it is no longer
_NO_BREAK_SPACE = re.compile("&(?:nbsp|#160|#x0*[aA]0);")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
# Two noncharacters pass through the writer, which would set a line break and a list's letters as HTML.
_BREAK, _LABEL = "\ufdd0", "\ufdd1"
_BREAKS = re.compile(f"{_BREAK}(?:[ \n]*{_BREAK})* ?\n*")


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    markup = decoded(file.read(), reading)
    if reading.suffix == ".xhtml" or _XHTML.search(markup, 0, 1024):
        markup = from_xhtml(markup)
    yield Part(markdown(markup) + "\n")


def decoded(data: bytes, reading: Reading) -> str:
    encoding = reading.encoding or _declared_encoding(data[:_HEAD])
    return "".join(decode(io.BytesIO(data), Reading(reading.name, encoding, reading.note)))


def _declared_encoding(head: bytes) -> str | None:
    import turbohtml

    if found := _XML_ENCODING.match(head):
        head = b"<meta charset=%s>" % found[1] + head
    page = turbohtml.parse(head)
    if page.encoding_confidence != "certain" or _ASCII_LABEL.search(head):
        return None
    return encoding_of(page.encoding or "")


def from_xhtml(markup: str) -> str:
    """Rewrites what HTML reads otherwise than XML: after `<script/>`, the whole page would be a script."""
    markup = _CDATA.sub(lambda found: escape(found[1]), markup)
    return _SELF_CLOSED.sub(r"<\1\2></\1>", _PREFIX.sub(r"\1", markup))


def markdown(markup: str, unseen: str = "svg") -> str:
    """The text that a browser shows, less what the CSS selector `unseen` matches."""
    from turbohtml import Markdown, parse

    markup = _NO_BREAK_SPACE.sub(" ", markup).replace("\xa0", " ")
    page: Any = parse(markup, positions=False).remove(f"{_UNSEEN}, {unseen}")
    _mend(page)
    options = Markdown(
        links=Markdown.Links(ignore=True),
        inline=Markdown.Inline(ignore_emphasis=True),  # marks and escapes would break up words
        escaping=Markdown.Escaping(mode="none", asterisks=False, underscores=False),
        strip=["code", "kbd", "samp", "tt"],
        converters={"table": _table},
    )
    text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), page.to_markdown(options))
    for mark in (f"- {_LABEL}", f"* {_LABEL}", _LABEL, "\xad"):
        text = text.replace(mark, "")
    text = text.replace(f" {_BREAK}", _BREAK).replace(f"\n\n{_BREAK}", _BREAK * 2)
    return _BREAKS.sub(lambda found: "\n" * min(2, len(found[0].replace(" ", ""))), text).strip("\n")


def _mend(page: Any) -> None:
    """Changes what the writer would drop, run together or set as HTML."""
    from turbohtml import Element, Text

    for element in page.select("head, title, option, textarea, legend, center"):
        element.tag = "div"
    for element in page.select("xmp, listing, plaintext"):
        element.tag = "pre"
    for element in page.select("button, mn, mrow"):  # in a formula, a half must not read as 12
        element.insert_before(Text(" "))
        element.insert_after(Text(" "))
    height = None
    for element in page.select("text, tspan[y], tspan[x][dy]"):  # the lines of SVG
        if element.tag == "text" or (element.previous_sibling is not None and element.attr("y", "") != height):
            element.insert_before(Text(_BREAK))
        height = element.attr("y")
    for element in page.select("sup"):
        if _EXPONENT.match(next(element.strings, "")):  # or a million would read as 106
            element.insert(0, Text("^"))
    for element in page.select("ol"):
        _number(element)
    depths: dict[Any, int] = {}
    for element in page.select(_INDENTED):
        depths[element] = depths.get(element.parent.closest(_INDENTED), 0) + 1
    for element, depth in depths.items():
        for each in [element, *_children(element, "li")] if depth > _DEEPEST else []:
            each.tag = "div"
    for element in page.select(f"{_HEADINGS}, ul > li"):
        if not any(element.stripped_strings):
            element.tag = "div"
    for element in page.select("table"):
        element.wrap(Element("div"))
        _dissolve_frame(element)
    for element in page.select(f"br:not(:is(pre, {_HEADINGS}) *)"):
        element.replace_with(Text(_BREAK))


def _children(element: Any, *tags: str) -> list[Any]:
    return [child for child in element.children if getattr(child, "tag", None) in tags]


def _integer(element: Any, attribute: str, default: int) -> int:
    found = _INTEGER.match(element.attr(attribute) or "")
    return int(found[1]) if found else default


def _number(ordered: Any) -> None:
    """Labels the items of a list that does not simply count from 1."""
    from turbohtml import Text

    items = _children(ordered, "li")
    if not any(each.matches("[start], [reversed], [type], [value]") for each in [ordered, *items]):
        return
    step = -1 if "reversed" in ordered.attrs else 1
    number = _integer(ordered, "start", len(items) if step < 0 else 1)
    ordered.tag = "ul"
    for item in items:
        number = _integer(item, "value", number)
        label = _label(number, item.attr("type") or ordered.attr("type"))
        first = next((child for child in item.children if child.text.strip()), item)
        (first if getattr(first, "tag", None) in ("p", "div") else item).insert(0, Text(f"{_LABEL}{label}. "))
        number += step


def _label(number: int, kind: str | None) -> str:
    label = ""
    if kind in ("a", "A"):
        while number > 0:
            number, letter = divmod(number - 1, 26)
            label = chr(ord("a") + letter) + label
    elif kind in ("i", "I") and 0 < number < 4000:
        for value, letters in _ROMAN.items():
            count, number = divmod(number, value)
            label += letters * count
    return (label.upper() if kind in ("A", "I") else label) or str(number)


def _row_groups(table: Any) -> list[list[Any]]:
    """The rows of each of the table's groups, with the head first, as a browser shows them."""
    return [_children(group, "tr") for tag in ("thead", "tbody", "tfoot") for group in _children(table, tag)]


def _dissolve_frame(table: Any) -> None:
    """Old pages and mail use tables for layout. Such a table's cells are ordinary blocks."""
    rows = [row for group in _row_groups(table) for row in group]
    cells = [cell for row in rows for cell in _children(row, "td", "th")]
    if len(rows) > 1 and any(cell.tag == "th" for cell in cells):
        return
    holds_blocks = table.select_one(f"table, pre, {_HEADINGS}") is not None
    if holds_blocks or len(cells) < 2 or any(len(cell.text) > _LONG_CELL for cell in cells):
        for element in [table, *_children(table, "caption", "thead", "tbody", "tfoot"), *rows, *cells]:
            element.tag = "div"


def _table(table: Any, _: str) -> str:
    """A merged cell is repeated in each place that it covers, so that each value stands under its heading."""
    rows, columns = [], set()  # a column counts if a cell starts in it: pages write colspan=100 for "all the rest"
    for group in _row_groups(table):
        above: dict[int, tuple[str, int]] = {}  # by column: a cell's text, and the rows that it has yet to cover
        for row in group:
            places, column = {place: (text, left - 1) for place, (text, left) in above.items() if left > 1}, 0
            for cell in _children(row, "td", "th"):
                while column in places:
                    column += 1
                text, height = _one_line(cell), _integer(cell, "rowspan", 1) or len(group)
                places[column] = (text, height)
                columns.add(column)
                for place in range(column + 1, column + min(_integer(cell, "colspan", 1), _WIDEST_SPAN)):
                    places[place] = (text if len(text) <= _REPEATED else "", height)
            rows.append([places.get(place, ("", 0))[0] for place in range(max(places, default=-1) + 1)])
            above = {place: (text * (len(text) <= _REPEATED), left) for place, (text, left) in places.items()}
    if rows := [[text for place, text in enumerate(row) if place in columns] for row in rows if any(row)]:
        width = max(map(len, rows))
        rows[:1] = [rows[0] + [""] * (width - len(rows[0])), ["---"] * width]
    captions = "".join(_one_line(caption) + "\n\n" for caption in _children(table, "caption"))
    return captions + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _one_line(cell: Any) -> str:
    return " ".join(cell.to_text().replace(_BREAK, " ").replace("|", "\\|").split())
