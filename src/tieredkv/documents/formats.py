"""Which reader a file needs. What it holds counts for more than its name."""

import re
from typing import IO

from tieredkv.documents import limits
from tieredkv.documents.reading import NotTextError, Reading

HEAD = 8192  # bytes that a format is known by
GZIP_START = b"\x1f\x8b\x08"
# Each is the name of a module with a function `read`. ZIPPED stands for EPUB or OFFICE until `look_into_zip`.
PLAIN = "tieredkv.documents.plain"
HTML = "tieredkv.documents.html"
PDF = "tieredkv.documents.pdf"
EPUB = "tieredkv.documents.epub"
OFFICE = "tieredkv.documents.office"
MAIL = "tieredkv.documents.mail"
NOTEBOOK = "tieredkv.documents.notebook"
ZIPPED = "zip"

_BINARY_KINDS = {".pdf": "a PDF", ".epub": "an EPUB book"}
_BINARY_KINDS |= dict.fromkeys([".docx", ".docm", ".dotx"], "a Word document")
_BINARY_KINDS |= dict.fromkeys([".pptx", ".pptm", ".ppsx", ".potx"], "a PowerPoint file")
_BINARY_KINDS |= dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xltx"], "an Excel workbook")
_BINARY_KINDS |= dict.fromkeys([".odt", ".odp", ".ods"], "an OpenDocument file")
_BY_SUFFIX = dict.fromkeys([".html", ".htm", ".xhtml"], HTML) | {".ipynb": NOTEBOOK}
_BY_SUFFIX |= dict.fromkeys([".eml", ".mbox", ".mht", ".mhtml"], MAIL)
DOCUMENT_SUFFIXES = {*_BINARY_KINDS, *_BY_SUFFIX, ".doc", ".ppt", ".xls", ".rtf"}
TEXT_SUFFIXES = {".txt", ".md", ".rst", ".tex", ".csv", ".tsv", ".log", ".json", ".xml", ".srt", ".patch"}
UNREAD_SUFFIXES = {".pages", ".numbers", ".key", ".msg", ".pst", ".one", ".mobi", ".azw3", ".djvu", ".xps", ".wpd"}

_PDF_START = re.compile(rb"\s*%PDF-\d\.\d[ \t]*[\r\n%]")
_PICTURE_START = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a..[\x00\x80-\xff]|RIFF....WEBP", re.S)
_HTML_START = re.compile(rb"\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype\s+html|html)[\s>]", re.I)
_NOTEBOOK_START = re.compile(rb'\s*\{\s*"(nbformat"|cells":\s*\[\s*\{.*"cell_type"|metadata".*"nbformat")', re.S)
_HEADERS = re.compile(rb"(From (?![0-9a-f]{40}).*\n)?([\w-]+:.*\n([ \t].*\n)*)+")  # a patch from git is no mail
_MAIL_SIGN = re.compile(
    rb"\AFrom .*\d:\d\d|^(received|message-id|mime-version|content-transfer-encoding):", re.I | re.M
)
_OLD_OFFICE_START = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_OFFICE_MEMBER = re.compile(r"content\.xml|(word/document|ppt/presentation|xl/workbook)\d*\.(xml|bin)")
_MEDIA = re.compile(r"\.(bmp|emf|wmf|tiff?|png|jpe?g|gif|wav|avi|mp[34])$")


def suggests_plain(suffix: str) -> bool:
    return suffix not in DOCUMENT_SUFFIXES


def identify(head: bytes, reading: Reading) -> str:
    suffix, head = reading.suffix, head.removeprefix(b"\xef\xbb\xbf")
    if not head:
        return PLAIN
    if head.startswith(b"PK\x03\x04"):
        return ZIPPED
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise NotTextError.because(reading.name, "is a tar archive: unpack it first")
    if _PICTURE_START.match(head):
        raise NotTextError.because(reading.name, "is a picture, and only text can be read")
    if head[8:].startswith(b'{"__metadata__": {"tieredkv"'):  # its conversation must never pass for a document
        raise NotTextError.because(reading.name, "is a saved state, not a document")
    if _PDF_START.match(head) or (suffix == ".pdf" and b"%PDF-" in head):
        return PDF
    if head.startswith(_OLD_OFFICE_START) and suffix not in (".db", ".msi"):  # which have the same container
        return OFFICE
    if head.lstrip().startswith(b"{\\rtf"):
        return OFFICE
    if suffix in _BINARY_KINDS:
        raise reading.refusal(f"is broken: it does not start as {_BINARY_KINDS[suffix]} does")
    # Under any other name, such as .txt, .php or .jinja, the markup is what the user wants read.
    if suffix in ("", ".doc", ".xls") and _HTML_START.match(head):
        return HTML
    if suffix in ("", ".json") and _NOTEBOOK_START.match(head):
        return NOTEBOOK
    may_be_mail = (
        suffix in (".doc", ".xls", ".msg", ".mbx") or not suffix[1:].isalpha()
    )  # as the names in a Maildir are not
    if may_be_mail and (headers := _HEADERS.match(head)) and _MAIL_SIGN.search(headers[0]):
        return MAIL
    return _BY_SUFFIX.get(suffix, PLAIN)


def look_into_zip(file: IO[bytes], size: int, reading: Reading) -> tuple[str, int]:
    """The reader, and the size that the file unpacks to without its pictures. Refuses a bomb by its index alone."""
    import zipfile

    try:
        members = {each.filename.replace("\\", "/").lower(): each for each in zipfile.ZipFile(file).infolist()}
    except zipfile.BadZipFile:
        raise reading.refusal("is broken: it is cut short, or the index at its end is damaged") from None
    if "meta-inf/container.xml" in members:
        reader = EPUB
    elif any(map(_OFFICE_MEMBER.fullmatch, members)) or ("_rels/.rels" in members and reading.suffix in _BINARY_KINDS):
        reader = OFFICE
    else:
        raise NotTextError.because(reading.name, "is a zip archive, not a document that can be read: unpack it first")
    if any(member.flag_bits & 1 for member in members.values()):
        raise reading.refusal("is encrypted: save a copy without the password")
    unpacked = sum(member.file_size for name, member in members.items() if not _MEDIA.search(name))
    if unpacked > limits.unpacking_limit(size):
        raise reading.refusal(limits.BOMB)
    file.seek(0)
    return reader, unpacked
