"""The responses that are kept, so that a client need not send a conversation again.

Only text is kept here. A request that goes on from one has the prompt of the whole conversation, and the prefix cache
finds the state for that. It is kept as JSON, whose size in memory is known, unlike that of objects.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tieredkv.server.claims import Owner

OVERHEAD = 512  # bytes for the objects around a turn or a body
ITEM_OVERHEAD = 64


class Turn:
    """What one response added to a conversation. Each item is the JSON of a part of a message."""

    __slots__ = ("conversation_bytes", "holders", "inputs", "outputs", "owner", "parent", "size")

    def __init__(
        self, parent: "Turn | None", inputs: Sequence[bytes], outputs: Sequence[bytes], owner: Owner | None = None
    ) -> None:
        """`owner` has the states and the archive that the response left behind."""
        self.owner = owner or Owner()
        self.parent, self.inputs, self.outputs = parent, b",".join(inputs), tuple(outputs)
        text = len(self.inputs) + sum(map(len, outputs))
        self.size = text + OVERHEAD + ITEM_OVERHEAD * len(outputs)
        self.conversation_bytes: int = text + (parent.conversation_bytes if parent else 0)
        self.holders = 0  # its own response, and the turns that follow it directly


def conversation(last: Turn | None, then: Sequence[bytes]) -> bytes:
    """A JSON array of every item up to `last`, and then these."""
    backwards = list(reversed(then))
    while last:
        backwards += [*reversed(last.outputs), last.inputs]
        last = last.parent
    return b"[" + b",".join(filter(None, reversed(backwards))) + b"]"


class Kept(NamedTuple):
    turn: Turn
    body: bytes  # of the response


class History:
    """The least recently used response goes first. Its turn stays for as long as a kept response follows from it.

    Any thread may use it.
    """

    def __init__(self, most_bytes: int, longest_conversation: int) -> None:
        self._most_bytes, self.longest_conversation, self.size = most_bytes, longest_conversation, 0
        self._kept: OrderedDict[str, Kept] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, identity: str) -> Kept | None:
        with self._lock:
            if kept := self._kept.get(identity):
                self._kept.move_to_end(identity)
            return kept

    def keep(self, identity: str, turn: Turn, body: bytes) -> None:
        """The turn's parent may have been forgotten while it was answered, and then counts again."""
        with self._lock:
            self._kept[identity] = Kept(turn, body)
            self.size += len(body) + OVERHEAD
            self._hold(turn, 1)
            while self.size > self._most_bytes and len(self._kept) > 1:
                self.forget(next(iter(self._kept)))

    def forget(self, identity: str) -> bool:
        """Whether it was kept."""
        with self._lock:
            if kept := self._kept.pop(identity, None):
                self.size -= len(kept.body) + OVERHEAD
                self._hold(kept.turn, -1)
            return bool(kept)

    def delete(self, identity: str) -> bool:
        """As `forget`, and marks the owner of every turn that no kept response needs any more as deleted."""
        with self._lock:
            kept = self._kept.get(identity)
            turn = kept.turn if kept else None
            self.forget(identity)
            while turn and not turn.holders:
                turn.owner.is_deleted = True
                turn = turn.parent
            return bool(kept)

    def _hold(self, turn: Turn | None, change: int) -> None:
        """A turn counts, and holds its parent, from when it gets its first holder until it loses its last."""
        while turn:
            was_held = bool(turn.holders)
            turn.holders += change
            if was_held == bool(turn.holders):
                return
            self.size += change * turn.size
            if turn.holders:
                turn.owner.is_deleted = False
            turn = turn.parent
