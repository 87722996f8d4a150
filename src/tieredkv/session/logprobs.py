"""The log probabilities of an answer's tokens, as the model gives them: before any bias, penalty or grammar."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tieredkv.session.sampling import Logits, log_softmax

LEAST = -9999.0  # OpenAI's stand-in for no chance, since JSON has no infinity


class Candidate(NamedTuple):
    spelling: bytes
    logprob: float

    @property
    def token(self) -> str:
        return self.spelling.decode(errors="backslashreplace")  # so that two parts of characters differ


class Chosen(NamedTuple):
    own: Candidate
    likeliest: list[Candidate]
    offset: int  # of its text in the answer's, in characters


class Logprobs:
    """Those of one answer. Each waits until its token's text is sent, which a stop string or a call may never be."""

    def __init__(self, likeliest: int, spell: Callable[[int], bytes]) -> None:
        self._likeliest, self._spell, self._waiting = likeliest, spell, deque[Chosen]()

    def note(self, logits: Logits, token: int, offset: int) -> None:
        logprobs = log_softmax(logits).clip(min=LEAST)
        best = np.argpartition(-logprobs, self._likeliest)[: self._likeliest]
        ids = [token, *best[np.argsort(-logprobs[best])].tolist()]
        own, *likeliest = map(Candidate, map(self._spell, ids), logprobs[ids].tolist())
        self._waiting.append(Chosen(own, likeliest, offset))

    def clear(self) -> None:
        self._waiting.clear()

    def before(self, offset: int) -> Iterator[Chosen]:
        while self._waiting and self._waiting[0].offset < offset:
            yield self._waiting.popleft()
