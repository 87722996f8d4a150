"""What each token of a passage was worth to each head, once the model has been made to quote it.

This is KVzip's score (Kim et al., 2025, arXiv:2505.23416), with two changes. The text comes again as shuffled snippets,
so each must be found from a few words. And attention is weighed by the length of the value, relative to its head's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tieredkv.fit.corpus import Passage
from tieredkv.memory.cache import Cache
from tieredkv.runtimes.attention import Attention
from tieredkv.runtimes.base import Runtime
from tieredkv.torch.convention import Projections

CHUNK = 256
SINKS = 4  # they are pinned, and unlike any other token
LEAST = 1e-6


class Lesson(NamedTuple):
    """The heads are those of all layers, in order."""

    vectors: Tensor  # [heads, tokens, 2 * width]: unrotated keys, and their values
    targets: Tensor  # [heads, tokens]


def teach(runtime: Runtime, empty: Cache, passage: Passage) -> Lesson:
    cache, shapes, length = empty.emptied(), empty.architecture.shapes, len(passage.text)
    attention, vectors = (
        Attention(shapes),
        [torch.zeros(each.heads, length, 2 * each.width).bfloat16() for each in shapes],
    )
    most = [torch.zeros(shape.heads, length) for shape in shapes]

    def watch(layer: int, inputs: Projections) -> None:
        start = cache.tokens_seen
        attention.add(layer, inputs)
        if start < length:
            vectors[layer][:, start : start + len(inputs.keys)] = torch.cat(inputs[1:3], -1).transpose(0, 1)
        else:
            most[layer] = torch.maximum(most[layer], attention.of(layer, inputs)[..., :length].amax((1, 2)).cpu())

    cache.memory.watcher = watch
    for ids in passage:
        for start in range(0, len(ids), CHUNK):
            runtime.step([(cache, ids[start : start + CHUNK])], logits=False)
    found = torch.cat(vectors)[:, SINKS:]
    sizes = found.chunk(2, -1)[1].float().norm(dim=-1).clamp(min=LEAST)
    return Lesson(found, (torch.cat(most)[:, SINKS:] * sizes / sizes.mean(1, True)).clamp(min=LEAST).log())
