"""What `tieredkv chat` does once it has a model: prompt, answer and save."""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tieredkv.cli.inputs import STANDARD_INPUT, read_text
from tieredkv.cli.progress import compile_notice, tell
from tieredkv.cli.session import show, with_progress
from tieredkv.errors import InputError, SpecError, TieredKVError
from tieredkv.stream import Stream
from tieredkv.stream.chat import SPEAKER_NOTE, SYSTEM_NOTE, Chat
from tieredkv.stream.conversation import Conversation

readline: Any = None
with suppress(ImportError):  # a Windows console edits lines by itself
    import readline  # type: ignore[no-redef]

HISTORY, HISTORY_NOTE = 100, "history"  # lines that a state keeps for the arrow keys
HELP = """\
/read FILE   add a file to your next message
/undo        take back the last turn or file
/stats       the size of the conversation and of its memory
/exit        leave, as Ctrl-D does
End a line with \\ to go on in the next. Begin with // to send a message that begins with /."""


class Terminal:
    def __init__(
        self, stream: Stream, notes: dict[str, str], state: Path | None, most_tokens: int, sampling: dict[str, Any]
    ) -> None:
        self._notes, self._state, self._most_tokens, self._sampling = notes, state, most_tokens, sampling
        self._history: list[str] = json.loads(notes.get(HISTORY_NOTE, "[]"))
        self._speed: float | None = None
        self._unsaved = False
        chat = Chat(stream, notes.get(SPEAKER_NOTE, ""), notes.get(SYSTEM_NOTE))
        if not stream.tokens:
            try:
                chat.instruct(notes.get(SYSTEM_NOTE))
            except SpecError as error:
                raise SpecError(f"the system message is pinned, and does not fit: {error}") from None
        self._conversation = Conversation(chat)

    def run(self) -> None:
        stream = self._conversation.chat.stream
        for line in self._history if readline else []:
            readline.add_history(line)
        resumed = f", resumed after {stream.cache.tokens_seen:,} tokens" if stream.cache.tokens_seen else ""
        tell(f"{stream.model.name_or_path} with {stream.cache.spec}{resumed}. /help lists the commands")
        while True:
            try:
                line = _read_message()
                if line.strip() in ("/exit", "/quit"):
                    break
                if line.strip():
                    with compile_notice():
                        self._take(line)
            except EOFError:
                print(end="\n" * sys.stdin.isatty())
                break
            except KeyboardInterrupt:
                print()
            except TieredKVError as error:
                tell(f"error: {error}")
        if self._unsaved:  # one more try, whose failure is the command's
            self._save()

    def _take(self, line: str) -> None:
        if any("\ud800" <= character <= "\udfff" for character in line):
            raise InputError("that is not valid text in this terminal's encoding")
        self._history = [*self._history, line][-HISTORY:]
        command, _, argument = line.strip().partition(" ")
        if not line.startswith("/") or line.startswith("//"):
            self._answer(line.removeprefix("/"))
        elif command == "/read":
            self._read(argument.strip())
        elif command == "/undo":
            with _uninterrupted():
                self._conversation.undo()
                self._save()
            tell(f"taken back; {self._conversation.chat.stream.tokens:,} tokens remain")
        elif command == "/stats":
            print(self._stats())
        elif command == "/help":
            print(HELP)
        else:
            raise InputError(f"there is no command {command}: /help lists them")

    def _answer(self, message: str) -> None:
        conversation = self._conversation
        try:
            pieces = conversation.answer(message, self._most_tokens, **self._sampling)
            started = time.perf_counter()
            show(pieces)
            if conversation.is_cut_short:
                tell(f"the answer was cut short by --max-new-tokens {self._most_tokens}")
            self._speed = conversation.answer_tokens / (time.perf_counter() - started)
        except KeyboardInterrupt:
            tell("stopped")
        finally:
            with _uninterrupted():
                if conversation.keep():
                    self._save()

    def _read(self, name: str) -> None:
        if name in ("", STANDARD_INPUT):
            raise InputError("/read needs the name of a file")
        path = Path(name[1:-1] if name[0] == name[-1] in "'\"" else name)
        text, before = read_text(os.path.expanduser(path)), self._conversation.chat.stream.tokens  # noqa: PTH111
        try:
            with with_progress([text]) as pieces:
                self._conversation.read(pieces)
        except KeyboardInterrupt:
            tell(f"stopped; nothing of {path} was kept")
            return
        with _uninterrupted():
            self._save()
        tell(f"read {self._conversation.chat.stream.tokens - before:,} tokens; now ask about them")

    def _stats(self) -> str:
        stream = self._conversation.chat.stream
        cache, memory = stream.cache, stream.cache.memory
        full = sum(min(stream.tokens, shape.window) * shape.token_bytes for shape in memory.shapes)
        folded = "all are exact" if stream.tokens <= memory.exact_tokens else "the older ones are compressed"
        lines = [
            f"{stream.tokens:,} tokens; {folded}",
            f"{cache.nbytes or memory.row_bytes:,} bytes ({cache.spec}), where an ordinary cache would take {full:,}",
        ]
        return "\n".join(lines + ([f"{self._speed:.1f} tokens a second in the last answer"] if self._speed else []))

    def _save(self) -> None:
        chat, self._unsaved = self._conversation.chat, bool(self._state)
        if self._state:
            chat.stream.save(
                self._state, self._notes | {SPEAKER_NOTE: chat.speaker, HISTORY_NOTE: json.dumps(self._history)}
            )
            self._unsaved = False


def _read_message() -> str:
    """Prompts only a terminal, so that piped output is the answers alone."""
    try:
        lines = [input("> " * sys.stdin.isatty())]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("  " * sys.stdin.isatty())]
    except UnicodeDecodeError:
        raise InputError("that is not valid text in this terminal's encoding") from None
    return "\n".join(lines)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not lose the turn that the first one kept."""
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
