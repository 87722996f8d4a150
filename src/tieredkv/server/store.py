"""The prefix cache: states that are kept between requests, the latest in memory and more in a folder."""

import hashlib
import logging
import os
import re
from collections import OrderedDict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tieredkv.atomic import DRAFT
from tieredkv.errors import StateError
from tieredkv.memory import spec
from tieredkv.memory.cache import Cache
from tieredkv.memory.files import read_header
from tieredkv.runtimes.base import Runtime
from tieredkv.server.claims import ANYONE, Claims, Owner
from tieredkv.server.prompt import Key, Prompt, TokenSequence

MOST_BYTES = 4 << 30  # of the states in memory, by default
PRELOADED = 8  # states that are opened at the start, so that a restart costs the latest conversations no wait
_NAME = re.compile(r"([0-9a-f]{32})-([0-9]+)-([0-9]+)-([0-9a-f]{32})\.tkv")
_log = logging.getLogger(__name__)


def holds_float32(folder: Path) -> bool:
    """Whether any state in it is in float32."""
    for path in folder.glob("*.tkv"):
        with suppress(StateError):
            if _NAME.fullmatch(path.name) and read_header(path).dtype == "float32":
                return True
    return False


class Store:
    """Any thread may call `longest` and `pinned`; the rest is for one. The least recently used state goes first."""

    def __init__(
        self,
        runtime: Runtime,
        memory: str,
        states: int,
        folder: Path | None,
        disk_bytes: int,
        nbytes: int | None = None,
    ) -> None:
        """`states` and `nbytes` bound what is in memory, though the latest state always stays."""
        self._runtime, self.empty = runtime, runtime.new_cache(memory)
        runtime.calibrate_for(self.empty)  # now, or it would stall every client later
        free = self.empty.free_bytes  # only `budget=auto` has looked
        self.most_states, self.most_bytes = states, nbytes or min(MOST_BYTES, free // 2 if free else MOST_BYTES)
        self._folder, self._most_disk_bytes = folder, disk_bytes
        self._root = _root(self.empty, runtime.vocabulary.to_str())
        self._with_pins = lru_cache(maxsize=64)(self._pin)
        self.in_memory: OrderedDict[Key, Cache] = OrderedDict()
        self.on_disk: OrderedDict[Key, int] = OrderedDict()  # with the size of each file
        self.nbytes = self.disk_bytes = self._lent_states = self._lent_bytes = 0
        self._unsaved: dict[Key, None] = {}
        self._claims: Claims[Key] = Claims()
        self._by_anchor: dict[str, frozenset[Key]] = {}  # a set is replaced, never changed, so it is safe to share
        if folder:
            self._index(folder)
            for key in list(self.on_disk)[-min(PRELOADED, states) :]:
                with suppress(StateError):  # it may be another model's, which is left alone
                    self._hold(key, self._load(key))

    def longest(self, prompt: Prompt, pending: int = 1) -> tuple[Key | None, TokenSequence]:
        """The longest kept prefix that leaves `pending` tokens to prefill, and the prompt's tokens from there."""
        anchors = prompt.anchors(self._root)
        for index in reversed(range(len(anchors))):
            sequence = None
            for key in sorted(self._by_anchor.get(anchors[index], ()), key=lambda key: -key.tokens):
                sequence = sequence or TokenSequence(prompt, anchors, index, key.before)
                if key.tokens <= len(sequence) - pending and sequence.digest(key.before, key.tokens) == key.rest:
                    return key, sequence
        return None, TokenSequence(prompt, anchors, 0, 0)

    def resume(self, prompt: Prompt, pending: int, owner: Owner) -> tuple[Cache, TokenSequence]:
        """A cache of the caller's own, which holds the longest kept prefix."""
        while True:
            key, sequence = self.longest(prompt, pending)
            if key is None:
                return self.pinned(prompt.pins), sequence
            if cache := self._open(key, owner):
                return cache, sequence

    def pinned(self, pins: int) -> Cache:
        """An empty cache. Raises SpecError if so many pinned tokens do not fit."""
        return self._with_pins(pins).emptied()

    def keep(self, key: Key, cache: Cache, owner: Owner = ANYONE) -> None:
        """`cache` must not be stepped any more."""
        self._claims.add(key, owner)
        if self._folder and key not in self.on_disk:
            self._unsaved[key] = None
        self._hold(key, cache)

    def drop_abandoned(self) -> None:
        """Drops the states that only deleted responses need, from memory and from the folder."""
        for key in self._claims.abandoned():
            self._unsaved.pop(key, None)
            if key in self.in_memory:
                self._let_go(key)
            if key in self.on_disk:
                self._delete(key)

    def lend(self, states: int, nbytes: int) -> None:
        """Keep this much less in memory, until it is called again."""
        self._lent_states, self._lent_bytes = states, nbytes
        self._shrink()

    def save_one(self, newest: bool = True) -> bool:
        """Write a state that is only in memory, if there is one."""
        if found := bool(self._unsaved):
            self._save(next(reversed(self._unsaved) if newest else iter(self._unsaved)))
        return found

    def _pin(self, pins: int) -> Cache:
        cache = self.empty.emptied()
        cache.pin(pins)
        return cache

    def _hold(self, key: Key, cache: Cache) -> None:
        old = self.in_memory.get(key)
        self.nbytes += cache.nbytes - (old.nbytes if old else 0)
        self.in_memory[key] = cache
        self.in_memory.move_to_end(key)
        self._list(key)
        self._shrink()

    def _let_go(self, key: Key) -> None:
        self.nbytes -= self.in_memory.pop(key).nbytes
        self._list(key)

    def _shrink(self) -> None:
        states, nbytes = self.most_states - self._lent_states, self.most_bytes - self._lent_bytes
        while len(self.in_memory) > 1 and (len(self.in_memory) > states or self.nbytes > nbytes):
            oldest = next(iter(self.in_memory))
            if oldest in self._unsaved:
                self._save(oldest)
            self._let_go(oldest)

    def _open(self, key: Key, owner: Owner) -> Cache | None:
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
        self.keep(key, cache, owner)
        return cache.fork()

    def _load(self, key: Key) -> Cache:
        cache = self._runtime.load_cache(self._path(key), self.empty.architecture)
        if (len(cache.memory.rows), cache.tokens_seen) != (1, key.tokens):
            raise StateError(f"{self._path(key)} is not the state that its name says")
        return cache

    def _save(self, key: Key) -> None:
        del self._unsaved[key]
        cache = self.in_memory[key]
        if cache.nbytes > self._most_disk_bytes:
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
        while self.on_disk and self.disk_bytes + size > self._most_disk_bytes:
            self._delete(next(iter(self.on_disk)))

    def _delete(self, key: Key) -> None:
        self.disk_bytes -= self.on_disk.pop(key)
        self._list(key)
        with suppress(OSError):
            self._path(key).unlink()

    def _list(self, key: Key) -> None:
        """Bring the index up to date with whether `key` is kept."""
        keys = self._by_anchor.get(key.anchor, frozenset())
        if key in self.in_memory or key in self.on_disk:
            keys |= {key}
        else:
            keys -= {key}
            self._claims.remove(key)
        if keys:
            self._by_anchor[key.anchor] = keys
        else:
            self._by_anchor.pop(key.anchor, None)

    def _path(self, key: Key) -> Path:
        assert self._folder is not None
        return self._folder / f"{'-'.join(map(str, key))}.tkv"


def _root(empty: Cache, vocabulary: str) -> str:
    """The names of kept states derive from this."""
    budgets = empty.memory.budgets
    sizes = budgets and f"{budgets} {hashlib.sha256(budgets.scorer).hexdigest()}"
    root = f"({empty.architecture.fingerprint!r}, {spec.in_full(empty.memory.policy)!r}, {sizes}, {vocabulary!r})"
    if empty.memory.auto:  # the same number pins otherwise when the user gave it
        root += " auto"
    return hashlib.sha256(root.encode()).hexdigest()
