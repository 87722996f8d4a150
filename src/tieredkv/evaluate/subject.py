"""What the measures need of a model beyond a Runtime: logits at any place, and its ordinary cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tieredkv.session.turn import CHUNK


class Subject(ABC):
    """A model under measure. Its caches are its own, and only it looks into them. Logits are float32."""

    device: str
    dtype: str
    trained_length: int
    stops_at_trained_length = False

    @abstractmethod
    def new_cache(self, spec: str | None, room: int) -> Any:
        """A memory, which has `spec` and `counts`, or for None the ordinary cache, with `room` tokens a row or more."""

    @abstractmethod
    def nbytes(self, cache: Any) -> int: ...

    @abstractmethod
    def read(self, cache: Any, batch: list[list[int]], last_only: bool) -> np.ndarray:
        """Append ids [rows, tokens] -> logits [rows, tokens, vocabulary], of one token with `last_only`."""

    def prefill(self, cache: Any, ids: list[int]) -> None:
        """Append a text of any length, whose logits are not wanted."""
        for start in range(0, len(ids), CHUNK):
            self.read(cache, [ids[start : start + CHUNK]], last_only=True)

    @abstractmethod
    def branch(self, cache: Any, rows: list[list[int]], scored: list[int]) -> np.ndarray:
        """Let each row go on from a cache of one sequence, which stays as it is.

        Gives the logits after the last `scored` tokens of each, [sum(scored), vocabulary].
        """


def last_places(rows: Sequence[Sequence[int]], counts: Sequence[int]) -> list[int]:
    """Where the last so many tokens of each row are, when the rows are laid end to end."""
    return [at for end, count in zip(accumulate(map(len, rows)), counts, strict=True) for at in range(end - count, end)]
