"""Passages and their full-text index, in a temporary SQLite database that forks of an archive share.

It is always built here from passages, so no schema, trigger or page from a user's file ever reaches SQLite.
"""

import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal

import numpy as np

from tieredkv.archive import words
from tieredkv.archive.passage import ASSISTANT, UNNAMED, USER, Passage
from tieredkv.archive.spans import Ids, Spans
from tieredkv.errors import StateError, UnsupportedError

# What documents and the user stated; the questions and answers that echo that; the name of the source.
Column = Literal["told", "echo", "name"]
Entry = tuple[Passage, bytes]  # with its embedding, which may be empty

_FIELDS = ", ".join(Passage._fields)
_SCHEMA = f"""
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = MEMORY;
    PRAGMA secure_delete = ON;
    CREATE TABLE passages (id INTEGER PRIMARY KEY, {_FIELDS}, vector);
    CREATE INDEX by_source ON passages (source);
    CREATE INDEX embedded ON passages (id) WHERE vector != x'';
    CREATE VIRTUAL TABLE words USING fts5(told, echo, name, content='', columnsize=0, tokenize="{words.TOKENIZER}");
    INSERT INTO words (words, rank) VALUES ('automerge', 16), ('hashsize', 4194304);
"""
_BATCH = 2048  # passages in memory at a time


class Index:
    """Any thread may use it. An id is never given out twice."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # on disk once it outgrows SQLite's cache
        weakref.finalize(self, self._database.close)
        self.lock, self.held, self._next = threading.RLock(), Spans(), 0
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.OperationalError as error:
            raise UnsupportedError(f"an archive needs SQLite 3.27 or newer, with FTS5: {error}") from None

    def add(self, entries: Sequence[Entry]) -> Spans:
        with self._transaction() as database:
            first, self._next = self._next, self._next + len(entries)
            rows = (
                (number, *_row(passage), bytearray(vector)) for number, (passage, vector) in enumerate(entries, first)
            )
            database.executemany(f"INSERT INTO passages VALUES (?, {'?, ' * len(Passage._fields)}?)", rows)
            texts = ((number, *_columns(passage)) for number, (passage, _) in enumerate(entries, first))
            database.executemany("INSERT INTO words (rowid, told, echo, name) VALUES (?, ?, ?, ?)", texts)
            self.held |= (added := Spans([first, self._next] if entries else []))
        return added

    def remove(self, ids: Spans) -> None:
        with self._transaction() as database:
            texts = ((number, *_columns(passage)) for number, (passage, _) in self.entries(ids))
            # An index that keeps no copy of the text must be told what it had.
            database.executemany(
                "INSERT INTO words (words, rowid, told, echo, name) VALUES ('delete', ?, ?, ?, ?)", texts
            )
            database.executemany("DELETE FROM passages WHERE id >= ? AND id < ?", ids)
            self.held -= ids

    def passage(self, number: int) -> Passage:
        return _passage(self._rows(f"SELECT {_FIELDS} FROM passages WHERE id = ?", number)[0])

    def entries(self, ids: Spans) -> Iterator[tuple[int, Entry]]:
        query = f"SELECT id, {_FIELDS}, vector FROM passages WHERE id >= ? AND id < ? ORDER BY id"
        for first, end in ids:
            for start in range(first, end, _BATCH):
                for row in self._rows(query, start, min(start + _BATCH, end)):
                    yield row[0], (_passage(row[1:-1]), row[-1])

    def having(self, phrase: str, column: Column) -> Ids:
        quoted = phrase.replace('"', " ")  # within quotes nothing else is syntax
        return self._ids("SELECT group_concat(rowid) FROM words WHERE words MATCH ?", f'{column} : "{quoted}"')

    def of_source(self, source: str) -> Ids:
        return self._ids("SELECT group_concat(id) FROM passages WHERE source = ?", source)

    def last_of(self, source: str, ids: Spans) -> Passage | None:
        query = f"SELECT {_FIELDS} FROM passages WHERE source = ? AND id >= ? AND id < ? ORDER BY id DESC LIMIT 1"
        rows = (row for run in reversed(list(ids)) for row in self._rows(query, source, *run))
        return next(map(_passage, rows), None)

    def sources(self, ids: Spans) -> list[str]:
        query = "SELECT source FROM passages WHERE id >= ? AND id < ? GROUP BY source ORDER BY min(id)"
        return list(dict.fromkeys(source for run in ids for (source,) in self._rows(query, *run)))

    def vectors(self) -> tuple[Ids, list[bytes]]:
        rows = self._rows("SELECT id, vector FROM passages WHERE vector != x'' ORDER BY id")
        return np.array([row[0] for row in rows], np.int64), [row[1] for row in rows]

    def _ids(self, query: str, *values: Any) -> Ids:
        """As one string, which is several times faster than a row for each."""
        return np.fromstring(self._rows(query, *values)[0][0] or "", np.int64, sep=",")

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self.lock:
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self.lock, self._database as database:
                yield database
        except sqlite3.OperationalError as error:
            raise StateError(f"cannot write the archive's index in the temporary folder: {error}") from None


def _row(passage: Passage) -> tuple[Any, ...]:
    """sqlite3 binds None, bool and bytes by a slow path, and int, str and bytearray by a fast one."""
    return (*passage[:4], passage.page or 0, passage.speaker, passage.turn or 0, int(passage.skimmed))


def _passage(row: Sequence[Any]) -> Passage:
    text, source, start, line, page, speaker, turn, skimmed = row
    return Passage(text, source, start, line, page or None, speaker, turn or None, bool(skimmed))


def told_and_echoed(passage: Passage) -> tuple[str, str]:
    if passage.speaker == USER:
        return words.told_and_asked(passage.text)
    return ("", passage.text) if passage.speaker == ASSISTANT else (passage.text, "")


def _columns(passage: Passage) -> tuple[str, str, str]:
    told, echoed = told_and_echoed(passage)
    return words.indexed(told), echoed and words.indexed(echoed), "" if passage.speaker else _name(passage.source)


@lru_cache(maxsize=1)
def _name(source: str) -> str:
    return "" if source == UNNAMED else words.indexed(" ".join(PurePath(source).parts[-2:]))
