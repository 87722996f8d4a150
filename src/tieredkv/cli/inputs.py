"""Files and standard input, as text."""

import sys
from pathlib import Path

from tieredkv.errors import InputError

STANDARD_INPUT = "-"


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
    # Goes by the byte order mark, then tries these in turn. Statistical detectors misread short texts.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{name} is binary, not text in UTF-8, Windows-1252 or UTF-16 with a byte order mark")
    if not text or text.isspace():
        raise InputError(f"{name} is empty: there is nothing to read")
    return text.replace("\r\n", "\n").replace("\r", "\n")
