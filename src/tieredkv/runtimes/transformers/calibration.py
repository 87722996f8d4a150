"""Finding a transformers model's retrieval heads."""

from typing import Any

import torch

from tieredkv.calibrations import Scores
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.memory import Memory
from tieredkv.runtimes import retrieval
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.passes import evaluating
from tieredkv.runtimes.transformers.versions import cache_argument, decoder_of, input_device


@torch.no_grad()
def measure(model: Any, architecture: Architecture, ids: list[int] | None = None) -> Scores:
    """`model` must be attached."""

    def read(memory: Memory, piece: list[int]) -> None:
        decoder(
            torch.tensor([piece], device=input_device(model)),
            **cache_argument(model, TieredCache(architecture, memory)),
        )

    with evaluating(decoder := decoder_of(model)):
        bos = getattr(model.config.get_text_config(), "bos_token_id", None)
        return retrieval.measure(read, architecture, model.config.get_text_config().vocab_size, bos, ids)
