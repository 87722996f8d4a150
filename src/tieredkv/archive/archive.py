"""The text that a stream has met."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Self

from tieredkv.archive import records, semantic, words
from tieredkv.archive.cutting import LONGEST, cut
from tieredkv.archive.index import Change, Index
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, USER, Entry, Passage
from tieredkv.errors import ArchiveFullWarning, InputError
from tieredkv.sizes import Size, counted, readable

DEFAULT_SIZE = "unlimited"
UNLIMITED = 1 << 52  # bytes. No disk holds as many, and JSON keeps the number exact
SMALLEST, LARGEST = Size(1 << 10), Size(16 << 30)
LONGEST_NAME = 4096  # bytes
MOST_EMBEDDED = 16_000  # characters that can arrive at once and still be embedded, which is slow
_STEP = 1 << 18  # characters that are cut at a time
_BATCH = 1024  # passages that are indexed together
_SPARE = 16  # a full archive frees this part of itself at once, since each drop costs a save of the whole file
PHRASE_WORDS = 3  # by which a quotation is recognised
SEARCHED_PASSAGES = 1 << 14  # the newest, for a phrase, so that the time does not grow with the archive


def parse_size(size: str | int) -> int:
    """The bytes that `size` stands for: a number of them, a size such as "64MiB", or "unlimited"."""
    parsed = None
    if isinstance(size, str):
        name = size.strip().lower()
        parsed = Size(UNLIMITED) if name == "unlimited" else Size.parse(name)
    elif type(size) is int:
        parsed = Size(size)
    if parsed == Size(UNLIMITED):
        return UNLIMITED
    if not parsed or not SMALLEST.nbytes <= parsed.nbytes <= LARGEST.nbytes:
        raise InputError(
            f"an archive's size is from {SMALLEST} to {LARGEST}, such as 64MiB, or unlimited, not {size!r}"
        )
    return parsed.nbytes


def check_source(name: str, page: int | None = None, section: str | None = None) -> str:
    _check_name("source", name)
    if name == CONVERSATION:
        raise InputError(f"a source cannot be named {name!r}: that is the messages' name")
    if section is not None:
        _check_name("section", section)
    if page is not None and (type(page) is not int or not 0 < page < 1 << 32):
        raise InputError(f"pages are numbered from 1, not {page!r}")
    return name


def _check_name(kind: str, name: str) -> None:
    if not isinstance(name, str) or not name or len(name.encode(errors="replace")) > LONGEST_NAME:
        raise InputError(f"a {kind}'s name is a string of 1 to {LONGEST_NAME:,} bytes, not {str(name)[:80]!r}")
    if name != name.encode(errors="replace").decode():
        raise InputError(f"a {kind} cannot be named {name!r}: that is not valid Unicode")


def _is_one_word(pair: str) -> bool:
    return len(pair) == 2 and pair.isalnum()


def with_embeddings(passages: Sequence[Passage]) -> list[Entry]:
    """Only passages that the model reads can afford an embedding, and its own answers need none."""
    texts = ["" if each.skimmed or each.speaker == ASSISTANT else each.text.strip() for each in passages]
    vectors = iter(semantic.embedded([text for text in texts if text]))
    return [(passage, next(vectors) if text else b"") for passage, text in zip(passages, texts, strict=True)]


class Archive:
    """Passages in the order in which they came. A passage goes by its position, which holds until one is removed.

    `limit` bounds `nbytes`, which is what the passages take in a state file. `dropped` counts those that it cost.
    A method that fails changes nothing.
    """

    def __init__(self, size: str | int = DEFAULT_SIZE) -> None:
        # No value here is changed in place, so a shallow copy is a snapshot.
        self.limit, self.dropped, self.index = parse_size(size), 0, Index()
        self.had_structure = False  # once a passage has a section or headings, the state file needs a later format
        self._waiting: tuple[Passage, ...] = ()  # cut, and not yet in the index
        self._open: Passage | None = None  # the end of the last text, which more text would join
        self._before = ""  # the text of the passage before that
        self._has_warned = False

    @classmethod
    def joined(cls, archives: Iterable["Archive"]) -> Self:
        """The passages of all of them, to be searched as one. It costs no more for large archives than for small."""
        whole = cls()
        for archive in archives:
            archive.close()
            whole.index = Index([*whole.index.parts, *archive.index.parts])
        return whole

    def fork(self) -> Self:
        """An independent archive, at a cost that does not depend on its size."""
        self.store()
        return copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.fork()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo every change in the block if it raises, even by Ctrl-C. Transactions can nest."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise
        finally:
            before.clear()  # a traceback would keep it, and with it the files of passages that go later

    def __repr__(self) -> str:
        return f"Archive({self.count:,} passages, {self._size})"

    @property
    def count(self) -> int:
        return self.index.count

    @property
    def nbytes(self) -> int:
        return self.index.nbytes

    @property
    def _size(self) -> str:
        if self.limit == UNLIMITED:
            return readable(self.nbytes)
        return f"{readable(self.nbytes)} of at most {readable(self.limit)}"

    @property
    def summary(self) -> str:
        self.close()
        dropped = f", having dropped its oldest {self.dropped:,}" if self.dropped else ""
        return f"an archive of {counted(self.count, 'passage')} in {self._size}{dropped}"

    @property
    def sources(self) -> list[str]:
        self.close()
        return self.index.sources()

    def passage(self, position: int) -> Passage:
        return self.index.passage(position)

    def newest(self) -> Iterator[Passage]:
        """Every passage, from the last to the first."""
        self.close()
        return map(self.index.passage, reversed(range(self.count)))

    def around(self, text: str) -> str:
        """A passage that has the last whole words of `text` in their order, with the passage after it. Or nothing."""
        phrase = words.WORD.findall(words.folded(text))[1 : -1 if text[-1:].isalnum() else None]  # the ends may be cut
        phrase = phrase[-PHRASE_WORDS:]
        if len(phrase) < PHRASE_WORDS or all(word.lower() in words.STOP_WORDS for word in phrase):
            return ""
        for column in ("told", "answer"):
            for position in self.index.newest_having(" ".join(phrase), column, SEARCHED_PASSAGES):
                return "".join(
                    self.index.passage(at).text for at in range(position, min(position + 2, self.index.count))
                )
        return ""

    def of_source(self, source: str) -> list[int]:
        self.close()
        return self.index.of_source(source)

    def of_sources(self, sources: Iterable[str]) -> list[int]:
        return sorted(position for source in set(sources) for position in self.of_source(source))

    def add(
        self, text: str, source: str, page: int | None = None, skimmed: bool = False, section: str | None = None
    ) -> None:
        """Go on with the text of `source`. It is indexed in batches, and at the latest when it is needed."""
        with self.transaction():
            end = self._open
            if not end or (end.source, end.page, end.skimmed, end.section) != (source, page, skimmed, section):
                self._end_passage()
                last = self._last_of(source)
                end = last.following("") if last and not last.speaker else Passage("", source)
                headings = end.headings if end.section == section else ()
                self._open = end._replace(page=page, skimmed=skimmed, section=section, headings=headings)
                self._before = last.text if last and (last.page, last.section) == (page, section) else ""
                if last and last.following("") == self._open and _is_one_word(last.text[-1:] + text[:1]):
                    self.remove(self.of_source(source)[-1:])  # a search or a save has cut a word in two
                    before = self._last_of(source) or Passage("")
                    self._open, self._before = last._replace(headings=before.headings), before.text
            self._extend(text)

    def add_message(self, text: str, speaker: str, embed: bool = True, defer: bool = False) -> None:
        """A message of the user begins a turn. With `defer` it is indexed only when needed, and no answer waits."""
        with self.transaction():
            self._end_passage()
            self._begin_message(speaker, self._last_of(CONVERSATION), embed)
            self._extend(text)
            self._end_passage()
            if not defer:
                self.store()

    def with_message(self, text: str, speaker: str, embed: bool) -> "Archive":
        """The archive as it would be with one more message, to be searched. No segment of this one takes the text."""
        self.close()
        last, alone = self._last_of(CONVERSATION), Archive()
        alone._begin_message(speaker, last, embed)
        alone._extend(text)
        return Archive.joined([self, alone])

    def mark_as_read(self, sources: Iterable[str]) -> None:
        """For skimmed sources that the model has now read."""
        positions = self.of_sources(sources)
        passages = [passage._replace(skimmed=False) for passage, _ in self.index.entries(positions)]
        entries = dict(zip(positions, with_embeddings(passages), strict=True))
        self.change(positions, lambda position, _: [entries[position]])

    def close(self) -> None:
        """End the open passage, so that all the text can be found."""
        if self._open or self._waiting:
            with self.transaction():
                self._end_passage()
                self.store()

    def store(self) -> None:
        """Index the passages that are whole."""
        if self._waiting:
            with self.transaction():
                self.take(with_embeddings(self._waiting))
                self._waiting = ()

    def take(self, entries: Sequence[Entry]) -> None:
        """Add passages as they are."""
        with self.transaction():
            self.index = self.index.extended(entries)
            self.had_structure |= any(passage.section or passage.headings for passage, _ in entries)
            self.fit()

    def remove(self, positions: Iterable[int]) -> None:
        """The files of the index may keep their text until `purge`, which a save calls."""
        self.index = self.index.without(sorted(set(positions)))

    def change(self, positions: Sequence[int], change: Change) -> None:
        """Put what `change` gives in the place of each passage at `positions`, which must be in order."""
        with self.transaction():
            self.index = self.index.changed(positions, change)
            self.fit()

    def purge(self) -> None:
        """Let go of the files that hold removed passages. Each is freed once no fork uses it either."""
        self.index = self.index.purged()

    def fit(self) -> None:
        """Drop the oldest passages if there are too many."""
        if self.nbytes <= self.limit:
            return
        entries, excess, count = self.index.entries(), self.nbytes - self.limit + self.limit // _SPARE, 0
        while excess > 0:
            excess -= records.size(next(entries))
            count += 1
        with self.transaction():
            self.remove(range(count))
            self.dropped += count
            if not self._has_warned:
                self._has_warned = True
                full = f"the archive is full at {readable(self.limit)}, and drops its oldest passages"
                warnings.warn(full, ArchiveFullWarning, stacklevel=2)

    def _last_of(self, source: str) -> Passage | None:
        for passage in reversed(self._waiting):
            if passage.source == source:
                return passage
        position = self.index.last_of(source)
        return None if position is None else self.passage(position)

    def _begin_message(self, speaker: str, last: Passage | None, embed: bool) -> None:
        turn = ((last and last.turn) or 0) + (speaker == USER)
        self._open, self._before = Passage("", CONVERSATION, speaker=speaker, turn=max(turn, 1), skimmed=not embed), ""

    def _end_passage(self) -> None:
        if self._open:
            self._waiting += tuple(cut(self._open, self._before, is_complete=True)[0])
        self._open = None

    def _extend(self, text: str) -> None:
        for start in range(0, len(text), _STEP):
            assert self._open is not None
            longer = self._open._replace(text=self._open.text + text[start : start + _STEP])
            whole, self._open = cut(longer, self._before)
            self._waiting += tuple(whole)
            self._before = whole[-1].text if whole else self._before
            if len(self._waiting) >= min(_BATCH, self.limit // LONGEST):
                self.store()
