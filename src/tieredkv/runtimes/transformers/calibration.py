"""Calibrating a transformers model, which must be attached."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tieredkv.calibrations import Scores
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.memory import Memory
from tieredkv.runtimes import retrieval
from tieredkv.runtimes.sizing import Calibrator
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.passes import evaluating
from tieredkv.runtimes.transformers.versions import cache_argument, decoder_of, input_device


def calibrator(
    model: Any, architecture: Architecture, tokenizer: Any = None, scores: Scores | None = None
) -> Calibrator:
    """Without a `tokenizer` it takes the one that is stored with the model, if there is one."""
    read, size = partial(_read, model, architecture), model.config.get_text_config().vocab_size
    vocabulary = partial(_vocabulary, model, tokenizer)
    return Calibrator(architecture, read, vocabulary, size, lambda: measure(model, architecture), scores)


def calibrate_for(model: Any, cache: TieredCache, tokens: int) -> None:
    """As `Runtime.calibrate_for`, where there is only the model."""
    if cache.memory.needs_calibration(tokens):
        calibrator(model, cache.architecture).calibrate(cache)


def measure(model: Any, architecture: Architecture, ids: list[int] | None = None) -> Scores:
    """Its retrieval scores."""
    config = model.config.get_text_config()
    bos = getattr(config, "bos_token_id", None)
    return retrieval.measure(partial(_read, model, architecture), architecture, config.vocab_size, bos, ids)


@torch.no_grad()
def _read(model: Any, architecture: Architecture, memory: Memory, ids: list[int]) -> None:
    cache = cache_argument(model, TieredCache(architecture, memory))
    with evaluating(decoder := decoder_of(model)):
        decoder(torch.tensor([ids], device=input_device(model)), **cache)


def _vocabulary(model: Any, tokenizer: Any) -> Tokenizer | None:
    if tokenizer is None and model.name_or_path:
        revision = getattr(model.config, "_commit_hash", None)
        with suppress(Exception):  # a missing or damaged file raises whatever its parser does
            tokenizer = AutoTokenizer.from_pretrained(
                model.name_or_path, revision=revision, local_files_only=True, trust_remote_code=False
            )
    return getattr(tokenizer, "backend_tokenizer", None)
