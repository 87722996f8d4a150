from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tieredkv.archive import index, storage
from tieredkv.archive.segment import Segment


@pytest.fixture
def small_segments(monkeypatch, tmp_path_factory):
    """An archive of a few hundred kilobytes acts as one of a few hundred megabytes, with a cache folder of its own."""
    monkeypatch.setattr(index, "SMALL_SEGMENT", 1 << 15)
    monkeypatch.setattr(index, "LARGE_SEGMENT", 1 << 17)
    monkeypatch.setattr("tieredkv.archive.archive._BATCH", 64)
    monkeypatch.setattr("tieredkv.archive.archive._STEP", 1 << 13)
    monkeypatch.setattr(storage, "LARGE", 1 << 15)
    monkeypatch.setattr(storage, "RECENT", 1 << 12)
    monkeypatch.setenv("TIEREDKV_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def work(monkeypatch):
    """Counts the passages that are `indexed` in a block, and all its `steps`: those, queries and their results."""

    @contextmanager
    def counted():
        done, append, query = SimpleNamespace(indexed=0, steps=0), Segment.append, Segment._query

        def counted_append(segment, entries, at):
            done.indexed += len(entries)
            done.steps += len(entries)
            return append(segment, entries, at)

        def counted_query(segment, text, *values):
            rows = query(segment, text, *values)
            done.steps += 1 + len(rows) + ((rows[0][0] or "").count(",") if "group_concat" in text else 0)
            return rows

        with monkeypatch.context() as patch:
            patch.setattr(Segment, "append", counted_append)
            patch.setattr(Segment, "_query", counted_query)
            yield done

    return counted
