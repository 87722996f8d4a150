"""The user's texts as sequences: those to learn from, and those held out."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tieredkv.errors import InputError
from tieredkv.session.tokenizer import Encoder

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 4  # sequences


def tokenise(tokenizer: Any, texts: str | Iterable[str]) -> Tensor:
    """As a Stream reads them, with a blank line between two texts."""
    encoder, ids = Encoder(tokenizer), array("q")
    for index, text in enumerate(
        texts if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
    ):
        if not isinstance(text, str):
            raise InputError(f"tune takes a text or several, as strings, not {type(text).__name__}")
        for settled in encoder.push("\n\n" * bool(index) + text):
            ids.extend(settled)
    ids.extend(encoder.finish())
    return torch.from_numpy(np.array(ids, np.int64))


class Corpus:
    """A sequence has `length` tokens to read and one more to predict. It opens as a text does, often with a BOS."""

    def __init__(self, tokenizer: Any, ids: Tensor, length: int) -> None:
        self.digest = hashlib.sha256(ids.numpy().tobytes()).hexdigest()
        self._opening = torch.tensor(Encoder(tokenizer).first_tokens, dtype=torch.long)
        size = length + 1 - len(self._opening)
        cut = len(ids) - size * max(1, min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(ids)) // size))
        self._windows = ids[:cut].unfold(0, size, 1)
        self.held_out = self._opened(ids[cut:].view(-1, size))

    def batch(self, seed: int, step: int, rows: int) -> Tensor:
        """It depends on nothing but its arguments, so a resumed run and each process draw the same."""
        starts = np.random.default_rng([seed, step]).integers(len(self._windows), size=rows)
        return self._opened(self._windows[torch.from_numpy(starts)])

    def _opened(self, rows: Tensor) -> Tensor:
        return torch.cat([self._opening.expand(len(rows), -1), rows], 1)
