"""What `Stream.ask` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tieredkv.archive.passage import Passage


@dataclass
class Outcome:
    """How far an answer has come."""

    pieces: list[str] = field(default_factory=list)
    tokens: int = 0
    has_ended: bool = False
    is_cut_short: bool = False  # by `max_new_tokens`


class Answer(Iterator[str]):
    """The pieces of an answer, as they are written.

    `passages` are what the model is shown of the archive, best first. `was_searched` tells an answer that found none
    from one that needed none.
    """

    def __init__(self, pieces: Iterator[str], outcome: Outcome, passages: list[Passage], was_searched: bool) -> None:
        self._pieces, self.outcome, self.passages, self.was_searched = pieces, outcome, passages, was_searched

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def text(self) -> str:
        """All that has been written so far."""
        return "".join(self.outcome.pieces)
