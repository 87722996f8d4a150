"""What a row remembers of the ids that it has read, by which it knows them when they are given again."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

OPENING = 32  # tokens by which a history is recognised even if its later part differs
LOOSE_END = 8  # tokens at the end of a text that may be cut differently once more text follows
EMBEDDING = -1  # stands for the id of a column that was read as an embedding


@dataclass(frozen=True)
class History:
    """How many real tokens a row has read, and checksums of ids: of all those, of the opening, and with the padding."""

    length: int = 0
    checksum: int = 0
    opening: int = 0
    padded: int = 0
    first: tuple[int, ...] = ()  # the opening's ids. A state of an older format has none
    embedded: int = 0  # the columns up to the last embedding, if there was one...
    since: int = 0  # ...and the checksum of those after it

    def extended(self, ids: ArrayLike, real: ArrayLike | None, columns_before: int = 0) -> "History":
        """`real` is false where `ids` [columns] are padding."""
        columns = np.asarray(ids, "<i8")
        data = columns if real is None else columns[np.asarray(real)]
        opened = data[: max(0, OPENING - self.length)]
        first = (*self.first, *opened.tolist()) if len(self.first) == self.length else self.first
        embedded, since = self.embedded, zlib.crc32(columns.tobytes(), self.since) if self.embedded else 0
        if len(columns) and columns[0] == EMBEDDING:  # a pass is all ids, or all embeddings
            embedded, since = columns_before + len(columns), 0
        checksums = zlib.crc32(data.tobytes(), self.checksum), zlib.crc32(opened.tobytes(), self.opening)
        padded = zlib.crc32(columns.tobytes(), self.padded)
        return History(self.length + len(data), *checksums, padded, first, embedded, since)

    def is_given(self, ids: ArrayLike, given: "History") -> bool:
        """Whether `ids`, whose history is `given`, are those that were read. Any id can stand for an embedding."""
        if self.embedded:
            agree = all(mine in (theirs, EMBEDDING) for mine, theirs in zip(self.first, given.first, strict=False))
            return agree and zlib.crc32(np.asarray(ids, "<i8")[self.embedded :].tobytes()) == self.since
        # The padding of a row that ended early was read as tokens, whatever a later mask says of it.
        return self.padded == given.padded or (self.length, self.checksum) == (given.length, given.checksum)

    def begins_like(self, given: "History") -> bool:
        """Whether they share the opening, or all of a short history but its loose end."""
        if min(self.length, given.length) >= OPENING and self.opening == given.opening:
            return True
        shared = min(OPENING, self.length - min(LOOSE_END, max(1, self.length // 4)))
        return 1 < shared <= len(self.first) and self.first[:shared] == given.first[:shared]  # one may be a BOS
