"""llama.cpp with its own cache, for a memory to be measured against."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tieredkv.errors import InputError
from tieredkv.runtimes.gguf import recurrent
from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.gguf.model import Context, Model


class Stock:
    """One sequence of at most `room` tokens."""

    def __init__(self, model: Model, room: int, threads: int) -> None:
        self._context, self._room, self.tokens = Context(model, room, threads), room, 0

    def predict(self, ids: Sequence[int], places: Sequence[int]) -> np.ndarray:
        """Append `ids` -> the logits [places, vocabulary]. `places` rise."""
        model = self._context.model
        if not all(0 <= token < model.vocab_size for token in ids):
            raise InputError(f"this model takes ids from 0 to {model.vocab_size - 1}")
        if self.tokens + len(ids) > self._room:  # a sliding window would go on, over keys that `branch` needs
            raise InputError(f"this full cache has room for {self._room:,} tokens, not {self.tokens + len(ids):,}")
        logits = np.empty((len(places), model.vocab_size), np.float32)
        for start in range(0, len(ids), model.batch):
            piece = ids[start : start + model.batch]
            done, until = bisect_left(places, start), bisect_left(places, start + len(piece))
            logits[done:until] = self._context.decode(piece, [place - start for place in places[done:until]])
            self.tokens += len(piece)
        return logits

    @contextmanager
    def branch(self) -> Iterator[None]:
        """What it reads within this is then forgotten."""
        context, tokens = self._context, self.tokens
        state = recurrent.serialised(context, 0).tobytes() if context.model.is_hybrid else None
        yield
        if state:
            recurrent.restore(context, 0, state)
        api.llama_memory_seq_rm(context.memory, 0, tokens, -1)
        self.tokens = tokens
