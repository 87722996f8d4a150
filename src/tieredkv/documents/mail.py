"""A message (.eml), a mailbox (.mbox) or a web page that was saved in one file (.mht)."""

import email
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from email.errors import HeaderParseError
from email.header import decode_header
from email.policy import Compat32
from typing import IO, Any

from tieredkv.documents import html
from tieredkv.documents.decoding import decode, encoding_of
from tieredkv.documents.reading import Part, Reading, UnreadableError

_HEADERS = ("From", "To", "Cc", "Bcc", "Date")
_HEADER = re.compile(rb"[!-9;-~]+:")
_QUOTED_FROM = re.compile(rb"^>(>*From )")
_BODY_TYPES = ("text/plain", "text/html", "text/markdown", "text/enriched", "text/rfc822-headers")
_ENCODED_WORDS = re.compile(r"(?:(?:(?<=\?=) )?=\?[\w*.-]+\?[bq]\?[^?]*\?=)+", re.IGNORECASE)
_MOST_NAMED = 10


class _RawHeaders(Compat32):
    """The library's own parsers of headers drop what is malformed, and bytes that are not UTF-8."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        return value


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    notes = dict[str, None]()
    is_mailbox = file.read(5) == b"From " and reading.suffix != ".eml"
    file.seek(0)
    quiet, left_out = replace(reading, note=notes.setdefault), dict[str, None]()  # each is told once
    for number, data in enumerate(_split(file) if is_mailbox else [file.read().removeprefix(b"\xef\xbb\xbf")], 1):
        message = email.message_from_bytes(data, policy=_RawHeaders())
        for part in message.walk():
            if not part.is_multipart() and not _is_body(part):
                left_out[_header(part.get_filename() or part.get_content_type(), quiet)] = None
        yield Part(_markdown(message, quiet), section=f"message {number}" if is_mailbox else None)
    for note in notes:
        reading.note(note)
    if names := list(left_out):
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        reading.note(f"{reading.name} has attachments, which are left out: {', '.join(names[:_MOST_NAMED])}{more}")


def _split(mailbox: IO[bytes]) -> Iterator[bytes]:
    """A message begins with "From " and then a header. The module `mailbox` would cut at any line of "From "."""
    lines, previous = list[bytes](), b""
    for line in mailbox:
        if len(lines) > 1 and previous.startswith(b"From ") and _HEADER.match(line):
            yield b"".join(lines[:-1])
            lines = []
        lines.append(_QUOTED_FROM.sub(rb"\1", line) if line.startswith(b">") else line)
        previous = line
    yield b"".join(lines)


def _markdown(message: Any, reading: Reading) -> str:
    headers = [(name.title(), value) for name, value in message.items()]
    title = "".join(f"# {_header(value, reading)}\n\n" for name, value in headers if name == "Subject" and value)
    lines = "".join(f"{name}: {_header(value, reading)}\n" for name, value in headers if name in _HEADERS)
    return title + (lines and lines + "\n") + _body(message, reading)


def _body(part: Any, reading: Reading) -> str:
    if part.get_content_type() == "message/rfc822" and part.is_multipart():
        inner = part.get_payload(0)
        if str(part["Content-Transfer-Encoding"]).lower() == "base64":  # against the standard, but some programs do
            inner["Content-Transfer-Encoding"] = "base64"
            inner = email.message_from_bytes(inner.get_payload(decode=True), policy=part.policy)
        return _markdown(inner, reading)
    if part.is_multipart():
        bodies = (_body(each, reading) for each in part.get_payload())
        return next(filter(None, bodies), "") if part.get_content_subtype() == "alternative" else "".join(bodies)
    if not _is_body(part):
        return ""
    data, is_html = part.get_payload(decode=True) or b"", part.get_content_subtype() == "html"
    text = _text(data, part.get_content_charset(""), reading, is_html)
    if str(part.get_param("format")).lower() == "flowed":  # a space at the end of a line continues it
        text = re.sub(r"(?<!^--) \n(?=[^>\n])", "" if part.get_param("delsp") == "yes" else " ", text, flags=re.M)
    return text.strip("\n").rstrip() + "\n\n" if text.strip() else ""


def _is_body(part: Any) -> bool:
    if part.get_content_maintype() == "multipart":  # whose boundary is missing, so it was not taken apart
        return "base64" not in part.get_payload().lower()
    return part.get_content_type() in _BODY_TYPES and part.get_content_disposition() != "attachment"


def _header(value: str, reading: Reading) -> str:
    def decoded(words: re.Match[str]) -> str:
        try:
            return "".join(_text(data, label or "", reading) for data, label in decode_header(words[0]))
        except (HeaderParseError, ValueError):
            return words[0]

    if not value.isascii():
        value = _text(value.encode("utf-8", "surrogateescape"), "", reading)
    return " ".join(_ENCODED_WORDS.sub(decoded, " ".join(value.split())).split())


def _text(data: bytes, label: str, reading: Reading, is_html: bool = False) -> str:
    as_utf_8 = data.decode("utf-8", "replace")
    if "\ufffd" not in as_utf_8 and len(data) - len(as_utf_8) > 2:  # too much for chance, whatever the label says
        reading = replace(reading, encoding=reading.encoding or "utf-8")
    reading = replace(reading, encoding=reading.encoding or encoding_of(label))
    try:
        return html.markdown(html.decoded(data, reading)) if is_html else "".join(decode(io.BytesIO(data), reading))
    except UnreadableError:  # it must not cost the rest of a mailbox
        reading.note(f"{reading.name} has text that is binary or needs --encoding, which is left out")
        return ""
