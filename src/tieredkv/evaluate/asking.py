"""Many questions after one text, in few passes. Each sees the text and itself, and none of the others."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from tieredkv.evaluate.reader import Reader, cross_entropy
from tieredkv.session.sampling import log_softmax

PASS_TOKENS = 512  # bounds a pass's logits and mask
FORK_BYTES = 256 * 2**20  # of all the forks in a pass, unless one alone is larger


class Question(Protocol):
    @property
    def question(self) -> list[int]: ...

    @property
    def answer(self) -> list[int]: ...


def ask(reader: Reader, questions: Sequence[Question]) -> list[list[bool]]:
    """For each token of each answer, whether it is the likeliest after those before it. `reader` is left as it was."""
    return [(logits.argmax(-1) == answer).tolist() for logits, answer in _predictions(reader, questions)]


def losses(reader: Reader, questions: Sequence[Question]) -> list[float]:
    """The mean cross-entropy of each answer's tokens. `reader` is left as it was."""
    predictions = _predictions(reader, questions)
    return [float(cross_entropy(log_softmax(logits), answer).mean()) for logits, answer in predictions]


def _predictions(reader: Reader, questions: Sequence[Question]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The logits for each answer's tokens, and those tokens."""
    most = FORK_BYTES // max(1, reader.nbytes) if reader.is_memory else len(questions)
    for group in _groups(questions, most):
        rows, scored = [each.question + each.answer[:-1] for each in group], [len(each.answer) for each in group]
        logits = np.split(reader.subject.branch(reader.cache, rows, scored), np.cumsum(scored)[:-1])
        yield from zip(logits, (np.array(each.answer) for each in group), strict=True)


def _groups(questions: Sequence[Question], most: int) -> Iterator[Sequence[Question]]:
    longest = max((len(each.question + each.answer) for each in questions), default=1)
    size = max(1, min(most, PASS_TOKENS // longest))
    return (questions[start : start + size] for start in range(0, len(questions), size))
