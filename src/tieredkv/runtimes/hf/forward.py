"""A forward pass with our cache: the model's attention is ours for as long as the pass lasts."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tieredkv.engine.memory import Memory
from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.runtimes.hf import identity, operators
from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.runtimes.hf.checkpointing import rerun_within
from tieredkv.runtimes.hf.passes import Piece
from tieredkv.runtimes.hf.products import fastest_products, linear_layers
from tieredkv.runtimes.hf.versions import cache_argument, is_checkpointing, parameters
from tieredkv.runtimes.hf.wrapper import Wrapper, take_cache
from tieredkv.state.call import Call, Projections

ATTENTION = "tieredkv"  # no mask function has this name, so the model builds no mask
CHUNK = 512  # the most columns that pass through the layers at once

# A pass changes the model's config, which another thread's pass would see.
ONE_AT_A_TIME = threading.RLock()


@dataclass
class Pass:
    """What the model hands on to each layer's attention."""

    memory: Memory
    call: Call
    differentiable: bool
    found: dict[int, Memory] | None  # under gradient checkpointing: the memory as each layer found it

    def step(self, layer: int, inputs: Projections) -> Tensor:
        memory = self.memory
        if self.found is not None and layer in self.found:
            memory = self.found[layer].found_by(layer)
        elif self.found is not None:
            self.found[layer] = memory.found_by(layer)
        return memory.step(layer, self.call, inputs, self.differentiable)


class Forward(Wrapper):
    """Stands in for the `forward` of the model's stack of layers, which it runs at position 0 and with no cache.

    There RoPE turns nothing, which leaves turning to the memory, at any position and precision.
    """

    method = "forward"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.fingerprints: set[str] = set()  # several, if the weights were trained between two calls of attach
        self.linear_layers: list[torch.nn.Linear] = []
        self._parameters = parameters(module)
        (self._keyword,) = cache_argument(module, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        cache = take_cache(arguments)
        if not torch.compiler.is_dynamo_compiling():
            return self._run(cache, arguments, args, kwargs)
        if cache is None:
            return self.__wrapped__(*args, **kwargs)
        return self._run(cache, arguments, args, kwargs) if torch.is_grad_enabled() else self._trace(cache, arguments)

    def require_own(self, cache: TieredCache) -> None:
        if cache.architecture.weights not in self.fingerprints:
            raise StateError(f"this cache belongs to another model, {cache.architecture.name or 'with other weights'}")

    @torch.compiler.disable(reason="a pass with a tieredkv cache is compiled only under torch.no_grad()")
    def _run(self, cache: TieredCache | None, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        with ONE_AT_A_TIME:
            return self.__wrapped__(*args, **kwargs) if cache is None else self._read(cache, arguments)

    def _trace(self, cache: TieredCache, arguments: dict[str, Any]) -> Any:
        """What torch.compile sees. It must look at nothing that changes as the cache reads."""
        tokens, mask = self._check(cache, arguments)
        positions = operators.begin(cache.handle, tokens, mask, cache.architecture.learned_positions)
        return self._with_cache(self._layers(arguments, positions, cache.handle), cache, arguments)

    def _read(self, cache: TieredCache, arguments: dict[str, Any]) -> Any:
        tokens, mask = self._check(cache, arguments)
        if not cache.tokens_seen:  # another adapter may have been chosen since `attach`
            cache.architecture = replace(cache.architecture, adapters=identity.of_adapters(self.module))
        everything, (rows, columns) = Piece.of(cache, tokens, mask), tokens.shape[:2]
        by_column = {name: arguments.get(name) for name in ("input_ids", "inputs_embeds", "token_type_ids")}
        differentiable = self.module.training and torch.is_grad_enabled()
        whole = differentiable or _option(self.module.config, arguments, "output_hidden_states")
        chunk, model = columns if whole else CHUNK, cache.architecture

        hidden = None
        for start in range(0, columns, chunk):
            span = slice(start, start + chunk)
            arguments |= {name: tensor[:, span] for name, tensor in by_column.items() if tensor is not None}
            piece = everything.columns(span)
            call = piece.begin(cache)
            positions = piece.positions(call) if model.learned_positions else torch.zeros_like(piece.ids[:1]).long()
            context: AbstractContextManager[None]
            if reruns := differentiable and is_checkpointing(self.module):
                context = rerun_within(self.module, self._our_attention)
            else:
                context = fastest_products(self.linear_layers, model.shapes[0].dtype, tokens.device, piece.ids.numel())
            with context:
                our_pass = Pass(cache.memory, call, differentiable, {} if reruns else None)
                output = self._layers(arguments, positions.to(tokens.device), our_pass)
            cache.memory.finish(call, piece.ids)
            if columns > chunk:
                part = output.last_hidden_state
                hidden = part.new_empty((rows, columns, part.shape[2])) if hidden is None else hidden
                hidden[:, span] = part
                output.last_hidden_state = hidden
        return self._with_cache(output, cache, arguments)

    def _layers(self, arguments: dict[str, Any], positions: Tensor, our_pass: Any) -> Any:
        ours = {"attention_mask": None, "position_ids": positions, "use_cache": False, "return_dict": True}
        with self._our_attention():
            return self.__wrapped__(**arguments | ours, tieredkv_pass=our_pass)

    @contextmanager
    def _our_attention(self) -> Iterator[None]:
        config = self.module.config
        stock = config._attn_implementation_internal
        try:
            config._attn_implementation_internal = ATTENTION
            yield
        finally:
            config._attn_implementation_internal = stock

    def _with_cache(self, output: Any, cache: TieredCache, arguments: dict[str, Any]) -> Any:
        output = type(output)(**dict(output.items()), **{self._keyword: cache})
        return output if _option(self.module.config, arguments, "return_dict") else output.to_tuple()

    def _check(self, cache: TieredCache, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Refuse what cannot be read, before any state changes. Returns the tokens and the padding mask."""
        ids, embeddings, mask = (arguments.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        tokens = ids if ids is not None else embeddings
        if tokens is None or tokens.numel() == 0:
            raise InputError("there is nothing to read: the input has no tokens")
        if tokens.dim() != (2 if ids is not None else 3):
            raise InputError(f"the input must be a batch [rows, tokens], not of size {list(tokens.shape)}")
        if _option(self.module.config, arguments, "output_attentions"):
            raise UnsupportedError("output_attentions is not supported: a slot is not one token")
        self.require_own(cache)
        rows, columns = tokens.shape[:2]
        is_padding_mask = isinstance(mask, Tensor) and mask.dim() == 2
        if mask is not None and not (is_padding_mask and mask.shape[0] == rows and mask.shape[1] >= columns):
            raise InputError("attention_mask must be a padding mask [rows, columns] that covers the input")
        return tokens, mask


def _option(config: Any, arguments: dict[str, Any], name: str) -> bool:
    given = arguments.get(name)
    return getattr(config, name, False) if given is None else given


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tieredkv_pass: Pass | Tensor,
    softcap: float | None = None,
    **ignored: Any,
) -> tuple[Tensor, None]:
    if isinstance(tieredkv_pass, Tensor):
        out = query.new_empty(query.transpose(1, 2).shape)
        operators.attend(tieredkv_pass, module.layer_idx, query, key, value, scaling, softcap or 0.0, out)
        return out, None
    return tieredkv_pass.step(module.layer_idx, Projections(query, key, value, scaling, softcap or 0.0)), None


def install(decoder: Any, weights: str) -> None:
    AttentionInterface.register(ATTENTION, _attention)
    Forward.install(decoder)
    decoder.forward.fingerprints.add(weights)
    decoder.forward.linear_layers = linear_layers(decoder)
