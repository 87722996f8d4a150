"""Bytes into text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import IO

from tieredkv.documents.reading import PART_LENGTH, Reading
from tieredkv.documents.rejoined import rejoined
from tieredkv.errors import InputError

HEAD = 4096  # bytes that may hold a byte order mark or a declared encoding
_UPPER_BYTE = re.compile(r"[\x03-\x06]")  # in UTF-16, of Greek, Cyrillic, Hebrew and Arabic
# What `tail -c` and `head -c` leave of a character. 0xAB at the start is more likely «.
_CUT = re.compile(rb"\A(?!\xab)[\x80-\xbf]{1,3}|(?:[\xe0-\xf4]|[\xf0-\xf4][\x80-\xbf])[\x80-\xbf]\Z")
_SHARP_S = re.compile("[\u07c0-\u07ff]")  # what ß before a quotation mark is as UTF-8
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
    if named and not marked and (name := codecs.lookup(named).name) in ("utf-16", "utf-32"):
        named = f"{name}-le"
    with io.TextIOWrapper(rejoined(head, file), named or "utf-8", "replace" if named else "surrogateescape") as stream:
        good = bad = cut = 0
        was_noted, is_start = False, True
        while text := stream.read(PART_LENGTH):
            junk, encoding = text.count("\0"), named or "UTF-8"
            if is_start and not named:
                junk += len(_UPPER_BYTE.findall(text))
            if named:
                bad += text.count("\ufffd")
            elif not text.isascii():
                # Windows-1252 can be valid UTF-8 by chance, as ß“ is, so all that was read has a say.
                data = text.encode("utf-8", "surrogateescape")
                text, valid = data.decode("utf-8", "replace"), data.decode("utf-8", "ignore")
                good += len(valid) - len(valid.encode("ascii", "ignore"))
                bad += len(text) - len(valid)
                cut += sum(
                    len(edge.decode("utf-8", "replace")) for edge in _CUT.findall(data) if good or edge[0] > 0xBF
                )
                if bad - cut > good - len(_SHARP_S.findall(valid)) and bad > cut:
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
