"""A model that reads and writes text of any length, and looks up what its memory has lost."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Self

from tieredkv import container
from tieredkv.archive import forgetting, recall, storage
from tieredkv.archive.archive import Archive, parse_size
from tieredkv.archive.forgetting import Report
from tieredkv.archive.passage import USER
from tieredkv.errors import InputError, StateError
from tieredkv.runtimes.loading import load_runtime, resumed_name
from tieredkv.spec import DEFAULT
from tieredkv.spec import parse as parse_spec
from tieredkv.state import files
from tieredkv.stream.answer import Answer, Turn
from tieredkv.stream.archiving import ArchivingStream
from tieredkv.stream.chat import framing
from tieredkv.stream.notes import RECORD_NOTE, WAITING_NOTE, Record
from tieredkv.stream.replay import replay
from tieredkv.stream.text import CHUNK, RECENT, checked_pieces
from tieredkv.stream.thinking import Thought

__all__ = ["CHUNK", "RECENT", "Stream"]

MOST_REMINDER_TOKENS = 256  # they are prefilled again for every answer


class Stream(ArchivingStream):
    """Feeds text to a model and generates from it, in constant memory.

    With an `archive` it also keeps the text, and `ask` shows the model the passages that bear on a question.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        spec: str = DEFAULT,
        *,
        compile: bool = False,
        archive: str | int | None = None,
    ) -> None:
        """`model` is a transformers model, or a Runtime, which needs no `tokenizer`.

        `archive` is a size, such as "64MiB". With `compile`, tokens are decoded by a compiled step.
        """
        kept = None if archive is None else Archive(archive)
        super().__init__(model, tokenizer, spec, compile=compile)
        self.archive = kept

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        memory: str = "adaptive",
        archive: str | int | None = None,
        *,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
    ) -> Self:
        """Load what the command's `--model` takes: a name on the hub, a folder, or a GGUF model."""
        parse_spec(memory)  # both are refused before the model is loaded
        if archive is not None:
            parse_size(archive)
        return cls(load_runtime(os.fspath(model), device, dtype, revision=revision), None, memory, archive=archive)

    def _set_up(self, model: Any, tokenizer: Any, compile: bool) -> None:
        super()._set_up(model, tokenizer, compile)
        self.reminders: tuple[str, ...] = ()
        self._turn: Turn | None = None  # whose answer is in progress
        self._forgettings = 0

    def ask(self, question: str, max_new_tokens: int = 256, *, leave_open: bool = False, **options: Any) -> Answer:
        """One turn in the model's chat template, with the options of `generate`. Iterating the answer writes it.

        The question and the answer join the stream; the passages do not. The answer is read back as the template
        writes a past turn, unless `leave_open`, which lets `generate` go on with one that was cut short.
        """
        if not isinstance(question, str) or not "".join(checked_pieces(question)):
            raise InputError(f"a question is a string that is not empty, not {question!r}")
        self._sampler(max_new_tokens, options)
        framing(self)  # refuses a template that cannot be used
        self.keep_answer()
        exact, passages = self.cache.memory.exact_tokens, []
        searches = bool(self.archive) and (self.memory_lacks_text or self.tokens + self.count_tokens(question) > exact)
        if self.archive and searches:
            passages = recall.recall(self.archive, question, recall.tokens_for(exact), self.count_tokens)
        turn = Turn(question, recall.quoted(passages, self.reminders, question), leave_open, bool(passages))
        return Answer(self._write(turn, self._forgettings, max_new_tokens, options), turn, passages, searches)

    def keep_answer(self) -> None:
        turn, self._turn = self._turn, None
        if turn and turn.is_on_a_fork:
            turn.read_into(framing(self))
            self._generated += turn.pieces
        super().keep_answer()

    def remind(self, note: str) -> None:
        """Show `note` to the model before every later question. Unlike pinning, it can come at any time."""
        if not _is_text(note):
            raise InputError(f"a note is a string that is not empty, not {note!r}")
        notes = tuple(dict.fromkeys([*self.reminders, note]))
        most, size = min(MOST_REMINDER_TOKENS, self.cache.memory.exact_tokens // 4), self.count_tokens("\n".join(notes))
        if size > most:
            raise InputError(f"the notes would take {size:,} tokens, and this memory has room for {most:,}")
        self.reminders = notes

    def holds(self, text: str) -> bool:
        """Whether a passage, a name, a note, pinned text or the last tokens have it, as `forget` would match it."""
        archive, wanted = self._require_archive("forgetting"), forgetting.Wanted(text)
        others = [*archive.sources, *self.reminders, self.system or "", self._pinned_text, self.recent_text]
        return any(map(wanted.is_in, others)) or bool(forgetting.having(archive, wanted))

    def forget(
        self, *, source: str | Sequence[str] | None = None, text: str | None = None, report: Report | None = None
    ) -> int:
        """Drop sources, or what holds `text`, with the answers drawn from them. Returns how many passages that touched.

        `report` is called with each text that goes. A memory cannot unlearn, so it is built again from what is left.
        """
        archive = self._require_archive("forgetting")
        sources = [source] if isinstance(source, str) else list(source or ())
        if bool(sources) == (text is not None) or not all(map(_is_text, sources or [text])):
            raise InputError("forget takes either a source or a text, as a string that is not empty")
        self.keep_answer()
        wanted, report = forgetting.Wanted(text) if text else None, report or (lambda passage: None)
        if wanted:
            count = forgetting.drop_text(archive, wanted, report)
        else:
            count = forgetting.drop_sources(archive, sources, report)
        self._forgettings += 1
        is_elsewhere = wanted and self._forget_elsewhere(archive, wanted)
        if count or is_elsewhere or self.archive_lacks_text:
            self._rebuild_memory(archive)
        return count

    def discard(self, sources: Iterable[str]) -> None:
        """Take sources out of the archive, as `replace` does. The memory keeps what it has read of them."""
        archive = self._require_archive("discarding")
        if ids := archive.of_sources(sources):
            archive.remove(ids)
            self._archive_lacks_text = True

    def save(self, path: str | os.PathLike[str], notes: dict[str, str] | None = None) -> None:
        """Write the memory, the waiting text and the archive to one file, atomically. The stream does not change."""
        if self._turn or self._generated:
            self.fork().save(path, notes)
            return
        archive = self.archive
        if archive:
            archive.close()
        record = Record(self.speaker, self.system, list(self._pinned), list(self.reminders))
        record.archive_limit, record.dropped = (archive.limit, archive.dropped) if archive else (None, 0)
        record.memory_lacks_text, record.archive_lacks_text = self.memory_lacks_text, self._archive_lacks_text
        notes = {**(notes or {}), WAITING_NOTE: self._waiting_text(), RECORD_NOTE: str(record)}
        if archive:
            storage.save(archive, path, files.serialised(*self.cache.exported(notes)))
        else:
            self.cache.save(path, notes)

    @classmethod
    def load(
        cls,
        model: Any,
        tokenizer: Any,
        path: str | os.PathLike[str],
        *,
        compile: bool = False,
        archive: str | int | None = None,
        revision: str | None = None,
    ) -> Self:
        """Continue from a file that a stream or a cache saved. It keeps its archive, unless `archive` gives a size.

        `model` can also be a name or a path, as for `from_pretrained`, with no `tokenizer`. On the hub it is taken at
        `revision`, or else at the one that the state began with.
        """
        if isinstance(model, str | os.PathLike):
            header = files.read_header(path)
            model = load_runtime(resumed_name(header.model, os.fspath(model)), None, header.dtype, revision=revision)
        elif revision is not None:
            raise InputError("a revision goes with a model's name, not with a model that is loaded already")
        stream = cls.__new__(cls)
        stream._set_up(model, tokenizer, compile)
        with container.opened(path) as file:
            cache, notes = stream.runtime.load_cache(file or path), files.read_header(file or path).notes
            try:
                stream._resume(cache, notes.get(WAITING_NOTE) and str(notes[WAITING_NOTE]))
                stream._adopt(Record.of(notes), file)
            except ValueError as error:
                raise StateError(f"{path} has a note named {WAITING_NOTE!r} that no Stream wrote ({error})") from None
        if archive is not None:
            stream.resize_archive(archive)
        return stream

    def _adopt(self, record: Record, file: container.Container | None) -> None:
        self.speaker, self.system = record.speaker, record.system
        self.reminders, self._pinned = tuple(record.reminders), tuple(record.opening)
        self.memory_lacks_text, self._archive_lacks_text = record.memory_lacks_text, record.archive_lacks_text
        if file:
            self.archive = storage.load(file, parse_size(record.archive_limit or 0))
            self.archive.dropped = record.dropped

    def _write(
        self, turn: Turn, forgettings: int, max_new_tokens: int, options: dict[str, Any]
    ) -> Iterator[Thought | str]:
        if forgettings != self._forgettings:  # its passages may be gone
            return
        self.keep_answer()
        writer = turn.begin(framing(self))
        if self.archive:  # not before: a fork would index it
            self.archive.add_message(turn.question, USER, defer=True)
        if turn.is_on_a_fork:
            writer.stream.archive = None
        splitter = writer.await_thoughts()
        pieces, before = writer.generate(max_new_tokens, **options), writer.stream.tokens
        self._turn = turn
        for piece in chain(pieces, [None]):
            thought, said = splitter.push(piece or "", is_last=piece is None)
            turn.thoughts += [thought] * bool(thought)
            turn.pieces += [said] * bool(said)
            yield from [Thought(thought)] * bool(thought) + [said] * bool(said)
            if self._turn is not turn:
                return
        turn.tokens, turn.has_ended, turn.is_cut_short = writer.stream.tokens - before, True, not writer.answered
        self.keep_answer()

    @property
    def _pinned_text(self) -> str:
        return "".join(piece for piece, _ in self._pinned)

    def _forget_elsewhere(self, archive: Archive, wanted: forgetting.Wanted) -> bool:
        """Drop the names, notes and instructions that have the text, and tell if they or the last tokens had it."""
        before = (self.reminders, self.system, self._pinned)
        self.reminders = tuple(note for note in self.reminders if not wanted.is_in(note))
        self.system = None if wanted.is_in(self.system or "") else self.system
        self._pinned = () if wanted.is_in(self._pinned_text) else self._pinned
        is_changed = forgetting.redact_names(archive, wanted) or before != (self.reminders, self.system, self._pinned)
        return is_changed or wanted.is_in(self.recent_text)

    def _rebuild_memory(self, archive: Archive) -> None:
        in_turns, self.memory_lacks_text = bool(self.speaker), True
        self.restart()
        for piece, markup in self._pinned:
            self.read(piece, pin=True, markup=markup)
        if self.system:
            framing(self).instruct(self.system)
        self.memory_lacks_text, self._archive_lacks_text = not replay(self, archive, in_turns), False


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool("".join(checked_pieces(value)).strip())
