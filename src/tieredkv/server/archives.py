"""The archives of the conversations that were met last."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tieredkv.archive.archive import Archive, parse_size

KEPT = 64
MOST_EMBEDDED = 16_000  # characters that can arrive at once and still be embedded, which is slow


class Utterance(NamedTuple):
    speaker: str
    text: str


class Archives:
    """Each is named by a digest of all that it was given, so a request can reach only its own text.

    Any thread may use it. A kept archive never changes: callers get forks.
    """

    def __init__(self, size: str | int) -> None:
        self._size = parse_size(size)
        self._kept: OrderedDict[bytes, Archive] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, history: Sequence[Utterance], settled: int) -> Archive:
        """An archive of `history`, whose first `settled` messages are likely to open a later one."""
        names = _names(history)
        with self._lock:
            known = next((count for count in range(len(history), 0, -1) if names[count] in self._kept), 0)
            longest = self._kept.get(names[known])
            if longest:
                self._kept.move_to_end(names[known])
        archive = longest.fork() if longest else Archive(self._size)
        embed = sum(len(message.text) for message in history[known:]) <= MOST_EMBEDDED
        for count, message in enumerate(history[known:], known + 1):
            archive.add_message(message.text, message.speaker, embed)
            if count in (settled, len(history)):
                self._keep(names[count], archive.fork())
        return archive

    def _keep(self, name: bytes, archive: Archive) -> None:
        with self._lock:
            self._kept[name] = archive
            while len(self._kept) > KEPT:
                self._kept.popitem(last=False)


def _names(history: Sequence[Utterance]) -> list[bytes]:
    """One for each prefix, from the empty one."""
    digest = hashlib.sha256()
    names = [digest.digest()]
    for speaker, text in history:
        digest.update(f"{speaker} {len(text)} {text}".encode())
        names.append(digest.digest())
    return names
