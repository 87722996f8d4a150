"""Bytes into text."""

import codecs
import io
import re
import threading
from collections.abc import Callable, Iterator
from typing import IO

from tieredkv.documents.reading import PART_LENGTH, Reading
from tieredkv.documents.rejoined import rejoined
from tieredkv.errors import InputError

HEAD = 4096  # bytes that may hold a byte order mark or a declared encoding
_MENDING = "tieredkv.mend"
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_BINARY_SHARE = 0.05  # of random bytes, 9% are these controls

# An error handler is registered once for the process, so it cannot hold the state of one file.
_last_read = threading.local()


def _mend(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    _last_read.was_mended = True
    if error.encoding != "utf-8":
        return "\ufffd", error.end
    return error.object[error.start : error.end].decode("windows-1252", "replace"), error.end


codecs.register_error(_MENDING, _mend)


def is_encoding(name: str) -> bool:
    try:
        b"text".decode(name, _MENDING)  # also fails for codecs such as zip, which give no text
    except (LookupError, ValueError):
        return False
    return True


def check_encoding(name: str | None) -> None:
    if name is not None and not is_encoding(name):
        raise InputError(f"{name!r} is not a known text encoding; some are utf-16-le, cp1251, shift_jis and gb18030")


def decode(
    file: IO[bytes], reading: Reading, declared: Callable[[bytes], str | None] = lambda head: None
) -> Iterator[str]:
    """The text in stretches, with every line end as `\\n`.

    The encoding is that of the byte order mark, else the user's, else the one `declared` in the head, else UTF-8.
    """
    from bs4.dammit import EncodingDetector

    head = file.read(HEAD)
    if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # too short for the library to see a mark
        return
    head, marked = EncodingDetector.strip_byte_order_mark(head)
    encoding = marked or reading.encoding or declared(head) or "utf-8"
    with io.TextIOWrapper(rejoined(head, file), encoding, _MENDING) as stream:
        is_start, was_noted = True, False
        while True:
            _last_read.was_mended = False
            try:
                text = stream.read(PART_LENGTH)
            except UnicodeError as error:
                raise reading.refusal(f"cannot be read as {encoding}: {error}") from None
            if is_start and _is_binary(text, _last_read.was_mended):
                raise reading.refusal("is binary, or UTF-16 with no byte order mark, which needs --encoding utf-16-le")
            if _last_read.was_mended and not was_noted:
                reading.note(_mending_note(reading.name, encoding))
                was_noted = True
            if not text:
                return
            is_start = False
            yield text


def _is_binary(start: str, was_mended: bool) -> bool:
    return "\0" in start or (was_mended and len(_CONTROLS.findall(start)) > _BINARY_SHARE * len(start))


def _mending_note(name: str, encoding: str) -> str:
    if codecs.lookup(encoding).name.startswith("utf-8"):
        return f"{name} has bytes that are not UTF-8; reading those as Windows-1252 (--encoding names another encoding)"
    return f"{name} has bytes that are not {encoding}; reading those as U+FFFD"
