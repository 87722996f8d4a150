"""A forward pass with our cache: the model's attention is ours for as long as the pass lasts."""

import threading
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.memory.layout import UNLIMITED
from tieredkv.runtimes.transformers import calibration, identity, mixers, operators
from tieredkv.runtimes.transformers.cache import MOST_TAKEN_BACK, TieredCache
from tieredkv.runtimes.transformers.routes import ATTENTION, RoutedConfig, our_step, prepare_checkpoints
from tieredkv.runtimes.transformers.steps import Columns, Step
from tieredkv.runtimes.transformers.versions import cache_argument, is_checkpointing, parameters
from tieredkv.runtimes.transformers.wrapper import Wrapper, take_cache

CHUNK = 512  # the most columns that pass through the layers at once
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")

# accelerate loads an offloaded layer's weights for each pass and drops them after it, so such passes take turns.
_OFFLOADED: dict[str, Any] = defaultdict(threading.RLock)  # by the digest of the model's weights


class Forward(Wrapper):
    """Stands in for the `forward` of the model's stack of layers, which it runs at position 0 and with no cache.

    There RoPE rotates nothing, which leaves that to the memory, at any position and precision.
    """

    method = "forward"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.fingerprints: set[str] = set()  # several, if the weights were trained between two calls of attach
        self.offloaded = ""
        self.device_map: list[Any] = []
        self._parameters = parameters(module)
        (self._keyword,) = cache_argument(module, None)
        operators.FORWARDS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        operators.FORWARDS.add(self)  # a copy of an attached model is attached too

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        cache = take_cache(arguments)
        if not torch.compiler.is_dynamo_compiling():
            return self._run(cache, arguments, args, kwargs)
        if cache is None:
            return self.__wrapped__(*args, **kwargs)
        if torch.is_grad_enabled() or cache.architecture.mixers:
            return self._run(cache, arguments, args, kwargs)
        return self._trace(cache, arguments)

    def require_own(self, cache: TieredCache) -> None:
        if cache.architecture.weights not in self.fingerprints:
            raise StateError(f"this cache belongs to another model, {cache.architecture.name or 'with other weights'}")

    @torch.compiler.disable(
        reason="a pass with a tieredkv cache is compiled only under torch.no_grad(), and never a hybrid's"
    )
    def _run(self, cache: TieredCache | None, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        turn = _OFFLOADED[self.offloaded] if self.offloaded else nullcontext()
        with turn, our_step(cache is not None), mixers.serving(None):  # a hook may call this inside another step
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
        lengths, (rows, columns) = arguments.pop("tieredkv_lengths", None), tokens.shape[:2]
        everything = Columns.of(cache, tokens, mask, lengths)
        by_column = {name: arguments.get(name) for name in ("input_ids", "inputs_embeds", "token_type_ids")}
        differentiable = self.module.training and torch.is_grad_enabled()
        if differentiable and cache.architecture.mixers:
            raise UnsupportedError(mixers.NOT_TRAINED)
        # A model in training would have other weights by the time of a later calibration.
        calibration.calibrate_for(self.module, cache, UNLIMITED if differentiable else max(lengths or [columns]))
        if repeats := differentiable and is_checkpointing(self.module):
            prepare_checkpoints(self.module)
        whole = differentiable or lengths or _option(self.module.config, arguments, "output_hidden_states")
        chunk, hidden = columns if whole else CHUNK, None
        starts = {*range(0, columns, chunk)}
        mark = max(0, columns - MOST_TAKEN_BACK) if cache.records_past and not (differentiable or lengths) else None
        if mark is not None:  # a tape of the whole prompt would be as large as the ordinary cache
            mark = 0 if whole else mark
            starts.add(mark)
        for start, stop in pairwise([*sorted(starts), columns]):
            span = slice(start, stop)
            for row in cache.memory.rows_for_step(rows) if start == mark else ():
                row.set_mark(columns - start)
            arguments |= {name: tensor[:, span] for name, tensor in by_column.items() if tensor is not None}
            step = Step(cache, everything.within(span))
            step.batch.differentiable, step.batch.repeats, step.batch.device_map = (
                differentiable,
                repeats,
                self.device_map,
            )
            is_learned = cache.architecture.learned_positions
            positions = step.positions() if is_learned else torch.zeros_like(step.columns.ids[:1], dtype=torch.long)
            with mixers.serving(step):
                output = self._layers(arguments, positions.to(tokens.device), step)
            step.finish()
            if len(starts) > 1:
                part = output.last_hidden_state
                hidden = part.new_empty((rows, columns, part.shape[2])) if hidden is None else hidden
                hidden[:, span] = part
                output.last_hidden_state = hidden
        return self._with_cache(output, cache, arguments)

    def _layers(self, arguments: dict[str, Any], positions: Tensor, step: Step | Tensor) -> Any:
        no_mask = positions.new_zeros((1, 1, 1, 1), dtype=torch.bool)  # one of four dimensions is not built upon
        ours = {"attention_mask": no_mask, "position_ids": positions, "use_cache": False, "return_dict": True}
        arguments.pop("logits_to_keep", None)  # Gemma 4 would leave the other tokens out of its last layers
        with our_step():
            return self.__wrapped__(**arguments | ours, tieredkv_step=step)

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
        if media := [name for name in _MEDIA if _has_any(arguments.get(name))]:
            raise UnsupportedError(f"{media[0]} is not supported: the memory reads text alone")
        self.require_own(cache)
        rows, columns = tokens.shape[:2]
        is_padding_mask = isinstance(mask, Tensor) and mask.dim() == 2
        if mask is not None and not (is_padding_mask and mask.shape[0] == rows and mask.shape[1] >= columns):
            raise InputError("attention_mask must be a padding mask [rows, columns] that covers the input")
        return tokens, mask


def _has_any(media: Any) -> bool:
    """`generate` passes an empty dict for none."""
    return media is not None and len(media) > 0


def _option(config: Any, arguments: dict[str, Any], name: str) -> bool:
    given = arguments.get(name)
    return getattr(config, name, False) if given is None else given


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float,
    tieredkv_step: Step | Tensor,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **ignored: Any,
) -> tuple[Tensor, None]:
    arguments = module.layer_idx, query, key, value, scaling, softcap or 0.0, s_aux
    if isinstance(tieredkv_step, Step):
        return tieredkv_step.attend(*arguments), None
    operators.attend(tieredkv_step, *arguments, out := query.new_empty(query.transpose(1, 2).shape))
    return out, None


def install(decoder: Any, weights: str) -> None:
    AttentionInterface.register(ATTENTION, _attention)
    Forward.install(decoder)
    decoder.forward.fingerprints.add(weights)
    decoder.forward.offloaded = weights * any(each.is_meta for each in decoder.parameters())
    attention = (each for each in decoder.modules() if isinstance(vars(each).get("config"), RoutedConfig))
    decoder.forward.device_map = [getattr(vars(each).get("_hf_hook"), "execution_device", None) for each in attention]
