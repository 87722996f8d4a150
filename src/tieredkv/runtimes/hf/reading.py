"""Passes over an attached model that are not compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.runtimes.hf.forward import ONE_AT_A_TIME
from tieredkv.runtimes.hf.products import fastest_products, linear_layers
from tieredkv.runtimes.hf.versions import cache_argument, decoder_of, input_device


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


def read(model: Any, ids: list[int], cache: TieredCache) -> None:
    """Take one row's `ids` into `cache`, and predict nothing."""
    decoder_of(model)(torch.tensor([ids], device=input_device(model)), **cache_argument(model, cache))


def predict(model: Any, ids: Tensor, cache: TieredCache) -> Tensor:
    """Take ids [rows, tokens] into `cache` -> the next token's logits [rows, vocabulary].

    The head gets our product too. That is faster, and a row's logits then do not depend on the size of its batch.
    """
    head = linear_layers(model.get_output_embeddings())
    with ONE_AT_A_TIME, fastest_products(head, cache.architecture.shapes[0].dtype, ids.device, len(ids)):
        return model(ids, use_cache=True, logits_to_keep=1, **cache_argument(model, cache)).logits[:, -1]
