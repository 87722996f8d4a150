"""The prefix cache: states that are kept between requests, the latest in memory and more in a folder."""

import hashlib
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tieredkv import spec
from tieredkv.atomic import DRAFT
from tieredkv.engine.cache import Cache
from tieredkv.errors import StateError
from tieredkv.policies.head_budgets import MERGES, RETRIEVES, HeadBudgets
from tieredkv.runtimes.base import Runtime
from tieredkv.server.prompt import Key, Prompt, TokenSequence
from tieredkv.state.files import Header, read_header

PRELOADED = 8  # states that are opened at the start, so that a restart costs the latest conversations no wait
_NAME = re.compile(r"([0-9a-f]{32})-([0-9]+)-([0-9]+)-([0-9a-f]{32})\.tkv")
_log = logging.getLogger(__name__)


def holds_float32(folder: Path) -> bool:
    """Whether any state in it is in float32."""
    return any(header.dtype == "float32" for header in _headers(folder))


def _headers(folder: Path) -> Iterator[Header]:
    for path in folder.glob("*.tkv"):
        with suppress(StateError):
            if _NAME.fullmatch(path.name):
                yield read_header(path)


class Store:
    """Any thread may call `longest`; the rest is for one. The least recently used state goes first."""

    def __init__(self, runtime: Runtime, memory: str, states: int, folder: Path | None, disk_bytes: int) -> None:
        self._runtime, empty, vocabulary = runtime, runtime.new_cache(memory), runtime.vocabulary.to_str()
        self.empty, self.most_states, self._folder, self._most_bytes = empty, states, folder, disk_bytes
        self._roots = [_root(empty, empty.memory.budgets, vocabulary)]
        self.in_memory: OrderedDict[Key, Cache] = OrderedDict()
        self.on_disk: OrderedDict[Key, int] = OrderedDict()  # with the size of each file
        self.disk_bytes = self._lent = 0
        self._unsaved: dict[Key, None] = {}
        self._by_anchor: dict[str, frozenset[Key]] = {}  # a set is replaced, never changed, so it is safe to share
        if folder:
            self._index(folder)
            self._roots += _released_roots(runtime, empty, folder, vocabulary)
            for key in list(self.on_disk)[-min(PRELOADED, states) :]:
                with suppress(StateError):  # it may be another model's, which is left alone
                    self.in_memory[key] = self._load(key)

    def longest(self, prompt: Prompt, pending: int = 1) -> tuple[Key | None, TokenSequence]:
        """The longest kept prefix that leaves `pending` tokens to prefill, and the prompt's tokens from there."""
        found = (self._longest(prompt, pending, root) for root in self._roots)
        return max(found, key=lambda each: each[0].tokens if each[0] else 0)

    def _longest(self, prompt: Prompt, pending: int, root: str) -> tuple[Key | None, TokenSequence]:
        anchors = prompt.anchors(root)
        for index in reversed(range(len(anchors))):
            sequence = None
            for key in sorted(self._by_anchor.get(anchors[index], ()), key=lambda key: -key.tokens):
                sequence = sequence or TokenSequence(prompt, anchors, index, key.before)
                if key.tokens <= len(sequence) - pending and sequence.digest(key.before, key.tokens) == key.rest:
                    return key, sequence
        return None, TokenSequence(prompt, anchors, 0, 0)

    def resume(self, prompt: Prompt, pending: int = 1) -> tuple[Cache, TokenSequence]:
        """A cache of the caller's own, which holds the longest kept prefix."""
        while True:
            key, sequence = self.longest(prompt, pending)
            if key is None:
                return self.pinned(prompt.pins), sequence
            if cache := self._open(key):
                return cache, sequence

    def pinned(self, pins: int) -> Cache:
        """Raises SpecError if so many pinned tokens do not fit."""
        cache = self.empty.emptied()
        cache.pin(pins)
        return cache

    def keep(self, key: Key, cache: Cache) -> None:
        """`cache` must not be stepped any more."""
        self.in_memory[key] = cache
        self.in_memory.move_to_end(key)
        self._list(key)
        if self._folder and key not in self.on_disk:
            self._unsaved[key] = None
        self._shrink()

    def lend(self, states: int) -> None:
        """Keep this many fewer in memory, until it is called again."""
        self._lent = states
        self._shrink()

    def save_one(self, newest: bool = True) -> bool:
        """Write a state that is only in memory, if there is one."""
        if found := bool(self._unsaved):
            self._save(next(reversed(self._unsaved) if newest else iter(self._unsaved)))
        return found

    def _shrink(self) -> None:
        while len(self.in_memory) > max(1, self.most_states - self._lent):
            oldest = next(iter(self.in_memory))
            if oldest in self._unsaved:
                self._save(oldest)
            del self.in_memory[oldest]
            self._list(oldest)

    def _open(self, key: Key) -> Cache | None:
        if key in self.on_disk:
            self.on_disk.move_to_end(key)
            with suppress(OSError):
                os.utime(self._path(key))  # the order outlives a restart
        cache = self.in_memory.get(key)
        if cache is None:
            try:
                cache = self._load(key)
            except StateError as error:
                _log.warning("%s; it is dropped", error)
                self._delete(key)
                return None
        self.keep(key, cache)
        return cache.fork()

    def _load(self, key: Key) -> Cache:
        cache = self._runtime.load_cache(self._path(key), self.empty.architecture)
        if (len(cache.memory.rows), cache.tokens_seen) != (1, key.tokens):
            raise StateError(f"{self._path(key)} is not the state that its name says")
        return cache

    def _save(self, key: Key) -> None:
        del self._unsaved[key]
        cache = self.in_memory[key]
        if cache.nbytes > self._most_bytes:
            return
        self._evict(cache.nbytes)
        try:
            cache.save(self._path(key))
            self._found(key, self._path(key).stat().st_size)
        except Exception as error:  # whatever stops a save, such as a full disk, costs a longer prefill and no more
            _log.warning("a state was not saved: %s", error or type(error).__name__)
        self._evict(0)

    def _index(self, folder: Path) -> None:
        """Files of other names are left alone. Those of other models are never found, and go when they are oldest."""
        try:
            for draft in folder.glob(f".*{DRAFT}"):
                draft.unlink()
            files = [(path.stat(), match) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))]
        except OSError as error:
            raise StateError(f"cannot keep states in {folder}: {error.strerror}") from None
        for stat, match in sorted(files, key=lambda file: file[0].st_mtime_ns):
            self._found(Key(match[1], int(match[2]), int(match[3]), match[4]), stat.st_size)
        self._evict(0)

    def _found(self, key: Key, size: int) -> None:
        self.on_disk[key] = size
        self.disk_bytes += size
        self._list(key)

    def _evict(self, size: int) -> None:
        while self.on_disk and self.disk_bytes + size > self._most_bytes:
            self._delete(next(iter(self.on_disk)))

    def _delete(self, key: Key) -> None:
        self.disk_bytes -= self.on_disk.pop(key)
        self._list(key)
        with suppress(OSError):
            self._path(key).unlink()

    def _list(self, key: Key) -> None:
        """Bring the index up to date with whether `key` is kept."""
        others = self._by_anchor.get(key.anchor, frozenset()) - {key}
        if keys := others | {key} if key in self.in_memory or key in self.on_disk else others:
            self._by_anchor[key.anchor] = keys
        else:
            self._by_anchor.pop(key.anchor, None)

    def _path(self, key: Key) -> Path:
        assert self._folder is not None
        return self._folder / f"{'-'.join(map(str, key))}.tkv"


def _root(empty: Cache, sizes: HeadBudgets | str | None, vocabulary: str) -> str:
    """The names of kept states derive from this."""
    sizes = f"{sizes} {hashlib.sha256(sizes.scorer).hexdigest()}" if isinstance(sizes, HeadBudgets) else sizes
    root = f"({empty.architecture.fingerprint!r}, {spec.in_full(empty.memory.policy)!r}, {sizes}, {vocabulary!r})"
    return hashlib.sha256(root.encode()).hexdigest()


def _released_roots(runtime: Runtime, empty: Cache, folder: Path, vocabulary: str) -> list[str]:
    """Conversations that were kept when `adaptive` had two sizes of head go on under that rule."""
    if not (empty.memory.budgets and any(header.allotment for header in _headers(folder))):
        return []
    two_sizes = spec.in_full(empty.memory.policy).replace("heads=calibrated", "heads=retrieval")
    budgets = runtime.new_cache(two_sizes).memory.budgets
    assert budgets is not None
    local = budgets.most_slots(MERGES)
    slots = f"retrieval_slots={budgets.most_slots(RETRIEVES) or local}, local_slots={local}"
    return [_root(empty, f"Allotment(retrieval_heads={budgets.retrieval_heads}, {slots})", vocabulary)]
