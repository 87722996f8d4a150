"""One piece of an archive's index: passages and their words in an SQLite database.

A segment grows in memory, and never changes once it is in a file. Nothing is deleted from one, because SQLite leaves
traces of what it deletes. A new segment is built from the passages that stay.
"""

import os
import secrets
import sqlite3
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tieredkv.archive import records, words
from tieredkv.archive.outline import Headings, titles
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, UNNAMED, Entry, Passage
from tieredkv.container import Stamp
from tieredkv.errors import StateError, UnsupportedError
from tieredkv.folders import cache_folder

if sys.platform != "win32":
    import resource

# What documents, tools and the user stated; what the model wrote; the source's name and headings.
Column = Literal["told", "answer", "title"]
COLUMNS: tuple[Column, ...] = ("told", "answer", "title")
Rows = NDArray[np.int32]  # numbers of passages in a segment, from 0 and rising

# Raise it when the schema or `words.indexed` changes, so that saved segments are built again.
VERSION = 3
# Each column is a table of its own. In a shared one, a search of any column would read the matches of all three.
_SCHEMA = """
    PRAGMA temp_store = MEMORY;
    PRAGMA auto_vacuum = INCREMENTAL;
    CREATE TABLE passages (id INTEGER PRIMARY KEY, record BLOB);
    CREATE TABLE embedded (id INTEGER PRIMARY KEY);
    CREATE TABLE runs (source TEXT, start INTEGER, stop INTEGER, PRIMARY KEY (source, start)) WITHOUT ROWID;
""" + "".join(
    f"""
    CREATE VIRTUAL TABLE {column} USING fts5(text, content='', columnsize=0, tokenize="{words.TOKENIZER}");
    INSERT INTO {column} ({column}, rank) VALUES ('automerge', 16), ('crisismerge', 64), ('hashsize', 4194304);
    """
    for column in COLUMNS
)
_BATCH = 2048  # passages that are read at a time
_OPEN_FILES = 10_240  # the most that macOS gives a process
_FILE_CACHE = "PRAGMA cache_size = -128"  # KiB. An archive can have many files, and the system caches them too


class _File(NamedTuple):
    """A segment's file that has a name, by which others could change it."""

    path: Path
    descriptor: int
    stamp: Stamp

    @property
    def is_intact(self) -> bool:
        """It stays so if it is deleted."""
        now = Stamp.of(os.fstat(self.descriptor))
        return (now.size, now.modified) == (self.stamp.size, self.stamp.modified)


class Segment:
    """Any thread may use it. `name` identifies its passages once it is finished."""

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self.name, self.count, self.nbytes = secrets.token_hex(16), 0, 0
        self.is_in_memory = self.can_grow = database is None
        self._database = database or _new_database()
        self._lock = threading.RLock()
        self._file: _File | None = None
        self._embeddings = np.zeros(0, np.int32), np.zeros((0, records.VECTOR_BYTES), np.int8)
        weakref.finalize(self, self._database.close)
        if database:
            _allow_open_files()

    @classmethod
    def open(cls, path: Path, stamp: Stamp, count: int, nbytes: int) -> Self:
        """Open a file that `write` made, if it still has the stamp that it had then. Raises OSError if not."""
        if Stamp.of(path.lstat()) != stamp:
            raise OSError(f"{path} has changed")
        try:
            # `immutable` also keeps SQLite from reading any journal that lies beside the file.
            database = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False)
        except sqlite3.Error as error:
            raise OSError(str(error)) from None
        segment, descriptor = cls(database), os.open(path, os.O_RDONLY)
        weakref.finalize(segment, os.close, descriptor)
        if Stamp.of(os.fstat(descriptor)) != stamp:  # SQLite has read nothing yet
            raise OSError(f"{path} has changed")
        segment.name, segment.count, segment.nbytes = path.name, count, nbytes
        segment._file = _File(path, descriptor, stamp)
        segment._query(_FILE_CACHE)
        return segment

    def append(self, entries: Sequence[Entry], at: int) -> int | None:
        """Add passages from row `at` on, and return their bytes. None if it is finished, or that row is taken."""
        with self._lock:
            if not self.can_grow or at != self.count:
                return None
            encoded = [bytearray(records.encode(entry)) for entry in entries]  # which sqlite3 binds faster than bytes
            nbytes = sum(map(len, encoded))
            # Counted first, so that an interrupted call never lets a row be given out twice.
            self.count, self.nbytes = at + len(entries), self.nbytes + nbytes
            with self._database as database:
                database.executemany("INSERT INTO passages VALUES (?, ?)", enumerate(encoded, at))
                embedded = [(row,) for row, (_, vector) in enumerate(entries, at) if vector]
                database.executemany("INSERT INTO embedded VALUES (?)", embedded)
                database.executemany("INSERT INTO runs VALUES (?, ?, ?)", _runs(entries, at))
                columns = zip(*(_columns(passage) for passage, _ in entries), strict=True)
                for column, texts in zip(COLUMNS, columns, strict=False):
                    rows = [(row, text) for row, text in enumerate(texts, at) if text]
                    database.executemany(f"INSERT INTO {column} (rowid, text) VALUES (?, ?)", rows)
            return nbytes

    def finish(self, count: int) -> bool:
        """If it has just `count` passages, stop it from growing and return True."""
        with self._lock:
            if count == self.count and self.can_grow:
                self.can_grow = False
                with self._database as database:
                    for column in COLUMNS:
                        database.execute(f"INSERT INTO {column} ({column}) VALUES ('optimize')")
                database.executescript("PRAGMA incremental_vacuum")
            return count == self.count

    def spilled(self) -> "Segment":
        """A copy of a finished segment in a file that has no name, so that it ends with the process.

        The cache folder is tried first, because the temporary folder is often small or in memory.
        """
        try:
            database = self._spill(cache_folder())
        except (OSError, RuntimeError, sqlite3.Error):
            try:
                database = self._spill(Path(tempfile.gettempdir()))
            except (OSError, sqlite3.Error) as error:
                where = "in the cache folder or the temporary folder"
                raise StateError(f"cannot write the archive's index {where}: {error}") from None
        copy = Segment(database)
        copy.name, copy.count, copy.nbytes = self.name, self.count, self.nbytes
        return copy

    def write(self, path: Path) -> Stamp:
        """Copy a finished segment to a new file that only its owner can read. Raises OSError if that fails."""
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            try:
                with closing(sqlite3.connect(path)) as database:
                    self._copy_to(database)
            except (sqlite3.Error, StateError) as error:
                raise OSError(str(error)) from None
            os.fsync(file.fileno())
            return Stamp.of(os.fstat(file.fileno()))

    def records(self, rows: Rows) -> Iterator[list[bytes]]:
        """The passages as a state file holds them, in batches."""
        query = "SELECT record FROM passages WHERE id >= ? AND id < ? ORDER BY id"
        for at in range(0, len(rows), _BATCH):
            runs = runs_of(rows[at : at + _BATCH])
            yield [record for run in runs for (record,) in self._query(query, *run)]

    def record(self, row: int) -> bytes:
        return self._query("SELECT record FROM passages WHERE id = ?", row)[0][0]

    def having(
        self, phrases: Sequence[str], column: Column, start: int = 0, stop: int | None = None, most: int = -1
    ) -> Rows:
        """The first `most` rows from `start` up to `stop` that have all the phrases. A last `*` makes a prefix."""
        quoted = ('"' + phrase.replace('"', " ") + '"' + "*" * phrase.endswith("*") for phrase in phrases)
        wanted = " AND ".join(quoted)  # in quotes nothing is syntax
        matches = f"SELECT rowid FROM {column} WHERE {column} MATCH ? AND rowid >= ? AND rowid <= ? LIMIT ?"
        last = (self.count if stop is None else stop) - 1
        return self._rows(f"SELECT group_concat(rowid) FROM ({matches})", wanted, start, last, most)

    def embeddings(self) -> tuple[Rows, NDArray[np.int8]]:
        """The rows that have an embedding, and those. They are read once, and then stay in memory."""
        with self._lock:
            rows, vectors = self._embeddings
            new = self._rows("SELECT group_concat(id) FROM embedded WHERE id > ?", int(rows[-1]) if len(rows) else -1)
            if len(new):
                data = b"".join(record[-records.VECTOR_BYTES :] for batch in self.records(new) for record in batch)
                more = np.frombuffer(data, np.int8).reshape(len(new), -1)
                self._embeddings = np.concatenate([rows, new]), np.concatenate([vectors, more])
            return self._embeddings

    def runs(self) -> list[tuple[str, int, int]]:
        """Each stretch of rows that one source has, in order: its name, its first row and the row after its last."""
        return self._query("SELECT source, start, stop FROM runs ORDER BY start")

    def runs_of(self, source: str, before: int, most: int = -1) -> list[tuple[int, int]]:
        """The last `most` stretches of a source that start before a row, from the last to the first."""
        query = "SELECT start, stop FROM runs WHERE source = ? AND start < ? ORDER BY start DESC LIMIT ?"
        return self._query(query, source, before, most)

    def _spill(self, folder: Path) -> sqlite3.Connection:
        if sys.platform == "win32":  # which removes no open file, so SQLite's own temporary one serves
            database = sqlite3.connect("", check_same_thread=False)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                database = sqlite3.connect(file.name, check_same_thread=False)
        try:
            self._copy_to(database)
        except BaseException:
            database.close()
            raise
        return database

    def _copy_to(self, target: sqlite3.Connection) -> None:
        target.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE; {_FILE_CACHE}"
        )
        with self._reading() as database:
            database.backup(target)

    def _rows(self, query: str, *values: Any) -> Rows:
        """The query gives them as one string, which is several times faster than a result for each."""
        return np.fromstring(self._query(query, *values)[0][0] or "", np.int32, sep=",")

    def _query(self, query: str, *values: Any) -> list[Any]:
        try:
            with self._reading() as database:
                return database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            if self._file:
                with suppress(OSError):
                    self._file.path.unlink()
            raise StateError(f"cannot read the archive's index ({error}): open the state again to rebuild it") from None

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        if self._file and not self._file.is_intact:
            raise StateError(f"{self._file.path.parent} was changed while in use: open the state again to rebuild it")
        with self._lock:
            yield self._database


def runs_of(numbers: NDArray[np.integer]) -> list[tuple[int, int]]:
    """Rising numbers as ranges: [1, 2, 5] gives (1, 3) and (5, 6)."""
    if not len(numbers):
        return []
    (gaps,) = (np.diff(numbers) != 1).nonzero()
    starts, lasts = numbers[np.append(0, gaps + 1)], numbers[np.append(gaps, -1)]
    return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


@cache
def _allow_open_files() -> None:
    """Every segment in a file keeps it open, and the usual limit of macOS, 256, would end an archive at 4 GB."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 < soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _new_database() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", check_same_thread=False)
    try:
        database.executescript(_SCHEMA)
    except sqlite3.OperationalError as error:
        database.close()
        raise UnsupportedError(f"an archive needs SQLite 3.27 or newer, with FTS5: {error}") from None
    return database


def _runs(entries: Sequence[Entry], start: int) -> Iterator[tuple[str, int, int]]:
    for source, run in groupby(passage.source for passage, _ in entries):
        stop = start + len(list(run))
        yield source, start, stop
        start = stop


def _columns(passage: Passage) -> tuple[str, str, str]:
    text, titles = words.indexed(passage.text), _indexed_titles(passage.source, passage.headings)
    return ("", text, "") if passage.speaker == ASSISTANT else (text, "", titles)


@lru_cache(maxsize=1)
def _indexed_titles(source: str, headings: Headings) -> str:
    """The suffix comes first, so that a module's name stands next to those of its definitions."""
    suffix = "" if source in (UNNAMED, CONVERSATION) else PurePath(source).suffix
    return words.indexed(" ".join([suffix, *titles(source, headings)]))
