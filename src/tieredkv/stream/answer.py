"""What `Stream.ask` returns."""

from collections.abc import Iterator

from tieredkv.archive.passage import Passage
from tieredkv.session.reply import Reply
from tieredkv.session.retrieval import Retrieval
from tieredkv.session.thinking import Thought


class Answer(Iterator[str]):
    """The pieces of an answer, as they are written. A model's thoughts are not among them.

    `passages` are what the model is shown of the archive, best first. `was_searched` tells an answer that found none
    from one that needed none.
    """

    def __init__(self, pieces: Iterator[Thought | str], reply: Reply, found: Retrieval) -> None:
        self._pieces, self.reply, self._found = pieces, reply, found
        self.passages, self.was_searched = found.passages or [], found.passages is not None

    def __next__(self) -> str:
        return next(piece for piece in self._pieces if isinstance(piece, str))

    def with_thoughts(self) -> Iterator[Thought | str]:
        """Iterate this in place of the answer, to get the thoughts too as they are written."""
        return self._pieces

    @property
    def text(self) -> str:
        """All that has been written so far."""
        return self.reply.text

    @property
    def thoughts(self) -> str:
        return self.reply.thoughts

    @property
    def is_cut_short(self) -> bool:
        """Whether it ended at `max_new_tokens`."""
        return self.reply.finish_reason == "length"

    @property
    def cited(self) -> list[Passage] | None:
        """The passages on which the text rests, best first. None if the question called for no source."""
        return self._found.cited(self.text)

    @property
    def supported(self) -> bool:
        """Whether the text rests on passages of the archive."""
        return bool(self.cited)
