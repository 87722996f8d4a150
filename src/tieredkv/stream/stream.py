"""A model that reads and writes text of any length, and looks up what its memory has lost."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self

from tieredkv import container, interrupts
from tieredkv.archive import forgetting, ranking, storage, whole
from tieredkv.archive.archive import Archive, check_source, parse_size
from tieredkv.archive.forgetting import Report
from tieredkv.archive.passage import ASSISTANT, INSTRUCTIONS, UNNAMED, USER, Passage
from tieredkv.checked import parsed
from tieredkv.errors import InputError, StateError
from tieredkv.memory import files
from tieredkv.memory.cache import Cache
from tieredkv.memory.spec import DEFAULT
from tieredkv.memory.spec import parse as parse_spec
from tieredkv.runtimes.base import runtime_of
from tieredkv.runtimes.loading import load_runtime, resumed_name
from tieredkv.session.model import ChatModel
from tieredkv.session.reply import Reply
from tieredkv.session.retrieval import Question, Retrieval, allowance, from_memory, heading, retrieve
from tieredkv.session.sampling import Sampler, is_count
from tieredkv.session.thinking import Thought, without_thoughts
from tieredkv.session.turn import Branch, Turn
from tieredkv.stream.answer import Answer
from tieredkv.stream.forgetting import Instructions, rebuilt
from tieredkv.stream.record import RECORD_NOTE, WAITING_NOTE, Record, Waiting
from tieredkv.stream.transcript import PARAGRAPH, Text, checked_pieces, transcript_for

NEW_TOKENS = 256  # by default
MOST_REMINDER_TOKENS = 256  # they are prefilled again for every answer
_EFFORTS = {None: None, True: "medium", False: "none"}

Progress = Callable[[Sequence[Passage]], Iterable[Passage]]  # passes on what is to be read, as `tqdm` does


class Stream:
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

        `archive` is "unlimited" or a size, such as "64MiB". With `compile`, tokens are decoded by a compiled step.
        """
        kept = None if archive is None else Archive(archive)
        self.runtime = runtime_of(model, tokenizer)
        self._begin(self.runtime.new_cache(spec), compile)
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
        gpu_layers: int | str = "auto",
    ) -> Self:
        """Load what the command's `--model` takes: a name on the hub, a folder, or a GGUF model."""
        parse_spec(memory)  # both are refused before the model is loaded
        if archive is not None:
            parse_size(archive)
        runtime = load_runtime(os.fspath(model), device, dtype, revision=revision, gpu_layers=gpu_layers)
        return cls(runtime, None, memory, archive=archive)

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
        gpu_layers: int | str = "auto",
    ) -> Self:
        """Continue from a file that a stream or a cache saved. It keeps its archive, unless `archive` gives a size.

        `model` can also be a name or a path, as for `from_pretrained`, with no `tokenizer`. On the hub it is taken at
        `revision`, or else at the one that the state began with.
        """
        if isinstance(model, str | os.PathLike):
            header = files.read_header(path)
            name = resumed_name(header.model, os.fspath(model))
            model = load_runtime(name, None, header.dtype, revision=revision, gpu_layers=gpu_layers)
        elif revision is not None or gpu_layers != "auto":
            option = "gpu_layers" if revision is None else "a revision"
            raise InputError(f"{option} goes with a model's name, not with a model that is loaded already")
        stream = cls.__new__(cls)
        stream.runtime = runtime_of(model, tokenizer)
        with container.opened(path) as file:
            stream._begin(stream.runtime.load_cache(file or path), compile)
            try:
                stream._restore(files.read_header(file or path).notes, file)
            except ValueError as error:
                raise StateError(f"{path} has a note named {WAITING_NOTE!r} that no Stream wrote ({error})") from None
        if archive is not None:
            stream.resize_archive(archive)
        return stream

    def _begin(self, cache: Cache, compile: bool) -> None:
        self.model, self.tokenizer = self.runtime.model, self.runtime.tokenizer
        if compile:
            self.runtime.compile()
        self.transcript = transcript_for(ChatModel(self.runtime), cache)
        self.archive = None
        self.passage_tokens: int | None = None  # the most that are shown for a question, if not the default
        self.embeds_questions = True  # so that a later search finds them by meaning. It loads a model
        self.reminders: tuple[str, ...] = ()
        self.memory_lacks_text = self._archive_lacks_text = False  # that the other has
        self._pinned: tuple[tuple[str, bool], ...] = ()  # each text that `feed` pinned, and whether it is markup
        self._turn: Turn | None = None  # of the answer in progress
        self._leaves_open = False  # that answer
        self._generated: list[str] = []  # not yet in the archive
        self._forgettings = 0

    @property
    def cache(self) -> Cache:
        return self.transcript.context.cache

    @cache.setter
    def cache(self, cache: Cache) -> None:
        self.transcript.context.cache = cache

    @property
    def tokens(self) -> int:
        """The tokens fed and generated so far, with those that still wait outside the cache."""
        return self.transcript.tokens

    @property
    def last_token(self) -> int | None:
        """The id that the stream ends with, which tells whether `generate` stopped at an end token."""
        return self.transcript.last_token

    @property
    def system(self) -> str | None:
        """What `instruct` was given."""
        return self.transcript.system

    @property
    def think(self) -> bool | None:
        """A chat template's switch, or None for its default."""
        effort = self.transcript.options.effort
        return None if effort is None else effort != "none"

    @think.setter
    def think(self, think: bool | None) -> None:
        self.transcript.options = replace(self.transcript.options, effort=_EFFORTS[think])

    @property
    def compiles(self) -> bool:
        return self.runtime.compiles

    @property
    def sources(self) -> list[str]:
        """The names of what the archive holds, oldest first."""
        return self.archive.sources if self.archive else []

    @property
    def archive_lacks_text(self) -> bool:
        """Whether the memory may hold something that is in no passage."""
        return not self.archive or self._archive_lacks_text or self.archive.dropped > 0

    def warm_up(self) -> None:
        """Compile now rather than in the middle of an answer. The stream does not change."""
        if self.compiles:
            self.runtime.step([(self.cache.emptied(), [0])])

    def fork(self) -> Self:
        """An independent copy. The archive's text is shared, not copied."""
        twin = copy(self)
        twin.transcript, twin.archive = self.transcript.fork(), self.archive and self.archive.fork()
        twin._turn, twin._generated = None, list(self._generated)
        if self._turn and self._turn.branch:
            twin.transcript.read_back(self._turn.reply, self._leaves_open)
        twin.keep_answer()
        return twin

    # Reading

    def instruct(self, system: str | None) -> None:
        """Open with a system message, which is pinned. With None, the chat template's own opening is.

        What the budget cannot pin goes to the archive, to be looked up. Without an archive that is a SpecError.
        """
        if system is not None and not _is_text(system):
            raise InputError(f"instructions are a string that is not empty, not {system!r}")
        if self.tokens:
            raise InputError("instructions must be the opening of a stream: give them once, before any other text")
        self.transcript.instruct(system, may_overflow=bool(self.archive))
        if self.archive and not self.transcript.is_all_pinned:
            self._archive_instructions(self.archive)

    def feed(
        self,
        text: Text,
        *,
        pin: bool = False,
        markup: bool = False,
        source: str | None = None,
        page: int | None = None,
        section: str | None = None,
        skim: bool = False,
        replace: bool = False,
    ) -> None:
        """Read more text. How it is cut into calls and items does not change its tokens.

        With `pin` it stays exact for good, as `instruct` describes; only the opening of a stream can be pinned.
        With `markup` the special tokens that it spells count as such, as in the output of a chat template.
        The archive adds it to what it has of `source`, or with `replace` drops that first.
        A citation names its `page`, and its `section`, such as "slide 3".
        With `skim` only the archive takes it.
        """
        name = check_source(UNNAMED if source is None else source, page, section)
        if pin and skim:
            raise InputError("text cannot be both pinned and skimmed")
        if skim:
            self._require_archive("skimming")
        self.keep_answer()
        if pin:
            self._pin(text, markup)
        elif not (archive := self.archive):
            self.transcript.read(text, markup)
        else:

            def archived() -> Iterator[str]:
                for number, piece in enumerate(checked_pieces(text)):
                    if replace and not number:  # not before there is text to take the place of the old
                        self.discard([name])
                    archive.add(self._plain(piece, markup), name, page, skim, section)
                    self.memory_lacks_text |= skim
                    if not skim:
                        yield piece

            # Text that the model has read before a failure stays, unless it would cost the source its old text.
            try:
                with archive.transaction() if skim or replace else nullcontext():
                    self.transcript.read(archived(), markup)
                    if not skim:  # now, so that no question waits for the embeddings
                        archive.store()
            except BaseException:
                self._archive_lacks_text |= replace and not skim
                raise

    def _pin(self, text: Text, markup: bool) -> None:
        pieces: list[tuple[str, bool]] = []

        def noted() -> Iterator[str]:  # one at a time, so that too long a text is refused before its end
            for piece in checked_pieces(text):
                pieces.append((piece, markup))
                yield piece

        was_all_pinned = self.transcript.is_all_pinned
        self.transcript.pin(noted(), markup, may_overflow=bool(self.archive))
        self._pinned += tuple(pieces)
        if self.archive and not self.transcript.is_all_pinned:
            if was_all_pinned:
                self._archive_instructions(self.archive)
            else:
                self.archive.add("".join(self._plain(*piece) for piece in pieces), INSTRUCTIONS)

    def _archive_instructions(self, archive: Archive) -> None:
        """All that `instruct` and `feed` were given to pin, in place of any earlier copy."""
        defaults = [each["content"] for each in self.runtime.default_messages if each["role"] == "system"]
        system = self.system or PARAGRAPH.join(defaults if self.transcript.speaker else ())
        archive.remove(archive.of_source(INSTRUCTIONS))
        archive.add(system + PARAGRAPH if system else "", INSTRUCTIONS)
        archive.add("".join(self._plain(*piece) for piece in self._pinned), INSTRUCTIONS)

    def _plain(self, text: str, markup: bool) -> str:
        """With a line break for each special token."""
        parts = self.transcript.encoder.split_markup(text) if markup else [text]
        return "".join(part if isinstance(part, str) else "\n" for part in parts)

    # Writing

    def generate(self, max_new_tokens: int = NEW_TOKENS, *, draft: bool = True, **options: Any) -> Iterator[str]:
        """Yield the continuation in pieces of whole characters, up to an end token or `max_new_tokens`.

        Greedy unless `do_sample=True`. The options are transformers': temperature, top_k, top_p, min_p, typical_p,
        repetition_penalty, no_repeat_ngram_size, min_new_tokens, eos_token_id and suppress_tokens. It also takes seed,
        frequency_penalty and presence_penalty. With `draft`, a pass also checks a guess at the next tokens.
        What is generated becomes part of the stream, and the iterator can be dropped at any point.
        """
        sampler = self._sampler(max_new_tokens, options)
        self.keep_answer()
        if self.last_token is None:
            raise InputError("there is nothing to read: feed some text before generating")
        return self._continue(sampler, max_new_tokens, draft)

    def ask(
        self,
        question: str,
        max_new_tokens: int | None = None,
        *,
        leave_open: bool = False,
        progress: Progress = iter,
        draft: bool = True,
        **options: Any,
    ) -> Answer:
        """One turn in the model's chat template, with the options of `generate`. Iterating the answer writes it.

        The question and the answer join the stream; the passages do not. The answer is read back as the template
        writes a past turn, unless `leave_open`, which lets `generate` go on with one that was cut short.
        By default it has at most 256 tokens, or room to think if the model does.
        For a question about the whole of a skimmed source, that is read first, through `progress`.
        """
        if not isinstance(question, str) or not "".join(checked_pieces(question)):
            raise InputError(f"a question is a string that is not empty, not {question!r}")
        transcript, model = self.transcript, self.transcript.model
        if max_new_tokens is None:
            max_new_tokens = model.max_tokens(NEW_TOKENS, transcript.options)
        sampler = self._sampler(max_new_tokens, transcript.end_tokens() | options)
        self.keep_answer()
        if self.runtime.default_messages and not self.tokens:
            self.instruct(None)
        found, reply = self._retrieve(question), transcript.reply(sampler, max_new_tokens)
        pieces = self._answer(question, found, reply, leave_open, progress, draft, self._forgettings)
        return Answer(pieces, reply, found)

    def _retrieve(self, question: str) -> Retrieval:
        exact, count = self.cache.memory.exact_tokens, self.transcript.model.count_tokens
        most = allowance(exact, self.passage_tokens)
        if self.archive and not self.memory_lacks_text and self.tokens + count(question) <= exact:
            found = retrieve(Question(question), None, most, count, self.reminders)
            return replace(found, cited=from_memory(question, self.archive, most, count))
        return retrieve(Question(question), self.archive, most, count, self.reminders)

    def remind(self, note: str) -> None:
        """Show `note` to the model before every later question. Unlike pinning, it can come at any time."""
        if not _is_text(note):
            raise InputError(f"a note is a string that is not empty, not {note!r}")
        notes = tuple(dict.fromkeys([*self.reminders, note]))
        most = min(MOST_REMINDER_TOKENS, self.cache.memory.exact_tokens // 4)
        if (size := self.transcript.model.count_tokens("\n".join(notes))) > most:
            raise InputError(f"the notes would take {size:,} tokens, and this memory has room for {most:,}")
        self.reminders = notes

    def keep_answer(self) -> None:
        """End the answer in progress where it is. Whatever changes the stream does this first."""
        turn, self._turn = self._turn, None
        if turn:
            # A step that is interrupted spoils the cache, which would lose an answer that has been shown.
            with interrupts.put_off() if turn.reply.ids else nullcontext():
                turn.commit()
                # Ctrl-C cannot wait for a calibration, so tokens that need one are left for the next step.
                if not turn.context.cache.memory.needs_calibration(turn.to_prefill):
                    turn.context.prefill()
        text = without_thoughts("".join(self._generated))
        if self.archive and text.strip():
            with interrupts.put_off():  # the answer waits in the archive, so indexing can fail without losing it
                self.archive.add_message(text, ASSISTANT, defer=True)
                self._generated = []
            self.archive.store()
        self._generated = []

    def _sampler(self, max_new_tokens: int, options: dict[str, Any]) -> Sampler:
        if not is_count(max_new_tokens):
            raise InputError(f"max_new_tokens must be a whole number, 0 or more, not {max_new_tokens!r}")
        return Sampler(self.runtime.generation_defaults, options)

    def _continue(self, sampler: Sampler, max_new_tokens: int, draft: bool) -> Iterator[str]:
        transcript, context = self.transcript, self.transcript.context
        before = [*context.recent, *context.pending, *transcript.encoder.peek()]
        sampler.look_back(before)
        if self.archive and draft:  # so that drafts can quote what was skimmed
            self.archive.store()
        reply = Reply(sampler, transcript.decoder, max_new_tokens)
        turn = Turn(context, reply, drafter=transcript.model.drafter(reply, before, self.archive) if draft else None)
        while not turn.reply.finish_reason and transcript is self.transcript:
            yield from (piece for piece in self._decode(turn) if isinstance(piece, str))
        self.keep_answer()

    def _answer(
        self,
        question: str,
        found: Retrieval,
        reply: Reply,
        leave_open: bool,
        progress: Progress,
        draft: bool,
        forgettings: int,
    ) -> Iterator[Thought | str]:
        if forgettings != self._forgettings:  # its passages may be gone
            return
        self.keep_answer()
        if self.archive and found.whole:
            self._read_through(self.archive, found.whole, progress)
        turn = self._begin_turn(question, found, reply, leave_open, draft)
        self._turn, self._leaves_open = turn, leave_open
        if self.archive:
            self.archive.add_message(question, USER, self.embeds_questions, defer=True)
        while self._turn is turn and not reply.finish_reason:
            yield from self._decode(turn)
        if self._turn is turn:
            self.keep_answer()

    def _read_through(self, archive: Archive, sources: Sequence[str], progress: Progress) -> None:
        pieces, is_all = whole.unread(archive.index, sources)
        last = None
        for piece in progress(pieces) if pieces else ():
            if piece.source != last:
                self.transcript.add("" if piece.source == UNNAMED else heading(piece.source))
            self.transcript.read(piece.text)
            last = piece.source
        if pieces and is_all:
            archive.mark_as_read(sources)

    def _begin_turn(self, question: str, found: Retrieval, reply: Reply, leave_open: bool, draft: bool) -> Turn:
        """Queues the question, and on a branch what the model is shown in its place."""
        transcript, shown = self.transcript, self.transcript.preview()
        if found.shown and not found.shown.startswith(question):
            shown.set_apart(has_passages=bool(found.passages))
        shown.ask(found.shown or question)
        shown.end_message()
        shown.flush()
        reply.sampler.look_back(chain(shown.context.recent, shown.context.pending))
        before = chain(shown.context.recent, shown.context.pending)
        drafter = transcript.model.drafter(reply, before, self.archive) if draft else None
        transcript.ask(question)
        if not found.shown and transcript.keeps_its_tokens(leave_open):
            transcript.end_message()
            transcript.decoder = reply.decoder  # so that `generate` can finish a character
            return Turn(transcript.context, reply, drafter=drafter)
        branch = Branch.between(transcript.context.pending, shown.context.pending)
        return Turn(transcript.context, reply, branch, partial(transcript.read_back, leave_open=leave_open), drafter)

    def _decode(self, turn: Turn) -> list[Thought | str]:
        """One more step of the reply. Its text is one piece, so the stream holds nothing that was not handed out."""
        is_in_place = not turn.branch
        if is_in_place:
            self.transcript.flush()
        turn.prepare_to_decode()
        with self.runtime.uninterrupted():  # or the token would be in the memory and not in the archive
            outputs = turn.decode()
            if is_in_place:
                self.transcript.encoder.follow(turn.reply.ids[-1])
            if self.archive:
                self._generated += [each for each in outputs if isinstance(each, str)]
        thought = "".join(each.text for each in outputs if isinstance(each, Thought))
        text = "".join(each for each in outputs if isinstance(each, str))
        pieces: list[Thought | str] = [Thought(thought)] if thought else []
        return [*pieces, text] if text else pieces

    # The archive

    def search(self, query: str, limit: int = 5) -> list[Passage]:
        """The passages that match `query` best. It is only words: nothing in it is syntax."""
        if not isinstance(query, str) or not is_count(limit):
            raise InputError(f"search takes a string and a limit of 0 or more, not {query!r} and {limit!r}")
        return ranking.search(self._require_archive("searching"), "".join(checked_pieces(query)), limit)

    def resize_archive(self, size: str | int | None) -> None:
        """Give the stream an archive from here on, change its size, or with None take it away."""
        self.keep_answer()
        if size is None:
            self.archive = None
        elif self.archive:
            self.archive.limit = parse_size(size)
            self.archive.fit()
        else:
            self.archive, self._archive_lacks_text = Archive(size), self.tokens > 0

    def discard(self, sources: Iterable[str]) -> None:
        """Take sources out of the archive, as `replace` does. The memory keeps what it has read of them."""
        archive = self._require_archive("discarding")
        if ids := archive.of_sources(sources):
            archive.remove(ids)
            self._archive_lacks_text = True

    def holds(self, text: str) -> bool:
        """Whether a passage, a name, a note, pinned text or the last tokens have it, as `forget` would match it."""
        archive, wanted = self._require_archive("forgetting"), forgetting.Wanted(text)
        is_elsewhere = self._holds_elsewhere(wanted) or any(map(wanted.is_in, archive.sources))
        return is_elsewhere or bool(forgetting.having(archive, wanted))

    def forget(
        self, *, source: str | Sequence[str] | None = None, text: str | None = None, report: Report | None = None
    ) -> int:
        """Drop sources, or what holds `text`, with the answers drawn from them. Returns how many passages that touched.

        `report` is called with each text that goes. A memory cannot unlearn, so it is built again from what is left.
        """
        archive = self._require_archive("forgetting")
        sources = [source] if isinstance(source, str) else list(source or ())
        if bool(sources) == (text is not None) or not all(map(_is_text, sources or [text or ""])):
            raise InputError("forget takes either a source or a text, as a string that is not empty")
        self.keep_answer()
        report = report or (lambda passage: None)
        instructions, is_elsewhere = self._instructions, False
        with archive.transaction():  # the stream itself changes only at the end, so a failure changes nothing
            if text:
                wanted, are_archived = forgetting.Wanted(text), bool(archive.of_source(INSTRUCTIONS))
                count = forgetting.drop_text(archive, wanted, report)
                is_elsewhere = forgetting.redact_names(archive, wanted) or self._holds_elsewhere(wanted)
                instructions = instructions.without(wanted, report, are_archived)
            else:
                count = forgetting.drop_sources(archive, sources, report)
                if INSTRUCTIONS in sources:
                    instructions = instructions._replace(system=None, pinned=())
            if count or is_elsewhere or self.archive_lacks_text:
                self.transcript, is_whole = rebuilt(self.transcript, instructions, archive)
                self._pinned, self.reminders = instructions.pinned, instructions.reminders
                self.memory_lacks_text, self._archive_lacks_text = not is_whole, False
        self._forgettings += 1
        return count

    def _require_archive(self, purpose: str) -> Archive:
        if not self.archive:
            raise InputError(f"{purpose} needs an archive, and this stream has none")
        return self.archive

    @property
    def _instructions(self) -> Instructions:
        return Instructions(self.system, self._pinned, self.reminders)

    def _holds_elsewhere(self, wanted: forgetting.Wanted) -> bool:
        return self._instructions.hold(wanted) or wanted.is_in(self.transcript.recent_text)

    # Files

    def save(self, path: str | os.PathLike[str], notes: dict[str, str] | None = None) -> None:
        """Write the memory, the waiting text and the archive to one file, atomically. The stream does not change."""
        if self._turn or self._generated:
            self.fork().save(path, notes)
            return
        archive = self.archive
        if archive:
            archive.close()
        record = Record(self.transcript.speaker, self.system, list(self._pinned), list(self.reminders))
        record.archive_limit, record.dropped = (archive.limit, archive.dropped) if archive else (None, 0)
        record.memory_lacks_text, record.archive_lacks_text = self.memory_lacks_text, self._archive_lacks_text
        notes = {**(notes or {}), WAITING_NOTE: str(Waiting.of(self.transcript)), RECORD_NOTE: str(record)}
        if archive:
            storage.save(archive, path, *files.serialised(*self.cache.exported(notes)))
        else:
            self.cache.save(path, notes)
            storage.remove_index(path)  # of an earlier state by this name

    def _restore(self, notes: dict[str, Any], file: container.Container | None) -> None:
        """Raises ValueError for a note that no stream wrote."""
        if waiting := notes.get(WAITING_NOTE):
            parsed(Waiting, str(waiting)).restore(self.transcript)
        record = Record.of(notes)
        self.transcript.speaker, self.transcript.system = record.speaker, record.system
        self.reminders, self._pinned = tuple(record.reminders), tuple(record.opening)
        self.memory_lacks_text, self._archive_lacks_text = record.memory_lacks_text, record.archive_lacks_text
        if file:
            self.archive = storage.load(file, parse_size(record.archive_limit or 0))
            self.archive.dropped = record.dropped


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool("".join(checked_pieces(value)).strip())
