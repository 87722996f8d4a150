"""The archives of the conversations that were met last."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tieredkv.archive.archive import MOST_EMBEDDED, Archive, parse_size
from tieredkv.archive.passage import ASSISTANT, INSTRUCTIONS, TOOL, USER
from tieredkv.server import schema
from tieredkv.server.claims import ANYONE, Claims, Owner
from tieredkv.session.thinking import without_thoughts

Documents = Callable[[], Archive]  # the served ones as they are now, which nobody may change
KEPT = 64
_USERS_EMBEDDED = 160_000  # characters
_SPEAKERS = {"user": USER, "assistant": ASSISTANT, "tool": TOOL}


class Utterance(NamedTuple):
    speaker: str  # none for instructions
    text: str


def utterances(messages: Sequence[schema.Message], tools: Sequence[schema.Tool], is_pinned: bool) -> list[Utterance]:
    """What an archive keeps of a history. It needs no opening instructions and tools if they are all pinned."""
    opening = next((at for at, each in enumerate(messages) if each.role in _SPEAKERS), len(messages))
    found = [Utterance(_SPEAKERS.get(each.role, ""), _text_of(each)) for each in messages]
    if is_pinned:
        return found[opening:]
    described = [json.dumps(tool.function.model_dump(exclude_unset=True), ensure_ascii=False) for tool in tools]
    return [*found[:opening], *(Utterance("", each) for each in described), *found[opening:]]


class Archives:
    """Each is named by a digest of all that it was given, so a request can reach only its own text.

    Any thread may use it. A kept archive never changes: callers get forks.
    """

    def __init__(self, size: str | int) -> None:
        self._size = parse_size(size)
        self._kept: OrderedDict[bytes, Archive] = OrderedDict()
        self._claims: Claims[bytes] = Claims()
        self._lock = threading.Lock()

    def of(self, history: Sequence[Utterance], owner: Owner = ANYONE) -> Archive:
        """It extends the archive of the longest prefix of `history` that has one."""
        names = _names(history)
        with self._lock:
            known = next((count for count in range(len(history), 0, -1) if names[count] in self._kept), 0)
            longest = self._kept.get(names[known])
            if longest:
                self._kept.move_to_end(names[known])
        archive = longest.fork() if longest else Archive(self._size)
        for (speaker, text), embed in zip(history[known:], _embedded(history[known:]), strict=True):
            if speaker:
                archive.add_message(text, speaker, embed, defer=True)
            else:
                archive.add(text + "\n\n", INSTRUCTIONS, skimmed=not embed)
        archive.close()
        if history:
            self._keep(names[-1], archive.fork(), owner)
        return archive

    def drop_abandoned(self) -> None:
        """Drops the text that only deleted responses need."""
        with self._lock:
            for name in self._claims.abandoned():
                self._drop(name)
            # A fork appends to a segment of its parent, which then holds that text too. It is indexed again if needed.
            parts = [(name, part) for name, archive in self._kept.items() for part in archive.index.parts]
            needed = {part.segment for _, part in parts if part.rows[-1] + 1 == part.segment.count}
            for name in {name for name, part in parts if part.segment not in needed}:
                self._drop(name)

    def _keep(self, name: bytes, archive: Archive, owner: Owner) -> None:
        with self._lock:
            self._kept[name] = archive
            self._claims.add(name, owner)
            while len(self._kept) > KEPT:
                self._drop(next(iter(self._kept)))

    def _drop(self, name: bytes) -> None:
        del self._kept[name]
        self._claims.remove(name)


def _embedded(new: Sequence[Utterance]) -> list[bool]:
    """Which are embedded. Of a long history that arrives at once, only the user's newest short messages are."""
    if sum(len(text) for _, text in new) <= MOST_EMBEDDED:
        return [True] * len(new)
    chosen, room = [], _USERS_EMBEDDED
    for speaker, text in reversed(new):
        chosen.append(speaker == USER and len(text) <= min(room, MOST_EMBEDDED))
        room -= len(text) * chosen[-1]
    return chosen[::-1]


def _text_of(message: schema.Message) -> str:
    calls = [f"{call.function.name} {call.function.arguments}" for call in message.tool_calls or []]
    said = without_thoughts(message.words) if message.role == "assistant" else message.words
    return "\n\n".join(filter(None, [said, *calls]))


def _names(history: Sequence[Utterance]) -> list[bytes]:
    """One for each prefix, from the empty one."""
    digest = hashlib.sha256()
    names = [digest.digest()]
    for speaker, text in history:
        digest.update(f"{speaker} {len(text)} {text}".encode())
        names.append(digest.digest())
    return names
