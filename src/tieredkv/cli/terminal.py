"""What `tieredkv chat` does once it has a model: prompt, answer and save."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tieredkv import interrupts
from tieredkv.archive.forgetting import Wanted
from tieredkv.archive.passage import CONVERSATION, INSTRUCTIONS, Passage
from tieredkv.cli.console import show, tell, tell_sources
from tieredkv.cli.inputs import open_input
from tieredkv.cli.keyboard import HISTORY_NOTE, History, Message, history_notes, read_message, set_up_input
from tieredkv.cli.reader import Reader, shown_reading
from tieredkv.cli.search import show_passages
from tieredkv.cli.sources import Sources
from tieredkv.documents import STANDARD_INPUT
from tieredkv.errors import InputError, TieredKVError
from tieredkv.memory.layout import cache_bytes
from tieredkv.sizes import counted
from tieredkv.stream import Stream
from tieredkv.stream.conversation import UNDO_DEPTH, Conversation
from tieredkv.stream.forgetting import NOTE

HELP = """\
/read FILE     add a file or a folder to your next message
/skim FILE     only archive it, which is far quicker
/search WORDS  show the passages that match
/forget TEXT   drop a file, a folder, or every sentence that has the text
/pin NOTE      show a note to the model with every message, until /unpin
/undo          take back the last turn, file or note
/stats         the size of the conversation, its memory and its archive
/exit          leave, as Ctrl-D does
End a line with \\ to go on in the next. Begin with // to send a message that begins with /."""
_LISTED = 10  # of the texts, and of the sources, that /forget dropped
_LISTED_LENGTH = 300  # characters of each text


class Terminal:
    """A line joins the saved history only with its effect, so one that is refused, stopped or undone is in no file."""

    def __init__(
        self,
        stream: Stream,
        notes: dict[str, str],
        state: Path | None,
        most_tokens: int,
        sampling: dict[str, Any],
        encoding: str | None = None,
        exclude: Sequence[str] = (),
        quotes: bool = False,
    ) -> None:
        self._notes, self._state, self._most_tokens, self._sampling = notes, state, most_tokens, sampling
        self._encoding, self._exclude, self._quotes = encoding, exclude, quotes
        self._history = History(notes.get(HISTORY_NOTE, "[]"))
        self._line = ""  # that is being acted on
        # The notes and the history before each step that can be undone.
        self._earlier: deque[tuple[dict[str, str], list[str]]] = deque(maxlen=UNDO_DEPTH)
        self._speed: float | None = None
        self._unsaved = False
        self._doubted: str | None = None  # a text to forget that no passage had
        self._conversation = Conversation(stream)

    @property
    def _stream(self) -> Stream:
        return self._conversation.stream

    def _greet(self) -> None:
        cache = self._stream.cache
        resumed = f", resumed after {cache.tokens_seen:,} tokens" if cache.tokens_seen else ""
        tell(f"{cache.architecture.name} with {cache.summary}{resumed}. /help lists the commands")

    def run(self) -> None:
        self._greet()
        set_up_input()
        while True:
            try:
                message = read_message()
                if message.text.strip() in ("/exit", "/quit"):
                    break
                if message.text.strip():
                    self._take(message)
            except EOFError:
                print(end="\n" if sys.stdin.isatty() else "", file=sys.stderr)
                break
            except KeyboardInterrupt:
                print(file=sys.stderr)
            except TieredKVError as error:
                tell(f"error: {error}")
        if self._unsaved:  # one more try, whose failure is the command's
            self._save()

    def _take(self, message: Message) -> None:
        line = self._line = message.text
        if message.is_pasted or not line.startswith("/"):
            self._answer(line)
            return
        if line.startswith("//"):
            self._answer(line[1:])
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
            answer = self._conversation.answer(message, self._most_tokens, progress=shown_reading, **self._sampling)
            started = time.perf_counter()
            show(answer.with_thoughts())
            tell_sources(answer, self._quotes)
            if answer.is_cut_short:
                tell(f"the answer was cut short by --max-new-tokens {self._most_tokens}")
            self._speed = len(answer.reply.ids) / (time.perf_counter() - started)
        except KeyboardInterrupt:
            tell("stopped")
        finally:
            with interrupts.ignored():
                if self._conversation.keep():
                    self._record_step(self._notes, self._history.plus(self._line))
                    self._save()

    def _read(self, name: str, skim: bool = False) -> None:
        if name in ("", STANDARD_INPUT):
            raise InputError(f"/{'skim' if skim else 'read'} needs the name of a file or a folder")
        path, before = os.path.expanduser(_unquoted(name)), self._stream.tokens  # noqa: PTH111
        try:
            opened = open_input(path, encoding=self._encoding, exclude=self._exclude)
            with self._step() as (stream, notes):
                reader = Reader(stream, notes, skim=skim)
                reader.read([opened._replace(apart=True)])
                notes.update(reader.sources.notes)
        except KeyboardInterrupt:
            tell(f"stopped; nothing of {path} was kept")
            return
        done = f"skimmed {reader.characters:,} characters" if skim else f"read {self._stream.tokens - before:,} tokens"
        tell("; ".join([done, *reader.remarks, "now ask about them"]))

    def _search(self, query: str) -> None:
        if not query:
            raise InputError("/search needs words to look for")
        show_passages(self._with_archive().search(query))
        self._history.lines = self._history.plus(self._line)

    def _forget(self, what: str) -> None:
        """The name of a source, a file or a folder means those sources, and anything else is a text."""
        self._history.reset(self._history.lines)  # without this line
        if not (what := _unquoted(what)).strip():
            raise InputError("/forget needs the name of a file or a folder, or a text")
        before, is_repeated = self._with_archive(), what == self._doubted
        known, wanted = Sources(before.sources, self._notes), Wanted(what)
        sources = known.named_by(what)
        if before.archive_lacks_text and not (sources or is_repeated or before.holds(what)):
            self._doubted = what
            tell("no passage has that text, but the memory has read more than the archive holds")
            tell("to empty the memory of all but its recent passages, give the same command again")
            return
        forgotten = _Forgotten(sources)
        try:
            count = self._conversation.forget(
                source=sources or None, text=None if sources else what, report=forgotten.add
            )
        except KeyboardInterrupt:
            tell("stopped; nothing was forgotten")
            return
        with interrupts.ignored():
            self._earlier.clear()
            known.follow_forgetting(self._stream.sources, wanted.is_in)
            self._notes = self._notes | known.notes
            self._history.reset(self._history.without(partial(_gives_away, wanted, sources, count > 0)))
            forgotten.tell(before, self._stream, count)
            self._save()

    def _with_archive(self) -> Stream:
        if not self._stream.archive:
            raise InputError("this needs an archive, and the chat has none: start it with --archive unlimited")
        return self._stream

    def _pin(self, note: str) -> None:
        if note:
            with self._step() as (stream, _):
                stream.remind(note)
        tell(f"pinned: {' | '.join(self._stream.reminders) or 'no notes'}")

    def _unpin(self, _: str) -> None:
        lines = self._history.without(lambda line: line.split()[:1] == ["/pin"])
        with self._step(lines) as (stream, _notes):
            stream.reminders = ()
        tell("pinned: no notes")

    def _undo(self, _: str) -> None:
        with interrupts.ignored():
            self._history.reset(self._history.lines)  # a line that failed is only under the arrow keys
            self._conversation.undo()
            self._notes, lines = self._earlier.pop()
            self._history.reset(lines)
            self._save()
        tell(f"taken back; {self._stream.tokens:,} tokens remain")

    @contextmanager
    def _step(self, lines: list[str] | None = None) -> Iterator[tuple[Stream, dict[str, str]]]:
        """Gives copies of the stream and the notes to change. The chat takes them only once they are saved.

        `lines` is the history from then on, by default with the present line added.
        """
        notes = dict(self._notes)
        if lines is None:
            lines = self._history.plus(self._line)
        with ExitStack() as ending:
            with self._conversation.change() as stream:
                yield stream, notes
                if stream.archive:
                    stream.archive.close()  # indexing can fail too
                ending.enter_context(interrupts.ignored())
                if self._state:
                    stream.save(self._state, notes | history_notes(lines))
            self._unsaved = False
            self._record_step(notes, lines)

    def _record_step(self, notes: dict[str, str], lines: list[str]) -> None:
        self._earlier.append((self._notes, self._history.lines))
        self._notes, self._history.lines = notes, lines

    def _stats(self) -> str:
        stream = self._stream
        cache, memory, archive = stream.cache, stream.cache.memory, stream.archive
        fixed = cache.architecture.recurrent_bytes
        full = fixed + cache_bytes(memory.shapes, stream.tokens)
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
                self._stream.save(self._state, self._notes | history_notes(self._history.lines))
            self._unsaved = False


class _Forgotten:
    """What one /forget dropped, to show to the user. Whole sources are named, and other texts are quoted."""

    def __init__(self, sources: list[str]) -> None:
        self._sources = dict.fromkeys(sources, 0)  # with their passages
        self._quotes: list[str] = []
        self._unquoted = 0

    def add(self, passage: Passage) -> None:
        if passage.source in self._sources:
            self._sources[passage.source] += 1
        elif len(self._quotes) < _LISTED:
            text = " ".join(passage.text.split())
            ending = "..." if len(text) > _LISTED_LENGTH else ""
            place = passage.source if passage.source in (NOTE, INSTRUCTIONS) else passage.place
            self._quotes.append(f"{place}: {text[:_LISTED_LENGTH]}{ending}")
        else:
            self._unquoted += 1

    def tell(self, before: Stream, after: Stream, count: int) -> None:
        lines = [f"{name}: {counted(passages, 'passage')}" for name, passages in self._sources.items()]
        if len(lines) > _LISTED:
            lines[_LISTED:] = [f"and {counted(len(lines) - _LISTED, 'more source')}"]
        lines += self._quotes
        if self._unquoted:
            lines.append(f"and {counted(self._unquoted, 'more text')}")
        if renamed := set(after.sources) - set(before.sources):
            lines.append(f"the names of {counted(len(renamed), 'source')}, whose text stays")
        passages = counted(count, "passage") if self._sources else f"text in {counted(count, 'passage')}"
        tell(f"forgot {passages}; the memory now holds {after.tokens:,} tokens")
        for line in lines:
            tell(f"  {line}")


def _gives_away(wanted: Wanted, sources: list[str], had_passages: bool, line: str) -> bool:
    """Whether a line of the history tells of what was forgotten. A path can be spelled in too many ways to match it."""
    if CONVERSATION in sources or (had_passages and line.startswith("/search")):
        return True
    if sources and line.startswith(("/read", "/skim")):
        return True
    return wanted.is_in(line) or any(name in line for name in sources)


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] in "'\"" else name
