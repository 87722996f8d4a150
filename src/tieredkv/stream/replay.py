"""Filling an empty memory from the end of an archive."""

from collections.abc import Iterator
from itertools import groupby

from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import ASSISTANT, UNNAMED, Passage
from tieredkv.archive.recall import heading
from tieredkv.stream.chat import Chat, Prose, framing
from tieredkv.stream.text import TextStream

MOST_TOKENS = 2048  # more would make a large memory slow to build again
_FRAME_TOKENS = 8  # about what a heading or a turn's markup adds to a passage


def replay(stream: TextStream, archive: Archive, in_turns: bool) -> bool:
    """Prefill as much of the text that was not skimmed as stays exact. Tells whether that was all of the archive."""
    budget = min(stream.cache.memory.exact_tokens, MOST_TOKENS) - stream.tokens
    recent = list(_newest_within(stream, archive, budget))[::-1]
    chat: Chat[TextStream] | Prose[TextStream] = framing(stream) if in_turns else Prose(stream)
    for (source, speaker, _), run in groupby(recent, lambda passage: (passage.source, passage.speaker, passage.turn)):
        text = "".join(passage.text for passage in run)
        if speaker != ASSISTANT:
            chat.add(("" if speaker or source == UNNAMED else heading(source)) + text)
        elif stream.speaker == "user":
            chat.read_answer(text)
        elif isinstance(chat, Prose):  # in a chat, an answer whose question is gone has no place
            chat.say(text)
    return len(recent) == len(archive.ids)


def _newest_within(stream: TextStream, archive: Archive, budget: int) -> Iterator[Passage]:
    for passage in archive.newest():
        if not passage.skimmed:
            if (budget := budget - stream.count_tokens(passage.text) - _FRAME_TOKENS) < 0:
                return
            yield passage
