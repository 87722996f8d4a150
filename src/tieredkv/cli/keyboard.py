"""The lines that a user types in a chat."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tieredkv.checked import parsed
from tieredkv.errors import InputError, StateError

readline: Any = None
with suppress(ImportError):  # a Windows console edits lines by itself
    import readline  # type: ignore[no-redef]

HISTORY, HISTORY_NOTE = 100, "history"  # lines that a state keeps for the arrow keys


class History:
    def __init__(self, note: str) -> None:
        try:
            self._lines = parsed(list[str], str(note))
        except ValueError as error:
            raise StateError(f"the state has a note named {HISTORY_NOTE!r} that no chat wrote ({error})") from None
        self._offer()

    def __str__(self) -> str:
        return json.dumps(self._lines)

    def add(self, line: str) -> None:
        self._lines = [*self._lines, line][-HISTORY:]

    def drop(self, is_unwanted: Callable[[str], bool]) -> None:
        self._lines = [line for line in self._lines if not is_unwanted(line)]
        self._offer()

    def _offer(self) -> None:
        if readline:
            readline.clear_history()
            for line in self._lines:
                with suppress(ValueError):  # it takes no NUL
                    readline.add_history(line)


def read_message() -> str:
    """Prompts only a terminal, so that piped output is the answers alone."""
    try:
        lines = [input("> " * sys.stdin.isatty())]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("  " * sys.stdin.isatty())]
    except UnicodeDecodeError:
        raise InputError("that is not valid text in this terminal's encoding") from None
    return "\n".join(lines)
