"""A GGUF model under measure. Its ordinary cache is llama.cpp's own."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from tieredkv.evaluate.subject import Subject, last_places
from tieredkv.memory.cache import Cache
from tieredkv.runtimes.gguf.runtime import GgufRuntime

_Row = TypeVar("_Row")


class _Rows(Generic[_Row]):
    """A cache for each sequence of a batch, whose size is known only when it comes."""

    def __init__(self, new: Callable[[], _Row]) -> None:
        self._new, self.rows = new, [new()]

    def of(self, count: int) -> list[_Row]:
        self.rows += [self._new() for _ in range(count - len(self.rows))]
        return self.rows


class _Memories(_Rows[Cache]):
    @property
    def spec(self) -> str:
        return self.rows[0].spec

    @property
    def counts(self) -> dict[str, int]:
        return {name: sum(row.counts[name] for row in self.rows) for name in self.rows[0].counts}


class GgufSubject(Subject):
    device = "cpu"

    def __init__(self, runtime: GgufRuntime) -> None:
        self._runtime, self.dtype, self.trained_length = runtime, runtime.dtype.name, runtime.trained_length
        model = runtime.new_cache("exact").architecture
        self._shapes = model.shapes[: len(model.shapes) - runtime.model.shared_layers]  # those with keys of their own
        self._recurrent_bytes = model.recurrent_bytes

    def new_cache(self, spec: str | None, room: int) -> Any:
        if spec is None:
            return _Rows(lambda: self._runtime.stock(room))
        return _Memories(self._runtime.new_cache(spec).emptied)

    def nbytes(self, cache: Any) -> int:
        if isinstance(cache, _Memories):
            return sum(row.nbytes for row in cache.rows)
        # As transformers holds them: of a sliding window, only what the next token will see.
        heads = (
            min(row.tokens, each.window - 1) * each.heads * each.width for row in cache.rows for each in self._shapes
        )
        return 2 * sum(heads) * np.dtype(np.float16).itemsize + len(cache.rows) * self._recurrent_bytes

    def read(self, cache: Any, batch: list[list[int]], last_only: bool) -> np.ndarray:
        count = 1 if last_only else len(batch[0])
        return self._predict(cache.of(len(batch)), batch, [count] * len(batch)).reshape(len(batch), count, -1)

    def branch(self, cache: Any, rows: list[list[int]], scored: list[int]) -> np.ndarray:
        (text,) = cache.rows
        if isinstance(text, Cache):
            return self._predict([text.fork() for _ in rows], rows, scored)
        logits = []
        for row, count in zip(rows, scored, strict=True):
            with text.branch():
                logits.append(self._predict([text], [row], [count]))
        return np.concatenate(logits)

    def _predict(self, caches: list[Any], rows: list[list[int]], scored: list[int]) -> np.ndarray:
        if isinstance(caches[0], Cache):
            return self._runtime.predict([*zip(caches, rows, strict=True)], last_places(rows, scored))
        each = zip(caches, rows, scored, strict=True)
        logits = [stock.predict(row, last_places([row], [count])) for stock, row, count in each]
        return np.concatenate(logits) if logits[1:] else logits[0]  # a copy would be timed against llama.cpp
