"""Rewrites what anydoc would drop or misread in slides, sheets, OpenDocument and RTF."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from lxml import etree

from tieredkv.documents.office.source import SLIDE, Source, add_margins, attribute
from tieredkv.documents.office.symbols import RAISED, shown
from tieredkv.documents.reading import EmptyError

BATCH = 2**21  # bytes of a sheet's XML that are read at once
_CELL = re.compile(rb'(<(?:\w+:)?c\s(?:[^<>]*?\s)?r="[A-Z]+)(\d+)("[^<>]*>)')
_UNPLACED_CELL = re.compile(rb'<(?:\w+:)?c(?=[\s/>])(?![^<>]*\sr="[A-Z]+\d+")')  # it follows the one before
_HIDING = re.compile(rb'(<(?:\w+:)?(?:row|col)\s[^<>]*?)\bhidden="\w+"')
_RTF_FONT = re.compile(
    rb"\\f(\d+)\\(?:[^{};]|\{[^{}]*\}){0,200}?(?<![A-Za-z] )(Symbol|Wingdings(?: [23])?|Webdings)\s*[;{]"
)
_RTF_SYMBOL = re.compile(rb'SYMBOL (\d{1,5}) \\\\f "([^"]{1,40})"[^{}]{0,40}\}+\s*\{\\fldrslt(?=(?:\\\w+| )*+\})')
_RTF_CHARACTER = rb"\\u(-?\d+) ?(?:\\'..|\?)?|\\'([0-9a-fA-F]{2})|[^\\{}]"
_ODF = "urn:oasis:names:tc:opendocument:xmlns"
_DRAW, _TEXT = f"{{{_ODF}:drawing:1.0}}", f"{{{_ODF}:text:1.0}}"
_ODP_MARK = f"""<d:frame xmlns:d="{_ODF}:drawing:1.0" xmlns:p="{_ODF}:presentation:1.0" p:class="title">
<d:text-box><p xmlns="{_ODF}:text:1.0">{SLIDE}</p></d:text-box></d:frame>"""
_PPTX_MARK = f"""<sp xmlns="%s"><txBody><p xmlns="http://schemas.openxmlformats.org/drawingml/2006/main">
<pPr><buNone/></pPr><r><t>{SLIDE}</t></r></p></txBody></sp>"""


def pptx(source: Source) -> None:
    main = source.main("ppt/presentation.xml")
    related = source.related(main)
    if not (entries := source.xml(main).findall("{*}sldIdLst/{*}sldId")):
        raise EmptyError.because(source.reading.name, "is empty: it has no slides")
    for entry in entries:
        name = related.get(attribute(entry, "id"), ("", ""))[1]
        slide = source.xml(name)
        if (shapes := slide.find("{*}cSld/{*}spTree")) is None:
            raise source.reading.refusal("is broken: a slide is missing")
        for footer in slide.findall(".//{*}ph[@type='ftr']"):  # as an ordinary shape, it is read
            footer.getparent().remove(footer)
        for settings in slide.iter("{*}rPr"):
            font, symbols = (settings.find(f"{{*}}{tag}[@typeface]") for tag in ("latin", "sym"))
            for text in settings.itersiblings("{*}t"):
                words = shown(text.text or "", "" if font is None else font.get("typeface"))
                if symbols is not None:  # this font is only for the private codes
                    words = "".join(shown(each, symbols.get("typeface")) if each > "\uf000" else each for each in words)
                text.text = RAISED * (settings.get("baseline", "0")[:1] not in "0-") + words
        shapes.insert(0, etree.fromstring(_PPTX_MARK % etree.QName(shapes).namespace))
        source.store(name, slide)


def xlsx(source: Source) -> None:
    main = source.main("xl/workbook.xml")
    if main.endswith(".bin"):
        return
    workbook = source.xml(main)
    for sheet in workbook.iter("{*}sheet"):
        source.sheet = source.sheet or sheet.get("name")
        sheet.attrib.pop("state", None)
    source.store(main, workbook)
    drawings = b"".join(data for name, data in source.members.items() if "/drawings/" in name)
    related = source.related(main).values()
    strings = source.members.get(dict(related).get("sharedStrings", ""), b"")  # which are read again with each batch
    for name in {name for kind, name in related if kind == "worksheet"}:
        if name not in source.members:
            raise source.reading.refusal("is broken: a sheet is missing")
        sheet = _HIDING.sub(rb"\1", source.members.pop(name))
        if re.search(rb"</(?:\w+:)?f>(?!\s*<(?:\w+:)?v[\s>](?!/|</))", re.sub(rb't="str"[^<>]*><f.*?f>', b"", sheet)):
            source.unread.add("formulas that were saved without a value")
        can_move = b'"Checkbox"' not in drawings and not _UNPLACED_CELL.search(sheet)
        for number, batch in enumerate(_batches(sheet, max(BATCH, len(strings)))):
            source.batches[number][name] = _closed_up(batch) if can_move else batch


def _batches(sheet: bytes, size: int) -> Iterator[bytes]:
    """Sheets that each have the first row and some of the others. anydoc needs 70 times the XML's size in memory."""
    ends = [found.end() for found in re.finditer(rb"</(?:\w+:)?row>", sheet)] or [0]
    cuts = [ends[0], *{(end - ends[0]) // size: end for end in ends}.values()]
    for start, end in pairwise(cuts):
        yield sheet[: ends[0]] + sheet[start:end] + sheet[ends[-1] :]


def _closed_up(sheet: bytes) -> bytes:
    """With no empty rows, for which anydoc would make cells, and with no cells merged."""
    rows: dict[bytes, int] = {}

    def moved(cell: re.Match[bytes]) -> bytes:
        start, row, end = cell.groups()
        return b"" if end.endswith(b"/>") else b"%s%d%s" % (start, rows.setdefault(row, len(rows) + 1), end)

    return re.sub(rb"(<(?:\w+:)?mergeCell\s+)ref=", rb"\1was=", _CELL.sub(moved, sheet))


def open_document(source: Source) -> None:
    if b"encryption-data" in source.members.get("META-INF/manifest.xml", b""):
        return  # anydoc refuses it
    content, styles = source.xml("content.xml"), source.xml("styles.xml")
    for page in content.iterfind("{*}body/{*}presentation/{*}page"):
        page.insert(0, etree.fromstring(_ODP_MARK))
    source.sheet = attribute(content.find("{*}body/{*}spreadsheet/{*}table"), "name") or None
    for row in content.iter("{*}table-row"):
        if row.find(".//{*}p") is None:
            row.attrib.pop(f"{{{_ODF}:table:1.0}}number-rows-repeated", None)
    for body in content.iterfind("{*}body/{*}text"):
        margins = [(etree.QName(each).localname, each) for each in styles.iterfind(".//{*}master-page/*")]
        add_margins(body, [(kind, each) for kind, each in margins if kind.startswith(("header", "footer"))])
        for frame in body.findall(f"{_DRAW}*"):  # anchored to a page, where anydoc does not look
            frame.addprevious(paragraph := etree.Element(f"{_TEXT}p"))
            paragraph.append(frame)
        for shape in body.findall(f".//{_DRAW}*[{_TEXT}p]"):  # anydoc would run its text into the sentence around it
            if shape.tag != f"{_DRAW}text-box" and "".join(shape.itertext()).strip():
                box = etree.Element(f"{_DRAW}text-box")
                box.extend(list(shape))
                shape[:], shape.tag = [box], f"{_DRAW}frame"
    etree.strip_elements(content, "{*}annotation", "{*}page-number", with_tail=False)
    for block in content.iter("{*}numbered-paragraph", "{*}table-index", "{*}user-index", "{*}object-index"):
        block.tag = f"{_TEXT}section"
    every = [*styles.iter("{*}text-properties"), *content.iter("{*}text-properties")]
    by_style = {attribute(settings.getparent(), "name"): settings for settings in every}
    for span in content.iter("{*}span"):
        settings = by_style.get(attribute(span, "style-name"))
        mark = RAISED * bool(re.match("super|[1-9]", attribute(settings, "text-position")))
        span.text = mark + shown(span.text or "", re.sub(r"(?<=[a-z])\d+$", "", attribute(settings, "font-name")))
    source.store("content.xml", content)


def rtf(source: Source) -> None:
    data = source.data[source.data.index(b"{") :]
    if b"\\*\\annotation" in data:
        source.unread.add("comments")
    replacements = {b"super": _escaped(RAISED), b"deleted": rb"\atnid "}  # anydoc skips what follows atnid
    data = re.sub(rb"(?<!\\)\\up[1-9]\d*", rb"\\super", data)  # raised by hand
    words = rb"\\\\|\\(super|deleted|(?:header|footer)[lrf]?)(?![a-z0-9]) ?"
    data = re.sub(words, lambda word: replacements.get(word[1], b"") if word[1] else word[0], data)
    data = re.sub(rb"(?i)(\\s(?:next|basedon|link)\d+[^{};]{0,999}? )heading ([1-6]);", _outlined, data)
    data = _RTF_SYMBOL.sub(lambda it: it[0] + _escaped(shown(chr(int(it[1])), it[2].decode("latin-1"))), data)
    for number, font in dict(_RTF_FONT.findall(data)).items():
        runs = rb"(\\f%s(?!\d)(?: ?[\r\n]*\\(?![fu]-?\d|plain)[a-z]+-?\d*+)*+ ?)((?:%s)+)" % (number, _RTF_CHARACTER)
        data = re.sub(runs, partial(_rtf_symbols, font.decode()), data)
    source.data = data


def _outlined(style: re.Match[bytes]) -> bytes:
    return rb"%s\outlinelevel%d heading %s;" % (style[1], int(style[2]) - 1, style[2])


def _rtf_symbols(font: str, run: re.Match[bytes]) -> bytes:
    codes = [
        int(each[1]) % 2**16 if each[1] else int(each[2], 16) if each[2] else each[0][0]
        for each in re.finditer(_RTF_CHARACTER, run[2])
    ]
    return run[1] + _escaped(shown("".join(chr(code) for code in codes if code >= 0x20), font))


def _escaped(text: str) -> bytes:
    units = memoryview(text.encode("utf-16", "surrogatepass")).cast("H")[1:]
    return rb"{\uc0%s}" % b"".join(rb"\u%d" % unit for unit in units)
