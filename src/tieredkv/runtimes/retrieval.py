"""Finding the heads that retrieve: a passage comes again after a long gap, and they look back at its first copy."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tieredkv.calibrations import Scores
from tieredkv.errors import InputError
from tieredkv.fit.attention import Attention
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.window import Exact
from tieredkv.memory.step import Projections
from tieredkv.progress import progress_bar

TRIALS = 2
PASSAGE = 128
PIECES = 8  # a trial is this many passages long. With no gap between the copies, local heads would score too
NEARBY = 0.3  # attention anywhere on the first copy counts this much; that on the very next token counts 1 more


def tokens_wanted(trained_length: int) -> int:
    """How much of a text is used. One trial's share is enough."""
    return TRIALS * (PIECES - 1) * _passage(trained_length)


def measure(
    read: Callable[[Memory, list[int]], None],
    architecture: Architecture,
    size: int,
    bos: int | None,
    ids: list[int] | None,
) -> Scores:
    """`read` takes ids through the model, whose vocabulary has this `size`. Without `ids` the text is random."""
    shapes = architecture.shapes
    length = architecture.longest_text
    passage, wanted = _passage(length), tokens_wanted(length)
    if ids is None:
        # Special tokens lie at either end of a vocabulary.
        lowest, highest = size // 50, size * 9 // 10
        ids = (
            lowest + np.random.RandomState(0).randint(1 << 32, size=wanted, dtype=np.int64) % (highest + 1 - lowest)
        ).tolist()
    if len(ids) < wanted // TRIALS:
        raise InputError(f"calibration needs a text of at least {wanted // TRIALS} tokens, and this has {len(ids)}")
    share = wanted // TRIALS
    trials = [ids[start : start + share] for start in range(0, len(ids) - share + 1, share)][:TRIALS]

    totals = [np.zeros(shape.heads, np.float32) for shape in shapes]
    with progress_bar() as bar:
        task = bar.add_task("Finding the model's retrieval heads, once", total=len(trials) * PIECES)
        for trial in trials:
            memory = Memory(Exact(), shapes)
            memory.watcher = partial(_watch, totals, Attention(shapes), memory, len(trial))
            tokens = trial + trial[:passage]
            if isinstance(bos, int) and bos < size:  # some models go astray without it
                tokens[0] = bos
            for start in range(0, len(tokens), passage):
                read(memory, tokens[start : start + passage])
                bar.advance(task)
    return [(total / len(trials)).tolist() for total in totals]


def _passage(trained_length: int) -> int:
    return max(3, min(PASSAGE, trained_length // PIECES))


def _watch(
    totals: list[np.ndarray], attention: Attention, memory: Memory, again: int, layer: int, inputs: Projections
) -> None:
    """Add to `totals` each head's score for the step that begins at position `again`."""
    attention.add(layer, inputs)
    if memory.columns_seen == again and memory.shapes[layer].window >= again + len(inputs.keys):
        on_copy = attention.of(layer, inputs)[..., :-1, 1 : len(inputs.keys)]  # most heads rest on the first token
        score = on_copy.diagonal(axis1=-2, axis2=-1).mean(-1) + NEARBY * on_copy.sum(-1).mean(-1)
        totals[layer] += score.sum(1)
