"""Passes over an attached model that are not compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.versions import cache_argument, decoder_of, input_device


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Each module then goes back to its own mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def read(model: Any, ids: list[int], cache: TieredCache, lengths: list[int] | None = None) -> None:
    """Take one row's `ids` into `cache`, or those of rows with these `lengths`, and predict nothing."""
    packed = torch.tensor([ids], device=input_device(model))
    decoder_of(model)(packed, tieredkv_lengths=lengths, **cache_argument(model, cache))


def predict(model: Any, ids: Tensor, cache: TieredCache, lengths: list[int] | None = None) -> Tensor:
    """Read ids [rows, tokens], or [1, tokens] of rows with these `lengths` -> logits [rows, vocabulary]."""
    last = torch.tensor(lengths, device=ids.device).cumsum(0) - 1 if lengths else 1
    output = model(ids, use_cache=True, logits_to_keep=last, tieredkv_lengths=lengths, **cache_argument(model, cache))
    return output.logits.flatten(0, 1)
