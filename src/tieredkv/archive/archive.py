"""The text that a stream has met, up to a size."""

import warnings
from collections.abc import Iterable, Iterator
from copy import copy
from functools import reduce
from operator import or_
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from tieredkv.archive import records, semantic
from tieredkv.archive.cutting import LONGEST, cut
from tieredkv.archive.index import Entry, Index, told_and_echoed
from tieredkv.archive.passage import CONVERSATION, USER, Passage
from tieredkv.archive.spans import Spans
from tieredkv.container import Log
from tieredkv.errors import ArchiveFullWarning, InputError
from tieredkv.sizes import Size, readable

DEFAULT_SIZE = "unlimited"
UNLIMITED = 1 << 52  # bytes. No disk holds as many, and JSON keeps the number exact
SMALLEST, LARGEST = Size(1 << 10), Size(16 << 30)
LONGEST_NAME = 4096  # bytes
_STEP = 1 << 18  # characters that are cut at a time
_BATCH = 2048  # passages in one transaction
_SPARE = 16  # a full archive frees this part of itself at once, since each drop costs a save of the whole file
_VIEWS: "WeakKeyDictionary[Index, WeakSet[Archive]]" = WeakKeyDictionary()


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


def check_source(name: str, page: int | None = None) -> str:
    if not isinstance(name, str) or not name or len(name.encode(errors="replace")) > LONGEST_NAME:
        raise InputError(f"a source's name is a string of 1 to {LONGEST_NAME:,} bytes, not {str(name)[:80]!r}")
    if name == CONVERSATION or name != name.encode(errors="replace").decode():
        raise InputError(f"a source cannot be named {name!r}: that is the messages' name, or not valid Unicode")
    if page is not None and (type(page) is not int or not 0 < page < 1 << 32):
        raise InputError(f"pages are numbered from 1, not {page!r}")
    return name


def _is_one_word(pair: str) -> bool:
    return len(pair) == 2 and pair.isalnum()


class Archive:
    """A set of the passages of an `Index`. Forks share the index, and each sees only its own set.

    `limit` bounds `nbytes`, which is what the passages take in a state file. `dropped` counts those that it cost.
    """

    def __init__(self, size: str | int = DEFAULT_SIZE) -> None:
        self.limit, self.nbytes, self.dropped = parse_size(size), 0, 0
        self.index, self.ids = Index(), Spans()
        self.saved: tuple[Spans, Log] | None = None  # what the file that it last met holds
        self._waiting: list[Passage] = []  # cut, and not yet in the index
        self._open: Passage | None = None  # the end of the last text, which more text would join
        self._has_warned = False
        _VIEWS[self.index] = WeakSet([self])

    def fork(self) -> Self:
        """An independent archive, at a cost that does not depend on its size."""
        self.store()
        twin = copy(self)
        twin._waiting = []
        with self.index.lock:
            _VIEWS[self.index].add(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def __repr__(self) -> str:
        return f"Archive({len(self.ids):,} passages, {self._size})"

    @property
    def _size(self) -> str:
        if self.limit == UNLIMITED:
            return readable(self.nbytes)
        return f"{readable(self.nbytes)} of at most {readable(self.limit)}"

    @property
    def summary(self) -> str:
        self.close()
        dropped = f", having dropped its oldest {self.dropped:,}" if self.dropped else ""
        return f"an archive of {len(self.ids):,} passage{'s' * (len(self.ids) != 1)} in {self._size}{dropped}"

    @property
    def sources(self) -> list[str]:
        self.close()
        return self.index.sources(self.ids)

    def passage(self, position: int) -> Passage:
        return self.index.passage(self.ids.at(position))

    def newest(self) -> Iterator[Passage]:
        """Every passage, from the last to the first."""
        self.close()
        return (self.passage(position) for position in reversed(range(len(self.ids))))

    def add(self, text: str, source: str, page: int | None = None, skimmed: bool = False) -> None:
        """Go on with the text of `source`. It is indexed in batches, and at the latest when it is needed."""
        end = self._open
        if not end or (end.source, end.page, end.skimmed) != (source, page, skimmed):
            self._end_passage()
            last = self._last_of(source)
            end = last.following("") if last and not last.speaker else Passage("", source)
            self._open = end._replace(page=page, skimmed=skimmed)
            if last and last.following("") == self._open and _is_one_word(last.text[-1:] + text[:1]):
                ids = self.of_source(source)  # a search or a save has cut a word in two
                self.remove(Spans.of([ids.at(len(ids) - 1)]))
                self._open = last
        self._extend(text)

    def add_message(self, text: str, speaker: str, embed: bool = True, defer: bool = False) -> None:
        """A message of the user begins a turn. With `defer` it is indexed only when needed, and no answer waits."""
        self._end_passage()
        last = self._last_of(CONVERSATION)
        turn = ((last and last.turn) or 0) + (speaker == USER)
        self._open = Passage("", CONVERSATION, speaker=speaker, turn=max(turn, 1), skimmed=not embed)
        self._extend(text)
        self._end_passage()
        if not defer:
            self.store()

    def _last_of(self, source: str) -> Passage | None:
        waiting = (each for each in reversed(self._waiting) if each.source == source)
        return next(waiting, None) or self.index.last_of(source, self.ids)

    def close(self) -> None:
        """End the open passage, so that all the text can be found."""
        self._end_passage()
        self.store()

    def store(self) -> None:
        """Index the passages that are whole. Only those that the model reads can afford an embedding."""
        if waiting := self._waiting:
            texts = ["" if passage.skimmed else told_and_echoed(passage)[0] for passage in waiting]
            vectors = iter(semantic.embedded([text for text in texts if text]))
            self._waiting = []
            self.take([(passage, next(vectors) if text else b"") for passage, text in zip(waiting, texts, strict=True)])

    def take(self, entries: list[Entry]) -> None:
        with self.index.lock:  # so that no other thread sweeps them before they are ours
            self.ids |= self.index.add(entries)
            self.nbytes += sum(map(records.size, entries))
            self.fit()

    def remove(self, ids: Spans) -> None:
        ids = ids - (ids - self.ids)
        self.nbytes -= sum(records.size(entry) for _, entry in self.index.entries(ids))
        self.ids -= ids
        self._sweep()

    def of_source(self, source: str) -> Spans:
        self.close()
        ids = self.index.of_source(source)
        return Spans.of(ids[self.ids.holds(ids)])

    def of_sources(self, sources: Iterable[str]) -> Spans:
        return reduce(or_, map(self.of_source, sources), Spans())

    def fit(self) -> None:
        """Drop the oldest passages if there are too many."""
        if self.nbytes > self.limit:
            entries, before = self.index.entries(self.ids), len(self.ids)
            while self.nbytes > self.limit - self.limit // _SPARE:
                number, entry = next(entries)
                self.nbytes -= records.size(entry)
            self.ids -= Spans([0, number + 1])
            self.dropped += before - len(self.ids)
            if not self._has_warned:
                self._has_warned = True
                full = f"the archive is full at {readable(self.limit)}, and drops its oldest passages"
                warnings.warn(full, ArchiveFullWarning, stacklevel=2)
        self._sweep()

    def _end_passage(self) -> None:
        if self._open and self._open.text:
            self._waiting.append(self._open)
        self._open = None

    def _extend(self, text: str) -> None:
        for start in range(0, len(text), _STEP):
            assert self._open is not None
            whole, self._open = cut(self._open._replace(text=self._open.text + text[start : start + _STEP]))
            self._waiting += whole
            if len(self._waiting) >= min(_BATCH, self.limit // LONGEST):
                self.store()

    def _sweep(self) -> None:
        """Take out of the index what no living fork sees."""
        with self.index.lock:
            unseen = self.index.held - self.ids
            views = iter(list(_VIEWS[self.index]))
            while unseen and (view := next(views, None)):
                unseen -= view.ids
            if unseen:
                self.index.remove(unseen)
