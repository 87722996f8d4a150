"""A transformers model under measure."""

from copy import copy, deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from tieredkv.evaluate.subject import Subject, last_places
from tieredkv.runtimes.transformers import TieredCache, attach, cache_argument, input_device, trained_length
from tieredkv.runtimes.transformers.calibration import calibrate_for
from tieredkv.runtimes.transformers.versions import rope_parameters


class TransformersSubject(Subject):
    def __init__(self, model: Any) -> None:
        self._model, self.device, self.dtype = model, str(input_device(model)), str(model.dtype).removeprefix("torch.")
        self.trained_length = trained_length(model)
        self.stops_at_trained_length = not getattr(model.config.get_text_config(), "rope_parameters", None)

    def new_cache(self, spec: str | None, room: int) -> Any:
        return DynamicCache(config=self._model.config) if spec is None else attach(self._model, spec)

    def nbytes(self, cache: Any) -> int:
        if isinstance(cache, TieredCache):
            return cache.nbytes
        return sum(tensor.nbytes for layer in cache.layers for tensor in _tensors(layer))

    @torch.no_grad()
    def read(self, cache: Any, batch: list[list[int]], last_only: bool) -> np.ndarray:
        return self._logits(cache, batch, int(last_only))

    @torch.no_grad()
    def branch(self, cache: Any, rows: list[list[int]], scored: list[int]) -> np.ndarray:
        if isinstance(cache, TieredCache):
            calibrate_for(self._model, cache, max(map(len, rows)))
            forks = TieredCache.joined([cache.fork() for _ in rows])
            return self._end_to_end(forks, rows, scored, tieredkv_lengths=[*map(len, rows)])
        if self._can_mask(cache):
            return self._under_a_mask(cache, rows, scored)
        pairs = zip(rows, scored, strict=True)
        return np.concatenate([self._end_to_end(deepcopy(cache), [row], [count]) for row, count in pairs])

    def _logits(self, cache: Any, batch: list[list[int]], keep: int | Tensor, **inputs: Any) -> np.ndarray:
        inputs |= cache_argument(self._model, cache)
        output = self._model(torch.tensor(batch, device=self.device), use_cache=True, logits_to_keep=keep, **inputs)
        return output.logits.cpu().float().numpy()

    def _end_to_end(self, cache: Any, rows: list[list[int]], scored: list[int], **inputs: Any) -> np.ndarray:
        keep = torch.tensor(last_places(rows, scored), device=self.device)
        return self._logits(cache, [[*chain(*rows)]], keep, **inputs)[0]

    def _can_mask(self, cache: Any) -> bool:
        """One mask must suit every layer, and a row's rotation must not depend on the longest row."""
        config = self._model.config.get_text_config()
        rescales = any(rope["rope_type"] in ("dynamic", "longrope") for rope in rope_parameters(config))
        has_mixers = any(hasattr(layer, "conv_states") for layer in cache.layers)  # they obey no mask
        is_plain = not (any(cache.is_sliding) or has_mixers)
        return config._attn_implementation in ("sdpa", "eager") and is_plain and not rescales

    def _under_a_mask(self, cache: Any, rows: list[list[int]], scored: list[int]) -> np.ndarray:
        """The rows share the text's keys, so each of those is read once."""
        seen, device = cache.get_seq_length(), self.device
        positions = torch.cat([seen + torch.arange(len(row), device=device) for row in rows])
        visible = torch.block_diag(*(torch.ones(len(row), len(row), device=device).tril() for row in rows)).bool()
        mask = torch.zeros(1, 1, len(positions), seen + len(positions), dtype=self._model.dtype, device=device)
        mask[..., seen:].masked_fill_(~visible, torch.finfo(self._model.dtype).min)
        cache = copy(cache)
        cache.layers = [*map(copy, cache.layers)]  # a layer replaces its tensors, and never writes to them
        return self._end_to_end(cache, rows, scored, attention_mask=mask, position_ids=positions[None])


def _tensors(layer: Any) -> list[Tensor]:
    """Of a stock cache's layer, which has keys and values, a mixer's states, both or neither."""
    held = [getattr(layer, name, None) for name in ("keys", "values")]
    held += [each for name in ("conv_states", "recurrent_states") for each in getattr(layer, name, {}).values()]
    return [each for each in held if each is not None]
