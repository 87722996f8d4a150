"""Files and standard input, as text."""

import logging
import sys
from pathlib import Path

from tieredkv.cli.progress import tell
from tieredkv.errors import InputError

STANDARD_INPUT = "-"
_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be", "windows-1252")


def name_of(path: str | Path) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def read_text(path: str | Path) -> str:
    """The text of a file (`-` is standard input) in UTF-8, UTF-16 or Windows-1252, with every line end as `\\n`."""
    from bs4 import UnicodeDammit

    name = name_of(path)
    try:
        data = sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None

    logging.getLogger("bs4").setLevel(logging.ERROR)
    # Goes by the byte order mark, then tries these in turn. Statistical detectors misread short texts.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if data in (b"\xff\xfe", b"\xfe\xff") or not text or text.isspace():
        raise InputError(f"{name} is empty: there is nothing to read")
    if "\0" in text or decoded.contains_replacement_characters or decoded.original_encoding not in _ENCODINGS:
        raise InputError(f"{name} is binary, or text that is not UTF-8, Windows-1252 or UTF-16 with a byte order mark")
    if decoded.original_encoding == "windows-1252":
        tell(f"{name} is not UTF-8; reading it as Windows-1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")
