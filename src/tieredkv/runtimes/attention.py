"""One row's attention in full, worked out beside its memory, for calibration."""

import torch
from torch import Tensor

from tieredkv.memory.layout import LayerShape
from tieredkv.torch.convention import Projections
from tieredkv.torch.fold import softmax


class Attention:
    def __init__(self, shapes: tuple[LayerShape, ...]) -> None:
        self._shapes, self._keys = shapes, dict[int, Tensor]()

    def add(self, layer: int, inputs: Projections) -> None:
        """Take the next tokens."""
        earlier = [self._keys[layer]] if layer in self._keys else []
        keys = self._rotated(layer, inputs.keys, earlier[0].shape[1] if earlier else 0)
        self._keys[layer] = torch.cat([*earlier, keys], 1)

    def of(self, layer: int, inputs: Projections) -> Tensor:
        """[heads, group, tokens, all tokens so far], for the tokens that were added last."""
        shape, keys, count = self._shapes[layer], self._keys[layer], len(inputs.queries)
        queries = inputs.scale * self._rotated(layer, inputs.queries, start := keys.shape[1] - count)
        logits = (queries.reshape(shape.heads, -1, shape.width) @ keys.mT).unflatten(1, (shape.group, count))
        if inputs.softcap:
            logits = inputs.softcap * (logits / inputs.softcap).tanh()
        visible = (
            keys.new_ones(logits.shape[2:], dtype=torch.bool)
            .tril(start)
            .triu(start + 1 - min(shape.window, start + count))
        )
        return softmax(logits.masked_fill_(~visible, -torch.inf), inputs.sink_logits)

    def _rotated(self, layer: int, vectors: Tensor, start: int) -> Tensor:
        shape, positions = self._shapes[layer], torch.arange(start, start + len(vectors), device="cpu")
        return shape.rotary.rotate(vectors.transpose(0, 1).to(shape.precise_dtype), shape.rotary.phases(positions))
