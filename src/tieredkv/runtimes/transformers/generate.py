"""The stock `generate`, kept from skipping or re-reading tokens and from features that the memory cannot serve."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.memory.history import EMBEDDING, History
from tieredkv.runtimes.transformers.cache import MOST_TAKEN_BACK, NOT_IN_A_HYBRID, TieredCache
from tieredkv.runtimes.transformers.versions import cache_argument
from tieredkv.runtimes.transformers.wrapper import Wrapper, take_cache

DRAFT_OPTIONS = ("assistant_model", "prompt_lookup_num_tokens")
REFUSED_OPTIONS = ("assistant_early_exit", "use_mtp", "penalty_alpha")


class Generate(Wrapper):
    method = "generate"

    def __call__(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        cache = take_cache(kwargs)
        if cache is None:
            return self.__wrapped__(inputs, generation_config, *args, **kwargs)
        recorded_past = cache.records_past
        try:
            return self._generate(cache, inputs, generation_config, args, kwargs)
        finally:
            cache.records_past, cache.is_given_its_past = recorded_past, False

    def _generate(
        self, cache: TieredCache, inputs: Tensor | None, generation_config: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        def option(name: str) -> Any:
            given = (getattr(config, name, None) for config in (generation_config, self.module.generation_config))
            return kwargs[name] if name in kwargs else next((each for each in given if each is not None), None)

        cache.memory.require_whole()
        if refused := next(filter(option, REFUSED_OPTIONS), None):
            raise UnsupportedError(f"generate with {refused} is not supported with this cache")
        if drafts := next(filter(option, DRAFT_OPTIONS), None):
            if cache.architecture.mixers:
                raise UnsupportedError(f"generate with {drafts} {NOT_IN_A_HYBRID}")
            if (option("prompt_lookup_num_tokens") or 0) > MOST_TAKEN_BACK:
                raise UnsupportedError(f"prompt_lookup_num_tokens can be at most {MOST_TAKEN_BACK} with this cache")
            cache.activate_past_recording()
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
            mask = kwargs["attention_mask"] = _mask_with_past(cache, tokens, mask)
            cache.is_given_its_past = mask is None or mask.shape == tokens.shape
            if drafts and mask is not None:  # assisted decoding takes a mask to be as long as the ids
                kwargs["attention_mask"] = mask[:, -tokens.shape[1] :]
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


class PrepareInputs(Wrapper):
    """Has a pass take just the tokens that the cache has not read."""

    method = "prepare_inputs_for_generation"

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = next((each for each in kwargs.values() if isinstance(each, TieredCache)), None)
        # The first pass of assisted decoding would read all its ids, whatever the cache holds.
        if cache is not None and cache.is_given_its_past and kwargs.get("next_sequence_length", 0) is None:
            kwargs["next_sequence_length"] = input_ids.shape[1] - cache.tokens_seen
        # Phi-3 drops its cache at its short length, to read everything again with other phases.
        if cache is not None and self.module.config.model_type in ("phi3", "phimoe", "phi4_multimodal"):
            return GenerationMixin.prepare_inputs_for_generation(self.module, input_ids, *args, **kwargs)
        return self.__wrapped__(input_ids, *args, **kwargs)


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
            warnings.warn(f"the first {seen} ids are taken for the embeddings that were read; {new}", stacklevel=4)
        return given_mask
    # Any ids match embeddings, so no more of them than were read must be new ones.
    if (same and not histories[0].embedded) or any(map(History.begins_like, histories, given)):
        raise InputError(
            f"these ids begin like the {seen} tokens that the cache has read, but are not those and more. Pass just "
            f"the new ids; if these are all new, say so with an attention_mask of {seen + columns} columns"
        )
    return F.pad(mask, (seen, 0), value=1)
