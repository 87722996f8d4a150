"""Passes over an attached model that are not compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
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


def predict(
    model: Any, ids: Tensor, cache: TieredCache, lengths: list[int] | None = None, places: Sequence[int] = ()
) -> Tensor:
    """Read ids [rows, tokens], or [1, tokens] of rows with these `lengths` -> logits [rows, vocabulary].

    With `places`, the logits are those after these columns, in place of each row's last.
    """
    places = places or [end - 1 for end in accumulate(lengths or ())]
    kept = torch.tensor(places, device=ids.device) if places else 1
    output = model(ids, use_cache=True, logits_to_keep=kept, tieredkv_lengths=lengths, **cache_argument(model, cache))
    return output.logits.flatten(0, 1)
