"""A model that reads tokens into one cache, and a clock for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numba.core.event import install_timer
from transformers import DynamicCache, PreTrainedModel

from tieredkv.runtimes.hf import TieredCache, attach, cache_argument, input_device


class Reader:
    """One sequence in a new cache: the memory `spec`, or the model's ordinary cache if that is None."""

    def __init__(self, model: PreTrainedModel, spec: str | None) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config) if spec is None else attach(model, spec)

    @property
    def name(self) -> str:
        return self.cache.spec if isinstance(self.cache, TieredCache) else "full cache"

    @property
    def nbytes(self) -> int:
        if isinstance(self.cache, TieredCache):
            return self.cache.nbytes
        layers: list[Any] = self.cache.layers
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if layer.is_initialized)

    @property
    def counts(self) -> dict[str, int]:
        return dict(self.cache.counts) if isinstance(self.cache, TieredCache) else {}

    @torch.no_grad()
    def read(self, ids: torch.Tensor, last_only: bool = False) -> torch.Tensor:
        """ids [tokens] -> logits [tokens, vocabulary], or [1, vocabulary] with `last_only`."""
        ids = ids[None].to(input_device(self.model))
        cache = cache_argument(self.model, self.cache)
        return self.model(ids, use_cache=True, logits_to_keep=int(last_only), **cache).logits[0]


@dataclass
class Stopwatch:
    """Adds up tokens and the time they took, less any time that Numba spent compiling or loading kernels."""

    device: torch.device
    tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        # A fold's kernel is first needed when the memory fills, which no short warm-up reaches.
        compiling: list[float] = []
        start = self._now()
        with install_timer("numba:compiler_lock", compiling.append):
            yield
        self.seconds += self._now() - start - sum(compiling)
        self.tokens += tokens

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
