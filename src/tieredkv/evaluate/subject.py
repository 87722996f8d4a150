"""What the measures need of a model beyond a Runtime: logits at any place, and its ordinary cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


class Subject(ABC):
    """A model under measure. Its caches are its own, and only it looks into them."""

    device: torch.device
    dtype: torch.dtype
    trained_length: int
    stops_at_trained_length = False

    @abstractmethod
    def new_cache(self, spec: str | None, room: int) -> Any:
        """A memory, which has `spec` and `counts`, or for None the ordinary cache, with `room` tokens a row or more."""

    @abstractmethod
    def nbytes(self, cache: Any) -> int: ...

    @abstractmethod
    def read(self, cache: Any, batch: Tensor, last_only: bool) -> Tensor:
        """Append ids [rows, tokens] -> logits [rows, tokens, vocabulary], of one token with `last_only`."""

    @abstractmethod
    def branch(self, cache: Any, rows: list[list[int]], scored: list[int]) -> Tensor:
        """Let each row go on from a cache of one sequence, which stays as it is.

        Gives the logits after the last `scored` tokens of each, [sum(scored), vocabulary].
        """


def last_places(rows: Sequence[Sequence[int]], counts: Sequence[int]) -> list[int]:
    """Where the last so many tokens of each row are, when the rows are laid end to end."""
    return [at for end, count in zip(accumulate(map(len, rows)), counts, strict=True) for at in range(end - count, end)]
