"""The stock `generate`, kept from skipping or re-reading tokens and from features that need a rollback."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.memory.history import EMBEDDING, History
from tieredkv.runtimes.transformers.cache import NO_ROLLBACK, TieredCache
from tieredkv.runtimes.transformers.versions import cache_argument
from tieredkv.runtimes.transformers.wrapper import Wrapper, take_cache

ROLLBACK_OPTIONS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "penalty_alpha")


class Generate(Wrapper):
    method = "generate"

    def __call__(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        cache = take_cache(kwargs)
        if cache is None:
            return self.__wrapped__(inputs, generation_config, *args, **kwargs)

        def option(name: str) -> Any:
            given = (getattr(config, name, None) for config in (generation_config, self.module.generation_config))
            return kwargs[name] if name in kwargs else next((each for each in given if each is not None), None)

        cache.memory.require_whole()
        for name in ROLLBACK_OPTIONS:
            if option(name):
                raise UnsupportedError(f"generate with {name} {NO_ROLLBACK}")
        if kwargs.get("use_cache") is False:
            raise InputError("use_cache=False would read every token again; leave it out, or leave the cache out")
        ids = inputs if inputs is not None else kwargs.get("input_ids")
        if ids is not None and ids.numel() == 0 and kwargs.get("inputs_embeds") is None:
            raise InputError("there is nothing to read: the input has no tokens")
        # The forward pass cuts a prompt into chunks itself.
        kwargs = {"cache_implementation": None} | kwargs | {"use_cache": True, "prefill_chunk_size": None}
        kwargs |= cache_argument(self.module, cache)
        if not cache.tokens_seen:
            return self.__wrapped__(inputs, generation_config, *args, **kwargs)

        embeddings, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
        tokens = ids if embeddings is None else embeddings
        if tokens is None:
            raise InputError("generate needs input_ids or inputs_embeds to continue a cache")
        if len(tokens) != cache.batch_size:
            raise InputError(f"this cache holds a batch of {cache.batch_size}, and was given a batch of {len(tokens)}")
        if embeddings is None:
            kwargs["attention_mask"] = _mask_with_past(cache, tokens, mask)
        elif tokens.shape[1] <= cache.tokens_seen or (mask is not None and mask.shape != tokens.shape[:2]):
            # transformers always skips as many embeddings as the cache has read.
            raise InputError(
                f"inputs_embeds must be the {cache.tokens_seen} columns that the cache has read and more, with a mask "
                "of just that size. To read only new embeddings, pass them to the model itself"
            )
        seen, copies = cache.tokens_seen, max(option("num_beams") or 1, option("num_return_sequences") or 1)
        cache.batch_repeat_interleave(copies)
        try:
            return self.__wrapped__(inputs, generation_config, *args, **kwargs)
        finally:
            if cache.tokens_seen == seen:
                cache.memory.rows = cache.memory.rows[::copies]


class KeepCache(Wrapper):
    """Phi-3 drops its cache at its short length, to read everything again with other phases."""

    method = "prepare_inputs_for_generation"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, TieredCache) for each in kwargs.values()):
            return GenerationMixin.prepare_inputs_for_generation(self.module, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


def _mask_with_past(cache: TieredCache, ids: Tensor, given_mask: Tensor | None) -> Tensor | None:
    """transformers skips the columns that the cache has seen if the mask is as long as `ids`, and else reads all."""
    seen, columns = cache.tokens_seen, ids.shape[1]
    mask = torch.ones_like(ids) if given_mask is None else given_mask
    if mask.shape[1] == seen + columns:
        return mask
    if mask.shape != ids.shape:
        raise InputError(f"attention_mask must have {columns} columns, or {seen + columns} with those already read")
    past, histories = ids[:, :seen].cpu(), [row.history for row in cache.memory.rows]
    given = list(map(History().extended, past, mask[:, :seen].cpu().bool()))
    same = all(map(History.is_given, histories, past, given))
    if same and columns > seen:
        if histories[0].embedded == seen and set(histories[0].first) == {EMBEDDING}:
            new = f"if all are new, say so with an attention_mask of {seen + columns} columns"
            warnings.warn(f"the first {seen} ids are taken for the embeddings that were read; {new}", stacklevel=3)
        return given_mask
    # Any ids match embeddings, so no more of them than were read must be new ones.
    if (same and not histories[0].embedded) or any(map(History.begins_like, histories, given)):
        raise InputError(
            f"these ids begin like the {seen} tokens that the cache has read, but are not those and more. Pass just "
            f"the new ids; if these are all new, say so with an attention_mask of {seen + columns} columns"
        )
    return F.pad(mask, (seen, 0), value=1)
