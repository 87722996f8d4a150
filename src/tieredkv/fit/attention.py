"""Computes exact attention for one row, for calibration."""

import numpy as np

from tieredkv.memory.layout import LayerShape
from tieredkv.memory.step import Projections

_LEAST_LOGIT = -60.0  # below the greatest. A weight any smaller is slow to compute, and changes nothing


class Attention:
    def __init__(self, shapes: tuple[LayerShape, ...]) -> None:
        self._shapes, self._keys = shapes, dict[int, np.ndarray]()

    def add(self, layer: int, inputs: Projections) -> None:
        """Take the next tokens."""
        earlier = [self._keys[layer]] if layer in self._keys else []
        keys = self._rotated(layer, inputs.keys, earlier[0].shape[1] if earlier else 0)
        self._keys[layer] = np.concatenate([*earlier, keys], 1)

    @np.errstate(all="ignore")  # the caller refuses a result that is not finite
    def of(self, layer: int, inputs: Projections) -> np.ndarray:
        """[heads, group, tokens, all tokens so far], for the tokens that were added last."""
        shape, keys, count = self._shapes[layer], self._keys[layer], len(inputs.queries)
        start = keys.shape[1] - count
        queries = inputs.scale * self._rotated(layer, inputs.queries, start)
        logits = (queries.reshape(shape.heads, -1, shape.width) @ keys.mT).reshape(shape.heads, shape.group, count, -1)
        if inputs.softcap:
            logits = inputs.softcap * np.tanh(logits / inputs.softcap)
        distance = np.arange(start, start + count)[:, None] - np.arange(start + count)
        visible = (distance >= 0) & (distance < shape.window)
        logits += np.where(visible, np.float32(0), np.float32(-np.inf))

        greatest = logits.max(-1, keepdims=True)
        logits -= greatest
        weights = np.exp(np.maximum(logits, _LEAST_LOGIT, out=logits), out=logits)
        total = weights.sum(-1, keepdims=True)
        if inputs.sink_logits is not None:
            total += np.exp(inputs.sink_logits.reshape(shape.heads, shape.group, 1, 1) - greatest)
        return np.divide(weights, total, out=weights)

    def _rotated(self, layer: int, vectors: np.ndarray, start: int) -> np.ndarray:
        return self._shapes[layer].rotary.rotated(vectors.swapaxes(0, 1), np.arange(start, start + len(vectors)))
