"""Many questions after one text, in few passes. Each sees the text and itself, and none of the others."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from tieredkv.evaluate.reader import Reader

PASS_TOKENS = 512  # bounds a pass's logits and mask
FORK_BYTES = 256 * 2**20  # of all the forks in a pass, unless one alone is larger


class Question(Protocol):
    @property
    def question(self) -> list[int]: ...

    @property
    def answer(self) -> list[int]: ...


@torch.no_grad()
def ask(reader: Reader, questions: Sequence[Question]) -> list[list[bool]]:
    """For each token of each answer, whether it is the likeliest after those before it. `reader` is left as it was."""
    most = FORK_BYTES // max(1, reader.nbytes) if reader.is_memory else len(questions)
    hits = []
    for group in _groups(questions, most):
        rows, scored = [each.question + each.answer[:-1] for each in group], [len(each.answer) for each in group]
        guesses = iter(reader.subject.branch(reader.cache, rows, scored).argmax(-1).tolist())
        hits += [[next(guesses) == token for token in each.answer] for each in group]
    return hits


def _groups(questions: Sequence[Question], most: int) -> Iterator[Sequence[Question]]:
    longest = max((len(each.question + each.answer) for each in questions), default=1)
    size = max(1, min(most, PASS_TOKENS // longest))
    return (questions[start : start + size] for start in range(0, len(questions), size))
