"""What `tieredkv chat` does once it has a model: prompt, answer and save."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tieredkv import interrupts
from tieredkv.archive.forgetting import Wanted
from tieredkv.archive.passage import CONVERSATION
from tieredkv.cli.console import compile_notice, show, tell, tell_sources
from tieredkv.cli.keyboard import HISTORY_NOTE, History, read_message
from tieredkv.cli.reader import Reader
from tieredkv.cli.search import show_passages
from tieredkv.cli.sources import Sources
from tieredkv.documents import STANDARD_INPUT, find
from tieredkv.errors import InputError, SpecError, TieredKVError
from tieredkv.stream import Stream
from tieredkv.stream.chat import Chat
from tieredkv.stream.conversation import Conversation

HELP = """\
/read FILE     add a file or a folder to your next message
/skim FILE     only archive it, which is far quicker
/search WORDS  show the passages that match
/forget TEXT   drop a source by its name, or every passage that has the text
/pin NOTE      keep a note before the model's eyes; /unpin drops the notes
/undo          take back the last turn, file or note
/stats         the size of the conversation, its memory and its archive
/exit          leave, as Ctrl-D does
End a line with \\ to go on in the next. Begin with // to send a message that begins with /."""


class Terminal:
    def __init__(
        self,
        stream: Stream,
        notes: dict[str, str],
        state: Path | None,
        most_tokens: int,
        sampling: dict[str, Any],
        encoding: str | None = None,
    ) -> None:
        self._notes, self._state, self._most_tokens, self._sampling = notes, state, most_tokens, sampling
        self._encoding, self._history = encoding, History(notes.get(HISTORY_NOTE, "[]"))
        self._speed: float | None = None
        self._unsaved = False
        self._doubted: str | None = None  # a text to forget that no passage had
        chat = Chat(stream)
        if not stream.tokens:
            try:
                chat.instruct(stream.system)
            except SpecError as error:
                raise SpecError(f"the system message is pinned, and does not fit: {error}") from None
        self._conversation = Conversation(chat)

    @property
    def _stream(self) -> Stream:
        return self._conversation.chat.stream

    def run(self) -> None:
        seen, spec = self._stream.cache.tokens_seen, self._stream.cache.spec
        resumed = f", resumed after {seen:,} tokens" if seen else ""
        tell(f"{self._stream.cache.architecture.name} with {spec}{resumed}. /help lists the commands")
        while True:
            try:
                line = read_message()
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
        self._history.add(line)
        if not line.startswith("/") or line.startswith("//"):
            self._answer(line.removeprefix("/"))
            return
        command, argument, *_ = *line.split(maxsplit=1), ""
        commands: dict[str, Callable[[str], None]] = {
            "/read": self._read,
            "/skim": partial(self._read, skim=True),
            "/search": self._search,
            "/forget": self._forget,
            "/pin": self._pin,
            "/unpin": self._unpin,
            "/undo": self._undo,
            "/stats": lambda _: print(self._stats()),
            "/help": lambda _: print(HELP),
        }
        if command not in commands:
            raise InputError(f"there is no command {command}: /help lists them")
        commands[command](argument.strip())

    def _answer(self, message: str) -> None:
        try:
            answer = self._conversation.answer(message, self._most_tokens, **self._sampling)
            started = time.perf_counter()
            show(answer.with_thoughts())
            tell_sources(answer)
            if self._conversation.is_cut_short:
                tell(f"the answer was cut short by --max-new-tokens {self._most_tokens}")
            self._speed = self._conversation.answer_tokens / (time.perf_counter() - started)
        except KeyboardInterrupt:
            tell("stopped")
        finally:
            with interrupts.ignored():
                if self._conversation.keep():
                    self._save()

    def _read(self, name: str, skim: bool = False) -> None:
        if name in ("", STANDARD_INPUT):
            raise InputError(f"/{'skim' if skim else 'read'} needs the name of a file or a folder")
        path, before = os.path.expanduser(_unquoted(name)), self._stream.tokens  # noqa: PTH111
        try:
            with self._conversation.change() as chat:
                reader = Reader(chat.stream, self._notes, skim=skim)
                reader.read(find(path, encoding=self._encoding, note=tell), apart=True)
        except KeyboardInterrupt:
            tell(f"stopped; nothing of {path} was kept")
            return
        self._notes = self._notes | reader.sources.notes
        self._save()
        done = f"skimmed {reader.characters:,} characters" if skim else f"read {self._stream.tokens - before:,} tokens"
        tell("; ".join([done, *reader.remarks, "now ask about them"]))

    def _search(self, query: str) -> None:
        if not query:
            raise InputError("/search needs words to look for")
        show_passages(self._with_archive().search(query))

    def _forget(self, what: str) -> None:
        """The name of a source means that source, and anything else is a text."""
        self._history.drop(lambda line: line.startswith("/forget"))
        if not (what := _unquoted(what)).strip():
            raise InputError("/forget needs the name of a source, or a text")
        before, is_repeated = self._with_archive(), what == self._doubted
        source = what if what in before.sources else Sources(before.sources, self._notes).find(what)
        if before.archive_lacks_text and not (source or is_repeated or before.holds(what)):
            self._doubted = what
            tell("no passage has that text, but the memory has read more than the archive holds")
            tell("to empty the memory of all but its recent passages, give the same command again")
            return
        try:
            count = self._conversation.forget(source=source, text=None if source else what)
        except KeyboardInterrupt:
            tell("stopped; nothing was forgotten")
            return
        with interrupts.ignored():
            # A search for a source's words gives them away too.
            names, commands = [Wanted(what), Wanted(source or what)], ("/search",) if count else ()
            self._history.drop(
                lambda line: source == CONVERSATION or line.startswith(commands) or any(n.is_in(line) for n in names)
            )
            self._save()
        after, notes = self._stream, len(before.reminders) - len(self._stream.reminders)
        forgotten = [f"{count:,} passage{'s' * (count != 1)}"] + [f"{notes} note{'s' * (notes > 1)}"] * bool(notes)
        forgotten += ["the system message"] * (before.system != after.system)
        tell(f"forgot {' and '.join(forgotten)}; the memory now holds {after.tokens:,} tokens")

    def _with_archive(self) -> Stream:
        if not self._stream.archive:
            raise InputError("this needs an archive, and the chat has none: start it with --archive SIZE")
        return self._stream

    def _pin(self, note: str) -> None:
        if note:
            with self._conversation.change() as chat:
                chat.stream.remind(note)
            self._save()
        tell(f"pinned: {' | '.join(self._stream.reminders) or 'no notes'}")

    def _unpin(self, _: str) -> None:
        with self._conversation.change() as chat:
            chat.stream.reminders = ()
        self._save()
        tell("pinned: no notes")

    def _undo(self, _: str) -> None:
        with interrupts.ignored():
            self._conversation.undo()
            self._save()
        tell(f"taken back; {self._stream.tokens:,} tokens remain")

    def _stats(self) -> str:
        stream = self._stream
        cache, memory, archive = stream.cache, stream.cache.memory, stream.archive
        fixed = cache.architecture.recurrent_bytes
        full = fixed + sum(min(stream.tokens, shape.window) * shape.token_bytes for shape in memory.shapes)
        held = cache.nbytes or fixed + memory.row_bytes
        fate = "all are exact" if stream.tokens <= memory.exact_tokens else "the older ones are compressed"
        lines = [
            f"{stream.tokens:,} tokens; {fate}",
            f"{held:,} bytes ({cache.spec}), where an ordinary cache would take {full:,}",
            archive.summary if archive else "no archive",
        ]
        return "\n".join(lines + ([f"{self._speed:.1f} tokens a second in the last answer"] if self._speed else []))

    def _save(self) -> None:
        self._unsaved = bool(self._state)
        if self._state:
            with interrupts.ignored():
                self._stream.save(self._state, self._notes | {HISTORY_NOTE: str(self._history)})
            self._unsaved = False


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] in "'\"" else name
