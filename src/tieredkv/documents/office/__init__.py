"""Word, PowerPoint, Excel, OpenDocument and RTF, through anydoc.

Only its `to_document` is called. That is native code, with no way to the upload that its `to_markdown` offers.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import anydoc

from tieredkv.documents import html, mail, plain
from tieredkv.documents.office import docx, legacy, mends
from tieredkv.documents.office.markdown import Writer
from tieredkv.documents.office.source import CHUNK, PADDED, SLIDE, Source
from tieredkv.documents.reading import Part, Reading

_MENDS = {"docx": docx.mend, "pptx": mends.pptx, "xlsx": mends.xlsx}
_MENDS |= dict.fromkeys(["odt", "odp", "ods"], mends.open_document)
_ENCRYPTED = "is encrypted: save a copy without the password"
_UNREAD = [  # what anydoc leaves out, with the members that show it, and by which bytes
    ("comments", r".*omment.*\.xml", rb"<(\w+:)?(comment|cm)\s"),
    ("comments", r"content\.xml", rb"<office\w*:annotation[\s>]"),
    ("charts", r"xl/charts/.*|.*/chartEx.*|Object.*/content\.xml", rb"chartSpace|<chart:chart"),
    ("embedded objects", r".*\.rels|META-INF/manifest\.xml", rb"/oleObject\"|\.oleobject"),
    ("embedded objects", r"word/.*|ppt/slides/.*", rb":(OLEObject|oleObj)\b"),
    ("text boxes", r"xl/drawings/.*", rb":t>"),
    ("footers", r"content\.xml", rb":footer-decl[^<>]*[^/]>[^<]"),
    ("any hidden sheets, rows and columns", r"xl/workbook\.bin", rb""),
]
_BY_FOLDER: dict[str, anydoc.Format] = {"word": "docx", "ppt": "pptx", "xl": "xlsx"}


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    file.seek(0)
    source = Source(file.read(), reading)
    kind, gap = _mend(source), ""
    texts: defaultdict[str | None, list[str]] = defaultdict(list)
    for data in source.packed():
        document = _parsed(data, kind, reading)
        writer = Writer(document, struck_is_raised=kind == "doc")
        for section, blocks in _sections(document, kind, source.sheet, writer):
            texts[section].append(writer.blocks(blocks))
        texts[None].append(writer.notes())
    for section, pieces in texts.items():
        text = "\n\n".join(filter(None, pieces))
        text = re.sub(rf"{CHUNK}(\d+){CHUNK}", lambda index: _chunk(source, int(index[1])), text)
        text = re.sub(rf"{PADDED}(\d*)", lambda number: number[1].zfill(2), text)
        if re.search("[\uf020-\uf0ff\ufffd]", text):
            source.unread.add("some symbols")
        if text:
            heading = f"## {section.removeprefix('sheet ')}\n\n" if section and section.startswith("sheet ") else ""
            yield Part(f"{gap}{heading}{text}\n", section=section)
            gap = "\n"
    if source.unread:
        reading.note(f"{reading.name} was read without {', '.join(sorted(source.unread))}")


def _mend(source: Source) -> anydoc.Format:
    """Gives the format, in which "xlsx" stands for .xls too."""
    if source.data.startswith(b"PK"):
        source.unpack()
        # anydoc may parse the whole text to tell the format.
        kind = _BY_FOLDER.get(source.main("").partition("/")[0]) or anydoc.format_from_bytes(source.data)
        if kind is None or kind not in _MENDS:
            raise source.reading.refusal("is a zip archive, not a document that can be read: unpack it first")
        for what, names, sign in _UNREAD:
            if any(re.fullmatch(names, name) and re.search(sign, data) for name, data in source.members.items()):
                source.unread.add(what)
        _MENDS[kind](source)
    elif source.data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{\\rtf"):
        kind = "rtf"
        mends.rtf(source)
    elif kind := anydoc.format_from_bytes(source.data):
        try:
            legacy.mend(source)
        except OSError:  # olefile is stricter than anydoc
            source.unread.add("some of its details, since it is damaged")
    elif "EncryptedPackage".encode("utf-16-le") in source.data:
        raise source.reading.refusal(_ENCRYPTED)
    else:
        raise source.reading.refusal("is broken, or in an old format that is not Word's, Excel's or PowerPoint's")
    return kind


def _parsed(data: bytes, kind: anydoc.Format, reading: Reading) -> anydoc.Document:
    try:
        return anydoc.to_document(data, kind)
    except anydoc.EncryptedError:
        raise reading.refusal(_ENCRYPTED) from None
    except anydoc.ResourceLimitError as error:
        raise reading.refusal(f"is too large to read: {error}") from None


def _sections(
    document: anydoc.Document, kind: str, sheet: str | None, writer: Writer
) -> list[tuple[str | None, list[anydoc.Block]]]:
    sections: list[tuple[str | None, list[anydoc.Block]]] = [(sheet and f"sheet {sheet}", [])]
    for block in document.blocks:
        if kind in ("xlsx", "ods") and block.kind == "heading":
            sections.append((f"sheet {writer.line(block.content)}", []))
        elif kind in ("pptx", "odp", "ppt") and writer.line(block.content) == SLIDE:
            sections.append((f"slide {len(sections)}", []))
        else:
            sections[-1][1].append(block)
    return sections


def _chunk(source: Source, index: int) -> str:
    """Word can hold another document whole: its own, RTF, a web page, a web archive or a text."""
    data = source.chunks[index]
    if not data:
        source.unread.add("an inserted document")
    if data.startswith((b"PK\x03\x04", b"{\\rtf")):
        reader = read
    elif re.search(rb"(?im)^MIME-Version:", data[:1000]):
        reader = mail.read
    else:
        is_page = re.search(rb"(?i)</[a-z]\w*>|<(html|body|p|br)[\s/>]", data.replace(b"\0", b""))
        reader = html.read if is_page else plain.read
    return "".join(part.text for part in reader(io.BytesIO(data), replace(source.reading, encoding=None))).strip()
