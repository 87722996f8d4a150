"""llama.cpp with its own cache, for a memory to be measured against."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.gguf.model import Context, Model


class Stock:
    """One sequence of at most `room` tokens."""

    def __init__(self, model: Model, room: int, threads: int) -> None:
        self._context, self.tokens = Context(model, room, threads), 0

    def predict(self, ids: Sequence[int], places: Sequence[int]) -> Tensor:
        """Append `ids` -> the logits [places, vocabulary]. `places` rise."""
        model = self._context.model
        logits = np.empty((len(places), model.vocab_size), np.float32)
        for start in range(0, len(ids), model.batch):
            piece, done, until = (
                ids[start:][: model.batch],
                *(bisect_left(places, start + at) for at in (0, model.batch)),
            )
            logits[done:until] = self._context.decode(piece, [place - start for place in places[done:until]])
            self.tokens += len(piece)
        return torch.from_numpy(logits)

    def rewind(self, tokens: int) -> None:
        """Keep only the first so many."""
        api.llama_memory_seq_rm(self._context.memory, 0, tokens, -1)
        self.tokens = tokens
