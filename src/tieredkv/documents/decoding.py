"""Bytes into text."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import IO

from tieredkv.documents.reading import PART_LENGTH, Reading
from tieredkv.documents.rejoined import rejoined
from tieredkv.errors import InputError

HEAD = 4096  # bytes that may hold a byte order mark or a declared encoding
_BINARY = "is binary, or text that needs --encoding, such as Shift JIS or UTF-16 with no byte order mark"


def is_encoding(name: str) -> bool:
    try:
        b"text".decode(name, "replace")  # also fails for codecs such as zip, which give no text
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
    named = marked or reading.encoding or declared(head)
    with io.TextIOWrapper(rejoined(head, file), named or "utf-8", "replace" if named else "surrogateescape") as stream:
        good = bad = 0
        was_noted, is_start = False, True
        while text := stream.read(PART_LENGTH):
            junk, encoding = text.count("\0"), named or "UTF-8"
            if named:
                bad += text.count("\ufffd")
            elif not text.isascii():
                # Windows-1252 can be valid UTF-8 by chance, as ß“ is, so all that was read has a say.
                data = text.encode("utf-8", "surrogateescape")
                text, valid = data.decode("utf-8", "replace"), data.decode("utf-8", "ignore")
                good += len(valid) - len(valid.encode("ascii", "ignore"))
                bad += len(text) - len(valid)
                if bad > good:
                    text, encoding = data.decode("windows-1252", "replace"), ""
                    junk += text.count("\ufffd")
            if is_start and junk > max(1, len(text) // 100):  # of random bytes, 2.3% are NUL or not Windows-1252
                raise reading.refusal(_BINARY)
            if bad and not was_noted:
                how = f"has bytes that are not {encoding}, which are read as U+FFFD"
                how = how if encoding else "is not UTF-8; reading it as Windows-1252"
                reading.note(f"{reading.name} {how} (--encoding names another encoding)")
            was_noted, is_start = bad > 0, False
            yield text
