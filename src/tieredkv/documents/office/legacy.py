"""Rewrites what anydoc would drop or misread in .doc, .xls and .ppt. Offsets are from [MS-DOC], [MS-XLS], [MS-PPT]."""

import io
from collections.abc import Iterator
from struct import pack, pack_into, unpack_from

import olefile

from tieredkv.documents.office.source import SLIDE, Source
from tieredkv.documents.office.symbols import is_symbolic, shown

_DELETED, _STRUCK, _POSITION, _FONT, _SYMBOL = 0x0800, 0x0837, 0x2A48, 0x4A4F, 0x6A09  # properties of a run
_PASSWORD, _SHEET, _ROW, _COLUMN, _TEXT_BOX, _CHART = 0x2F, 0x85, 0x208, 0x7D, 0x1B6, 0x1002  # records of a workbook
_DOCUMENT, _SLIDE_LIST, _SLIDE_ENTRY = 0x3E8, 0xFF0, 0x3F3  # records of a presentation
_SLIDE_TITLE = pack("<HHIIHHIH", 0, 0xF9F, 4, 0, 0, 0xFA0, 2, ord(SLIDE))  # a TextHeaderAtom and a TextCharsAtom


def mend(source: Source) -> None:
    mends = {"WordDocument": _doc, "Workbook": _xls, "Book": _xls, "PowerPoint Document": _ppt}
    with olefile.OleFileIO(file := io.BytesIO(source.data)) as container:
        for name, mend_stream in mends.items():
            if container.exists(name):
                stream = bytearray(container.openstream(name).read())
                mend_stream(stream, container, source)
                container.write_stream(name, bytes(stream))
        source.data = file.getvalue()


def _doc(stream: bytearray, container: olefile.OleFileIO, source: Source) -> None:
    if stream[0x0B] & 1:
        return  # anydoc refuses it as encrypted
    if stream[:2] != b"\xec\xa5":
        raise source.reading.refusal("is from Word 95 or earlier, which is not read: save it as .docx")
    lengths = unpack_from("<8I", stream, 0x4C)  # of the body, and of the other texts that follow it
    _, footnotes, margins, _, comments, endnotes, boxes, _ = lengths
    if comments:
        source.unread.add("comments")
    if not (footnotes or comments or endnotes):
        pack_into("<8I", stream, 0x4C, sum(lengths), *[0] * 7)
    elif margins or boxes:
        source.unread.add("any headers, footers and text boxes")
    table = container.openstream("1Table" if stream[0x0B] & 2 else "0Table").read()
    fonts, (at, size) = [], unpack_from("<II", stream, 0x112)
    entries = table[at + 4 : at + size]
    while entries:
        fonts.append(entries[40 : entries[0] + 1].decode("utf-16-le", "ignore").partition("\0")[0])
        entries = entries[entries[0] + 1 :]
    for start, end, places in _runs(stream, table):
        values = {code: unpack_from("<H", stream, at)[0] for code, at in places.items()}
        if _STRUCK in places:
            stream[places[_STRUCK]] = 0
        if values.get(_POSITION, 0) & 0xFF == 1:  # anydoc does not report raised text, but it does struck text
            pack_into("<H", stream, places[_POSITION] - 2, _STRUCK)
        font = values.get(_SYMBOL, values.get(_FONT, len(fonts)))
        if values.get(_DELETED, 0) & 1:
            stream[start:end] = bytes(end - start)
        elif font < len(fonts) and (_SYMBOL in places or is_symbolic(fonts[font])):
            is_wide = (end - start) % 2 == 0 and set(stream[start + 1 : end : 2]) <= {0, 0xF0}
            text = stream[start:end].decode("utf-16-le" if is_wide else "latin-1")
            if _SYMBOL in places:
                text = text.replace("(", chr(unpack_from("<H", stream, places[_SYMBOL] + 2)[0]))
            data = shown(text, fonts[font]).encode("utf-16-le" if is_wide else "cp1252", "ignore")
            if len(data) == end - start:
                stream[start:end] = data
            else:
                source.unread.add("some symbols")


def _runs(stream: bytearray, table: bytes) -> Iterator[tuple[int, int, dict[int, int]]]:
    """Where each run of text starts and ends, and where the value of each of its properties is."""
    index, size = unpack_from("<II", stream, 0xFA)
    pages = size // 8
    for number in unpack_from(f"<{pages}I", table, index + 4 * (pages + 1)) if pages else []:
        page = 512 * (number & 0x3FFFFF)
        count = stream[page + 511]
        for run in range(count):
            first = page + 2 * stream[page + 4 * (count + 1) + run]
            at, places = first + 1, {}
            while first > page and at + 2 <= first + stream[first]:
                (code,) = unpack_from("<H", stream, at)
                places[code] = at + 2
                at += 2 + [1, 1, 2, 4, 2, 2, 1 + stream[at + 2], 3][code >> 13]
            start, end = unpack_from("<II", stream, page + 4 * run)
            if start < end <= len(stream):
                yield start, end, places


def _xls(stream: bytearray, container: olefile.OleFileIO, source: Source) -> None:
    """Shows what is hidden."""
    at = 0
    while at + 4 <= len(stream):
        kind, size = unpack_from("<HH", stream, at)
        body, at = at + 4, at + 4 + size
        if kind == _PASSWORD or at > len(stream):
            return
        if kind == _SHEET and size > 8 and stream[body + 5] == 0:
            stream[body + 4] = 0
            name = stream[body + 8 : at].decode("utf-16-le" if stream[body + 7] & 1 else "latin-1", "replace")
            if stream[5] < 6:  # Excel 95 has no Unicode
                name = stream[body + 7 : at].decode("cp1252", "replace")
            source.sheet = source.sheet or name
        elif kind == _ROW and size > 12:
            stream[body + 12] &= ~0x20
        elif kind == _COLUMN and size > 8:
            stream[body + 8] &= ~1
        elif kind in (_TEXT_BOX, _CHART):
            source.unread.add("charts" if kind == _CHART else "text boxes and comments")


def _ppt(stream: bytearray, container: olefile.OleFileIO, source: Source) -> None:
    """Marks each slide in the list of slides. The room comes from the records beside the lists, which anydoc skips."""
    source.unread.add("any charts, comments and footers, or the form of tables, exponents and symbols")
    for _, kind, start, end in _records(stream, 0, len(stream)):
        lists = b""
        for version, inner, first, last in _records(stream, start, end) if kind == _DOCUMENT else []:
            if inner == _SLIDE_LIST:
                mark = _SLIDE_TITLE if version >> 4 == 0 else b""  # the other lists are of masters and notes
                entries = _records(stream, first, last)
                body = b"".join(stream[at - 8 : to] + mark * (each == _SLIDE_ENTRY) for _, each, at, to in entries)
                lists += pack("<HHI", version, inner, len(body)) + body
        if lists and len(lists) <= end - start:
            stream[start:end] = lists.ljust(end - start, b"\0")


def _records(stream: bytearray, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    while at + 8 <= end:
        version, kind, size = unpack_from("<HHI", stream, at)
        if (at := at + 8 + size) <= end:
            yield version, kind, at - size, at
