"""What each token of a passage was worth to each head, once the model has been made to quote it.

This is KVzip's score (Kim et al., 2025, arXiv:2505.23416), with two changes. The text comes again as shuffled snippets,
so each must be found from a few words. And attention is weighed by the length of the value, relative to its head's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

from tieredkv.fit.attention import Attention
from tieredkv.fit.corpus import Passage
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.formats import BF16, narrowed, widened
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.window import Exact
from tieredkv.memory.step import Projections

CHUNK = 256
SINKS = 4  # they are pinned, and unlike any other token
LEAST = 1e-6

Read = Callable[[Memory, list[int]], None]  # takes ids through the model and into the memory


class Lesson(NamedTuple):
    """The heads are those of all layers, in order."""

    vectors: np.ndarray  # [heads, tokens, 2 * width]: unrotated keys, and their values, in bfloat16
    targets: np.ndarray  # [heads, tokens]
    query_squares: np.ndarray  # [heads, width]: the mean squares of the text's scaled queries


def teach(read: Read, model: Architecture, passages: list[Passage], bar: Progress) -> list[Lesson]:
    task = bar.add_task("Watching the model quote", total=sum(len(ids) for each in passages for ids in each))

    def read_and_count(memory: Memory, ids: list[int]) -> None:
        read(memory, ids)
        bar.advance(task, len(ids))

    return [_lesson(read_and_count, model, each) for each in passages]


def _lesson(read: Read, model: Architecture, passage: Passage) -> Lesson:
    memory, shapes, length = Memory(Exact(), model.shapes), model.shapes, len(passage.text)
    attention = Attention(shapes)
    vectors = [np.zeros((shape.heads, length, 2 * shape.width), BF16) for shape in shapes]
    most = [np.zeros((shape.heads, length), np.float32) for shape in shapes]
    squares = [np.zeros((shape.heads, shape.width), np.float32) for shape in shapes]

    def watch(layer: int, inputs: Projections) -> None:
        start = memory.columns_seen
        attention.add(layer, inputs)
        if start < length:
            joined = narrowed(np.concatenate(inputs[1:3], -1), BF16)
            vectors[layer][:, start : start + len(joined)] = joined.swapaxes(0, 1)
            queries = inputs.scale * widened(inputs.queries).reshape(
                len(joined), len(squares[layer]), -1, shapes[layer].width
            )
            squares[layer] += np.square(queries).mean(2).sum(0) / length
        else:
            most[layer] = np.maximum(most[layer], attention.of(layer, inputs)[..., :length].max((1, 2)))

    memory.watcher = watch
    for ids in passage:
        for start in range(0, len(ids), CHUNK):
            read(memory, ids[start : start + CHUNK])
    found = np.concatenate(vectors)[:, SINKS:]
    sizes = np.linalg.norm(widened(np.split(found, 2, -1)[1]), axis=-1).clip(LEAST)
    worth = np.concatenate(most)[:, SINKS:] * sizes / sizes.mean(1, keepdims=True)
    return Lesson(found, np.log(worth.clip(LEAST)), np.concatenate(squares))
