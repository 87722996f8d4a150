"""Reads the messages of a chat from standard input, and keeps their history for the arrow keys."""

import io
import json
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tieredkv.checked import parsed
from tieredkv.errors import InputError, StateError

if sys.platform == "win32":
    import msvcrt
else:
    import termios

readline: Any = None
with suppress(ImportError):  # a Windows console edits lines by itself
    import readline  # type: ignore[no-redef]

HISTORY, HISTORY_NOTE = 100, "history"  # lines that a state keeps for the arrow keys
_PASTE_GAP = 0.02  # seconds. Nobody types the next line so soon
_NOT_TEXT = "that is not valid text: a terminal's encoding is the locale's, and that of piped input is UTF-8"


class History:
    """The lines that a state keeps. The arrow keys also reach a line that failed, but only until the chat ends."""

    def __init__(self, note: str) -> None:
        try:
            self.lines = parsed(list[str], str(note))
        except ValueError as error:
            raise StateError(f"the state has a note named {HISTORY_NOTE!r} that no chat wrote ({error})") from None
        self.reset(self.lines)

    def plus(self, line: str) -> list[str]:
        return [*self.lines, line][-HISTORY:]

    def without(self, is_unwanted: Callable[[str], bool]) -> list[str]:
        return [line for line in self.lines if not is_unwanted(line)]

    def reset(self, lines: list[str]) -> None:
        """Keep only these, also for the arrow keys."""
        self.lines = lines
        if readline:
            readline.clear_history()
        for line in lines:
            _offer(line)


def history_notes(lines: list[str]) -> dict[str, str]:
    return {HISTORY_NOTE: json.dumps(lines)}


class Message(NamedTuple):
    text: str
    is_pasted: bool  # several lines came at once, so none of them is a command


def set_up_input() -> None:
    if sys.stdin is None:
        raise InputError("standard input is closed, so there is nobody to chat with")
    if not sys.stdin.isatty() and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if readline:
        readline.set_auto_history(False)
        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # Python turns it off


def read_message() -> Message:
    """A line, with those that were pasted with it or that follow a backslash at its end. Raises EOFError at the end."""
    lines: list[str] = []
    is_pasted = False
    with _keys_at_once():
        line = _read_line("> ")
        while True:
            has_more = sys.stdin.isatty() and _is_key_waiting()
            is_pasted = is_pasted or has_more or "\n" in line.rstrip("\n")
            goes_on = line.endswith("\\") and not is_pasted
            lines.append(line.removesuffix("\\") if goes_on else line)
            if not (has_more or goes_on):
                break
            try:
                line = _read_line("  ")
            except EOFError:
                break
    text = "\n".join(lines).rstrip("\n")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError(_NOT_TEXT)
    if text.strip():
        _offer(text)
    return Message(text, is_pasted and "\n" in text)


def _read_line(prompt: str) -> str:
    """Prompts only a terminal, so that redirected output is the answers alone."""
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            return input(prompt)
        if sys.stdin.isatty():
            print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except UnicodeDecodeError:
        raise InputError(_NOT_TEXT) from None


def _offer(line: str) -> None:
    if readline:
        with suppress(ValueError):  # it takes no NUL
            readline.add_history(line)


def _is_key_waiting() -> bool:
    """This is how a paste shows on a terminal that does not mark it."""
    if sys.platform == "win32":
        time.sleep(_PASTE_GAP)
        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_GAP)[0])


@contextmanager
def _keys_at_once() -> Iterator[None]:
    """Between two calls of readline a terminal holds back a line that has no end yet, such as the last of a paste."""
    if sys.platform == "win32" or not (readline and sys.stdin.isatty() and sys.stdout.isatty()):
        yield
        return
    usual, mode = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    mode[3] &= ~termios.ICANON
    mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
    termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
