"""A forward pass with our cache: the model's attention is ours for as long as the pass lasts."""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.hf.cache import TieredCache
from tieredkv.hf.products import fastest_products
from tieredkv.hf.versions import cache_argument, is_checkpointing, parameters
from tieredkv.hf.wrapper import Wrapper, take_cache
from tieredkv.memory.call import Call, Projections

ATTENTION = "tieredkv"  # no mask function has this name, so the model builds no mask
CHUNK = 512  # the most columns that pass through the layers at once

# A pass changes the model's config, which another thread's pass would see.
_ONE_AT_A_TIME = threading.RLock()


class Forward(Wrapper):
    """Stands in for the `forward` of the model's stack of layers."""

    method = "forward"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.fingerprints: set[str] = set()  # several, if the weights were trained between two calls of attach

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters(self.module), args, strict=False)) | kwargs
        cache = take_cache(arguments)
        with _ONE_AT_A_TIME:
            if cache is None:
                return self.__wrapped__(*args, **kwargs)
            config = self.module.config
            stock = config._attn_implementation_internal
            try:
                config._attn_implementation_internal, cache.in_forward = ATTENTION, True
                return self._read(cache, arguments)
            finally:
                config._attn_implementation_internal, cache.in_forward = stock, False

    def _read(self, cache: TieredCache, arguments: dict[str, Any]) -> Any:
        tokens, real = self._check(cache, arguments)
        # Embeddings have no ids to recognise a history by.
        ids = tokens.cpu() if tokens.dim() == 2 else torch.full(real.shape, -1, device="cpu")
        by_column = {name: arguments.get(name) for name in ("input_ids", "inputs_embeds", "token_type_ids")}
        differentiable = self.module.training and torch.is_grad_enabled()
        as_tuple = not _option(self.module.config, arguments, "return_dict")
        whole = differentiable or _option(self.module.config, arguments, "output_hidden_states")
        chunk = real.shape[1] if whole else CHUNK
        arguments |= {"attention_mask": None, "use_cache": True, "return_dict": True}
        arguments |= cache_argument(self.module, cache)

        hidden = None
        for start in range(0, real.shape[1], chunk):
            span = slice(start, start + chunk)
            arguments |= {name: tensor[:, span] for name, tensor in by_column.items() if tensor is not None}
            call = cache.memory.begin(real[:, span])
            arguments["position_ids"] = _position_ids(cache, call, real[:, span]).to(tokens.device)
            with fastest_products(cache.architecture.shapes[0].dtype, tokens.device, ids[:, span].numel()):
                output = self.__wrapped__(**arguments, tieredkv_pass=(cache, call, differentiable))
            cache.memory.finish(call, ids[:, span])
            if real.shape[1] > chunk:
                part = output.last_hidden_state
                hidden = part.new_empty((*real.shape, part.shape[2])) if hidden is None else hidden
                hidden[:, span] = part
                output.last_hidden_state = hidden
        return output.to_tuple() if as_tuple else output

    def _check(self, cache: TieredCache, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Refuse what cannot be read, before any state changes. Returns the tokens, and which are not padding."""
        ids, embeddings, mask = (arguments.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        tokens = ids if ids is not None else embeddings
        if tokens is None or tokens.numel() == 0:
            raise InputError("there is nothing to read: the input has no tokens")
        if tokens.dim() != (2 if ids is not None else 3):
            raise InputError(f"the input must be a batch [rows, tokens], not of size {list(tokens.shape)}")
        if _option(self.module.config, arguments, "output_attentions"):
            raise UnsupportedError("output_attentions is not supported: a slot is not one token")
        if self.module.training and is_checkpointing(self.module):
            raise UnsupportedError("gradient checkpointing is not supported: transformers drops the cache under it")
        if cache.architecture.fingerprint not in self.fingerprints:
            raise StateError(f"this cache belongs to another model, {cache.architecture.name or 'with other weights'}")

        rows, columns = tokens.shape[:2]
        if mask is None:
            real = torch.ones((rows, columns), dtype=torch.bool, device="cpu")
        elif isinstance(mask, Tensor) and mask.dim() == 2 and len(mask) == rows and mask.shape[1] >= columns:
            real = mask[:, -columns:].cpu().bool()
        else:
            raise InputError("attention_mask must be a padding mask [rows, columns] that covers the input")
        limit, lengths = cache.architecture.limit, [row.history.length for row in cache.memory.rows]
        if cache.tokens_seen + columns > limit:
            counts = real.sum(1).tolist()
            if max(map(sum, zip(lengths or [0] * rows, counts, strict=False))) > limit:
                model = self.module.config.model_type
                raise UnsupportedError(f"{model} {cache.architecture.limit_reason}, so it stops at {limit:,} tokens")
        return tokens, real


def _option(config: Any, arguments: dict[str, Any], name: str) -> bool:
    given = arguments.get(name)
    return getattr(config, name, False) if given is None else given


def _position_ids(cache: TieredCache, call: Call, real: Tensor) -> Tensor:
    """At position 0 RoPE turns nothing, which leaves turning to the memory, at any position and precision."""
    if not cache.architecture.learned_positions:
        return torch.zeros((1, real.shape[1]), dtype=torch.long, device="cpu")
    return (torch.tensor(call.starts, device="cpu")[:, None] + real.cumsum(1) - 1).clamp(min=0)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tieredkv_pass: tuple[TieredCache, Call, bool],
    softcap: float | None = None,
    **ignored: Any,
) -> tuple[Tensor, None]:
    cache, call, differentiable = tieredkv_pass
    inputs = Projections(query, key, value, scaling, softcap or 0.0)
    return cache.memory.step(module.layer_idx, call, inputs, differentiable), None


def install(decoder: Any, fingerprint: str) -> None:
    AttentionInterface.register(ATTENTION, _attention)
    Forward.install(decoder)
    decoder.forward.fingerprints.add(fingerprint)
