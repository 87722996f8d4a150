"""HTML as Markdown. turbohtml parses it as a browser does and writes it; we mend lists, tables and exponents."""

import io
import math
import re
import unicodedata
from collections.abc import Iterator
from html import escape
from typing import IO, Any

from turbohtml import Element, Markdown, Text, parse

from tieredkv.documents.decoding import decode, encoding_of
from tieredkv.documents.markdown import roman, table
from tieredkv.documents.reading import Part, Reading

_UNSEEN = "script, style, template, img, iframe, noembed, noframes, del, rt, rp, annotation-xml, desc, metadata"
_HEAD = 2**16  # bytes that may declare the encoding
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")
_ASCII_LABEL = re.compile(rb"""charset=["']?(us-)?ascii""", re.IGNORECASE)
_XHTML = re.compile(r"<\?xml|<html[^<>]*xmlns=")
_PREFIX = re.compile(r"(</?)(?:svg|m|mml|x?html):")
_SELF_CLOSED = re.compile(r"""<(?!br\b)([\w:-]++)((?:[^<>"'/]|"[^<"]*+"|'[^<']*+')*+)/>""")
_CDATA = re.compile(r"<!\[CDATA\[((?:(?!<!\[CDATA\[).)*?)]]>", re.DOTALL)
_FORMULAS = {"mfrac": "{}/{}", "msup": "{}^{}", "msub": "{}_{}", "msubsup": "{}_{}^{}", "msqrt": "√{}"}
_FORMULAS |= {"mroot": "{}^(1/{})", "munderover": "{}_{}^{}"}
_EXPONENT = re.compile(r"[-+−–]?\d")
_INTEGER = re.compile(r"\s*([-+]?\d{1,9})")
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_INDENTED = "ul, ol, menu, blockquote"
_DEEPEST = 8  # levels of indent; the writer sets much deeper ones as HTML
_LONG_CELL = 2000  # characters; a longer cell is part of a page's frame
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
    if found := _XML_ENCODING.match(head):
        head = b"<meta charset=%s>" % found[1] + head
    page = parse(head)
    if page.encoding_confidence != "certain" or _ASCII_LABEL.search(head):
        return None
    return encoding_of(page.encoding or "")


def from_xhtml(markup: str) -> str:
    """Rewrites what HTML reads otherwise than XML: after `<script/>`, the whole page would be a script."""
    markup = _CDATA.sub(lambda found: escape(found[1]), markup)
    return _SELF_CLOSED.sub(r"<\1\2></\1>", _PREFIX.sub(r"\1", markup))


def markdown(markup: str, unseen: str = "svg") -> str:
    """The text that a browser shows, less what the CSS selector `unseen` matches."""
    markup = _NO_BREAK_SPACE.sub(" ", markup).replace("\xa0", " ")
    page: Any = parse(markup, positions=False).remove(f"{_UNSEEN}, {unseen}")
    _mend_formulas(page)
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


def _mend_formulas(page: Any) -> None:
    """MathML gives way to the TeX that it was made from. With none, its roots, fractions and indexes get signs."""
    for formula in page.select("math"):
        tex = formula.select_one("annotation[encoding*=tex i]")
        if source := formula.attr("alttext") or (tex is not None and tex.text):
            formula.set_text(f"${source.strip()}$")
    page.remove("annotation")
    for element in reversed(page.select(", ".join([*_FORMULAS, "mfenced"]))):
        parts = ["".join(child.text.split()) for child in element.children if isinstance(child, Element)]
        if element.tag == "mfenced":
            inside = element.attr("separators", ",")[:1].join(parts)
            element.set_text(element.attr("open", "(") + inside + element.attr("close", ")"))
        else:
            parts = ["".join(parts)] if element.tag == "msqrt" else parts
            parts = [part if len(part) < 2 or part.isalnum() else f"({part})" for part in parts]
            element.set_text(" " + _FORMULAS[element.tag].format(*parts, "", "", "") + " ")


def _mend(page: Any) -> None:
    """Changes what the writer would drop, run together or set as HTML."""
    for element in page.select("head, title, option, textarea, legend, center"):
        element.tag = "div"
    for element in page.select("xmp, listing, plaintext"):
        element.tag = "pre"
    for element in page.select("button, mtd"):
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
    label = roman(number) if kind in ("i", "I") else ""
    while kind in ("a", "A") and number > 0:
        number, letter = divmod(number - 1, 26)
        label = chr(ord("a") + letter) + label
    return (label.upper() if kind in ("A", "I") else label) or str(number)


def _row_groups(element: Any) -> list[list[Any]]:
    """The rows of each of a table's groups, with the head first, as a browser shows them."""
    return [_children(group, "tr") for tag in ("thead", "tbody", "tfoot") for group in _children(element, tag)]


def _span(cell: Any, rows: int) -> tuple[int, int]:
    """The rows and columns that a cell covers, in a group of so many `rows`."""
    height, width = _integer(cell, "rowspan", 1) or rows, _integer(cell, "colspan", 1)
    return max(1, min(height, rows)), max(1, min(width, 1000))


def _dissolve_frame(element: Any) -> None:
    """Old pages and mail use tables for layout. Such a table's cells are ordinary blocks."""
    rows = [row for group in _row_groups(element) for row in group]
    cells = [cell for row in rows for cell in _children(row, "td", "th")]
    has_head = len(rows) > 1 and any(cell.tag == "th" for cell in cells)
    blocks = "table, pre, h1, h2" if len(cells) > len(rows) > 1 else f"table, pre, {_HEADINGS}"
    is_frame = not has_head and (
        len(cells) < 2 or element.select_one(blocks) is not None or any(len(cell.text) > _LONG_CELL for cell in cells)
    )
    places = sum(math.prod(_span(cell, len(rows))) for cell in cells)  # which can grow as the square of the page
    if is_frame or places > 5000 + 50 * len(cells):
        for each in [element, *_children(element, "caption", "thead", "tbody", "tfoot"), *rows, *cells]:
            each.tag = "div"


def _table(element: Any, _: str) -> str:
    """A merged cell is repeated in each place that it covers, so that each value stands under its heading."""
    grid: list[dict[int, str]] = []
    starts = set()  # a column counts if a cell starts in it: pages write colspan=100 for "all the rest"
    for group in _row_groups(element):
        rows: list[dict[int, str]] = [{} for _ in group]
        for number, row in enumerate(group):
            column = 0
            for cell in _children(row, "td", "th"):
                while column in rows[number]:
                    column += 1
                text, (height, width) = cell.to_text().replace(_BREAK, " ").strip(), _span(cell, len(group))
                for covered in rows[number : number + height]:
                    covered |= dict.fromkeys(range(column, column + width), text if len(text) <= _REPEATED else "")
                rows[number][column] = text
                starts.add(column)
        grid += [row for row in rows if any(row.values())]
    lines = [[row.get(column, "") for column in range(max(row) + 1) if column in starts] for row in grid]
    return "".join(caption.to_text().strip() + "\n\n" for caption in _children(element, "caption")) + table(lines)
