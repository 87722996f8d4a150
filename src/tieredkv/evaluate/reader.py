"""A model that reads tokens into one cache, and a clock for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from tieredkv.evaluate.subject import Subject
from tieredkv.runtimes.base import Runtime

Model = Any  # a transformers model, or a Runtime


def subject_of(model: Model) -> Subject:
    """Only the runtime that the model needs is imported."""
    if isinstance(model, Runtime) and not isinstance(model.model, torch.nn.Module):
        from tieredkv.evaluate.gguf_subject import GgufSubject

        return GgufSubject(cast(Any, model))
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

    def read(self, ids: torch.Tensor, last_only: bool = False) -> torch.Tensor:
        """ids [tokens] -> logits [tokens, vocabulary], or [1, vocabulary] with `last_only`."""
        return self.read_rows(ids[None], last_only)[0]

    @torch.no_grad()
    def read_rows(self, batch: torch.Tensor, last_only: bool = False) -> torch.Tensor:
        """As `read`, for ids [rows, tokens]. Each row is a sequence of its own, and every call has as many."""
        return self.subject.read(self.cache, batch, last_only)


@dataclass
class Stopwatch:
    """Adds up tokens and the time they took."""

    device: torch.device
    tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds += self._now() - start
        self.tokens += tokens

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
