"""Memories beside the full cache, token by token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tieredkv.errors import InputError
from tieredkv.evaluate.reader import Model, Reader, Stopwatch, cross_entropy, divergence, subject_of
from tieredkv.session.sampling import log_softmax
from tieredkv.session.turn import CHUNK

DECODED = 32  # a whole block, so that the speed of decoding includes a fold
SHORTEST = 4


class Trace:
    """How one memory read a text. Entry i of an array is about the prediction made after token i.

    `kl` and `agreement` are against the full cache, and NaN where that is no reference.
    """

    def __init__(self, reader: Reader, length: int) -> None:
        self.reader = reader
        self.name = reader.name
        self.loss, self.kl, self.agreement = np.full((3, length - 1), np.nan)
        self.reading, self.decoding = Stopwatch(), Stopwatch()
        self.sizes: dict[int, int] = {}  # tokens read -> bytes held

    @property
    def nbytes(self) -> int:
        return max(self.sizes.values())


@dataclass
class Comparison:
    length: int
    trained_length: int
    full: Trace | None
    memories: list[Trace]

    @property
    def traces(self) -> list[Trace]:
        return self.memories if self.full is None else [self.full, *self.memories]

    @property
    def scored(self) -> slice:
        """The second half. Every memory is exact at first, which would hide the differences."""
        return slice(self.length // 2, self.length - 1)

    @property
    def has_reference(self) -> bool:
        return self.full is not None and self.length <= self.trained_length


def compare(
    model: Model,
    ids: np.ndarray,
    specs: Sequence[str],
    with_full: bool = True,
    on_progress: Callable[[int, Comparison], None] = lambda tokens, comparison: None,
) -> Comparison:
    """Read ids [tokens] with each memory and the full cache. A transformers model is left attached.

    All take each chunk in turn, so only a chunk's logits are held and a busy machine slows all alike. The last few
    tokens go in singly, to time decoding. `on_progress` gets the number of tokens read and the results so far.
    """
    length, trained = len(ids), subject_of(model).trained_length
    if length < SHORTEST:
        raise InputError(f"the text is too short to compare: it needs {SHORTEST} tokens and has {length}")
    contenders = [None, *specs] if with_full else list(specs)
    traces = [Trace(Reader(model, spec, length), length) for spec in contenders]
    decode_from = length - min(DECODED, length // 2)
    for spec in contenders:
        _warm_up(Reader(model, spec, CHUNK), ids[: min(CHUNK, decode_from)])

    comparison = Comparison(length, trained, traces[0] if with_full else None, traces[1:] if with_full else traces)
    edges = {*range(0, decode_from, CHUNK), *range(decode_from, length + 1), min(trained, length)}
    for start, end in pairwise(sorted(edges)):
        reference = None
        # Past the trained length the memories go first: where a model cannot go on, they say why.
        for trace in traces if end <= trained else reversed(traces):
            with (trace.reading if start < decode_from else trace.decoding).timing(end - start):
                logits = trace.reader.read(ids[start:end])
            trace.sizes[end] = trace.reader.nbytes

            targets = np.array(ids[start + 1 : end + 1].tolist(), np.int64)
            predicted = log_softmax(logits[: len(targets)])
            span = slice(start, start + len(targets))
            trace.loss[span] = cross_entropy(predicted, targets)
            if trace is comparison.full and end <= trained:
                reference = predicted
            if reference is not None:
                trace.kl[span] = divergence(reference, predicted)
                trace.agreement[span] = predicted.argmax(-1) == reference.argmax(-1)
        on_progress(end, comparison)
    return comparison


def _warm_up(reader: Reader, ids: np.ndarray) -> None:
    reader.read(ids[:-1])
    reader.read(ids[-1:])
