"""Fills an empty memory from the end of an archive."""

from collections.abc import Iterator
from itertools import groupby

from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import ASSISTANT, INSTRUCTIONS, UNNAMED, Passage
from tieredkv.session.retrieval import heading
from tieredkv.stream.transcript import PARAGRAPH, Transcript

MOST_TOKENS = 4096  # more would make a large memory slow to build again
_FRAME_TOKENS = 8  # about what a heading or a turn's markup adds


def replay(transcript: Transcript, archive: Archive, in_turns: bool) -> bool:
    """Prefills as much of the text that was not skimmed as stays exact. Tells whether that was all of the archive."""
    memory = transcript.context.cache.memory
    pinned = transcript.tokens if transcript.is_all_pinned else memory.pins
    budget = min(memory.exact_tokens - pinned, MOST_TOKENS)
    recent = list(_newest_within(transcript, archive, budget))[::-1]
    for (source, speaker, _), run in groupby(recent, lambda passage: (passage.source, passage.speaker, passage.turn)):
        text = "".join(passage.text for passage in run)
        if not speaker and source != UNNAMED:
            text = heading(source) + text
        if not in_turns:
            transcript.write(PARAGRAPH + text if speaker != ASSISTANT and transcript.tokens else text)
        elif speaker != ASSISTANT:
            transcript.add(text)
        elif transcript.speaker == "user":  # an answer whose question is gone has no place
            transcript.write_answer(text)
    if recent:
        transcript.context.prefill()
    return len(recent) == archive.count


def _newest_within(transcript: Transcript, archive: Archive, budget: int) -> Iterator[Passage]:
    for passage in archive.newest():
        if not passage.skimmed and passage.source != INSTRUCTIONS:
            if (budget := budget - transcript.model.count_tokens(passage.text) - _FRAME_TOKENS) < 0:
                return
            yield passage
