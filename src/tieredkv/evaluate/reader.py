"""A model that reads tokens into one cache, and a clock for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tieredkv.evaluate.subject import Subject
from tieredkv.runtimes.base import Runtime

Model = Any  # a transformers model, a Runtime or a Subject


def subject_of(model: Model) -> Subject:
    """Only the runtime that the model needs is imported."""
    if isinstance(model, Subject):
        return model
    if hasattr(model, "stock"):  # only a GGUF runtime has llama.cpp's cache
        from tieredkv.evaluate.gguf_subject import GgufSubject

        return GgufSubject(model)
    from tieredkv.evaluate.transformers_subject import TransformersSubject

    return TransformersSubject(model.model if isinstance(model, Runtime) else model)


class Reader:
    """A new cache: the memory `spec`, or the model's ordinary cache if that is None.

    llama.cpp's cannot grow, so it gets `room` for so many tokens, by default the trained length.
    """

    def __init__(self, model: Model, spec: str | None, room: int | None = None) -> None:
        self.model, self.subject, self.is_memory = model, subject_of(model), spec is not None
        self.cache = self.subject.new_cache(spec, room or self.subject.trained_length)

    @property
    def name(self) -> str:
        return self.cache.spec if self.is_memory else "full cache"

    @property
    def nbytes(self) -> int:
        return self.subject.nbytes(self.cache)

    @property
    def counts(self) -> dict[str, int]:
        return dict(self.cache.counts) if self.is_memory else {}

    def prefill(self, ids: list[int]) -> None:
        self.subject.prefill(self.cache, ids)

    def read(self, ids: np.ndarray, last_only: bool = False) -> np.ndarray:
        """ids [tokens] -> logits [tokens, vocabulary], or [1, vocabulary] with `last_only`."""
        return self.read_rows(ids[None], last_only)[0]

    def read_rows(self, batch: np.ndarray, last_only: bool = False) -> np.ndarray:
        """As `read`, for ids [rows, tokens]. Each row is a sequence of its own, and every call has as many."""
        return self.subject.read(self.cache, batch.tolist(), last_only)


def cross_entropy(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Log-probabilities [..., vocabulary] and the true tokens [...] -> the loss of each."""
    return -np.take_along_axis(predicted, targets[..., None], -1)[..., 0]


def divergence(reference: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The KL of each row of log-probabilities from the same row of `reference`."""
    return np.maximum(0, (np.exp(reference) * (reference - predicted)).sum(-1))


@dataclass
class Stopwatch:
    """Adds up tokens and the time they took."""

    tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self.tokens += tokens
