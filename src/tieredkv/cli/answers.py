"""Printing generated text, and where it came from."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tieredkv.cli.progress import printable, tell

if TYPE_CHECKING:
    from tieredkv.stream.answer import Answer


def show(pieces: Iterable[str]) -> None:
    """Print text as it comes, and end its line."""
    piece = ""
    try:
        for piece in pieces:
            write(piece)
    finally:
        if piece and not piece.endswith("\n"):
            print(flush=True)


def write(text: str) -> None:
    shown, encoding = printable(text) if sys.stdout.isatty() else text, sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)


def tell_sources(answer: "Answer") -> None:
    if answer.passages:
        tell("sources: " + "; ".join(dict.fromkeys(passage.place for passage in answer.passages)))
    elif answer.was_searched:
        tell("this answer has no source: nothing in the archive matches the question")
