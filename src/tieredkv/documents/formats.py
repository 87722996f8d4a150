"""Which reader a file needs. What it holds counts for more than its name."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from tieredkv.documents import epub, html, pdf, plain, word
from tieredkv.documents.package import Package
from tieredkv.documents.reading import Part, Reading

HEAD = 1024  # a PDF's signature may come this late

_PDF_START = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-\d\.\d[ \t]*[\r\n%]")
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype\s+html|html)[\s>]", re.I)
_ZIP_START = b"PK\x03\x04"
_OLD_OFFICE_START = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_HTML_SUFFIXES = {".html", ".htm", ".xhtml"}
_WORD_SUFFIXES = {".docx", ".docm", ".dotx"}
_BINARY_KINDS = {".pdf": "a PDF", ".epub": "an EPUB book"} | dict.fromkeys(_WORD_SUFFIXES, "a Word document")
_OTHER_PACKAGES = {
    "xl/workbook.xml": "an Excel workbook, which is not read: save it as CSV",
    "ppt/presentation.xml": "a PowerPoint file, which is not read: save it as PDF",
    "content.xml": "an OpenDocument file, which is not read: save it as .docx or PDF",
}


@dataclass(frozen=True)
class Format:
    read: Callable[[IO[bytes], Reading], Iterator[Part]]
    seeks: bool = False


def _read_zipped(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    package = Package(file, reading)
    if epub.CONTAINER in package:
        return epub.read(file, reading)
    if word.body_of(package):
        return word.read(file, reading)
    kinds = [kind for member, kind in _OTHER_PACKAGES.items() if member in package]
    raise reading.refusal(f"is {kinds[0] if kinds else 'a zip archive with no Word document or book: unpack it first'}")


PLAIN, HTML = Format(plain.read), Format(html.read)
PDF, ZIPPED = Format(pdf.read, seeks=True), Format(_read_zipped, seeks=True)


def suggests_plain(suffix: str) -> bool:
    return suffix not in _HTML_SUFFIXES and suffix not in _BINARY_KINDS


def identify(head: bytes, suffix: str, reading: Reading) -> Format:
    """`suffix` is in lower case."""
    if not head:
        return PLAIN
    if head.startswith(_ZIP_START):
        return ZIPPED
    if _PDF_START.match(head) or (suffix == ".pdf" and b"%PDF-" in head):
        return PDF
    if head.startswith(_OLD_OFFICE_START):
        if suffix in _WORD_SUFFIXES:  # Word wraps an encrypted document in the old container
            raise reading.refusal("is encrypted, or a legacy .doc by another name: save it as .docx with no password")
        raise reading.refusal(
            "is in a legacy Office format (.doc, .xls, .ppt), which is not read: save as .docx or PDF"
        )
    if head.startswith(b"{\\rtf"):
        raise reading.refusal("is RTF, which is not read: save it as .docx or PDF")
    if suffix in _BINARY_KINDS:
        raise reading.refusal(f"is broken: it does not start as {_BINARY_KINDS[suffix]} does")
    # Under any other name, such as .txt, .php or .jinja, the markup is what the user wants read.
    if suffix in _HTML_SUFFIXES or (suffix in ("", ".doc") and _HTML_START.match(head)):
        return HTML
    return PLAIN
