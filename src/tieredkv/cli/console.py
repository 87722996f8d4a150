"""What the command prints: answers on standard output, and notes on standard error."""

import io
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any, TextIO

from tieredkv.errors import ArchiveFullWarning, CalibrationWarning, OffloadWarning, UntestedVersionWarning

if TYPE_CHECKING:
    from tieredkv.session.thinking import Thought
    from tieredkv.stream.answer import Answer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def use_utf8() -> None:
    """Make redirected output UTF-8. Python would use the locale's code page, which on Windows lacks most scripts."""
    for file in (sys.stdout, sys.stderr):
        if isinstance(file, io.TextIOWrapper) and not file.isatty():
            file.reconfigure(encoding="utf-8", errors="backslashreplace")


def printable(text: str) -> str:
    """`text` with the characters that would drive a terminal spelled out. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def tell(message: str) -> None:
    """Write one line to standard error."""
    print("tieredkv:", printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def show(pieces: Iterable["Thought | str"]) -> None:
    """Print text as it comes, and end its line. Thoughts go to standard error, so that piped output is the answer."""
    for is_answer, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        file, text = sys.stdout if is_answer else sys.stderr, ""
        if not is_answer:
            tell("the model thinks:")
        try:
            for piece in run:
                write(text := piece if isinstance(piece, str) else piece.text, file)
        finally:
            if text and not text.endswith("\n"):
                write("\n", file)
            if not is_answer:
                write("\n", file)


def write(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    shown, encoding = printable(text) if file.isatty() else text, file.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


def tell_sources(answer: "Answer", with_quotes: bool = False) -> None:
    from tieredkv.session.support import quotes

    cited = answer.cited
    if cited:
        tell("sources: " + "; ".join(dict.fromkeys(passage.place for passage in cited)))
        for line in quotes(answer.text, cited) if with_quotes else ():
            tell(f"  {line.place}: {line.text.strip()}")
    elif cited is not None:
        tell("this answer has no source: as far as the search found, the documents do not tell")


@contextmanager
def telling_warnings() -> Iterator[None]:
    """Our own warnings are one line each, like every other note."""
    usual = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is ArchiveFullWarning:
            tell(f"{message}; --archive SIZE gives it more room")
        elif category in (CalibrationWarning, OffloadWarning, UntestedVersionWarning):
            tell(str(message))
        else:
            usual(message, category, *place, **more)

    warnings.showwarning = show_warning
    try:
        yield
    finally:
        warnings.showwarning = usual
