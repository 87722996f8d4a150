"""Forgetting, outside the archive: trims a stream's instructions and notes, and builds its memory again."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tieredkv.archive.archive import Archive
from tieredkv.archive.forgetting import Report, Wanted
from tieredkv.archive.passage import ASSISTANT, INSTRUCTIONS, UNNAMED, Passage
from tieredkv.session.retrieval import heading
from tieredkv.stream.transcript import PARAGRAPH, Transcript, transcript_for

NOTE = "the note"  # the source by which the text of a reminder is reported
MOST_TOKENS = 4096  # more would make a large memory slow to build again
_FRAME_TOKENS = 8  # about what a heading or a turn's markup adds


class Instructions(NamedTuple):
    """The texts that the model sees in every turn."""

    system: str | None
    pinned: tuple[tuple[str, bool], ...]  # each text that `feed` pinned, and whether it is markup
    reminders: tuple[str, ...]

    def hold(self, wanted: Wanted) -> bool:
        return any(map(wanted.is_in, [self.system or "", "".join(piece for piece, _ in self.pinned), *self.reminders]))

    def without(self, wanted: Wanted, report: Report, are_archived: bool) -> "Instructions":
        """Less the sentences that hold the text. If the archive has a copy, it has reported those already."""

        def rest(text: str, source: str) -> str:
            left, gone = wanted.split(text)
            if source == NOTE or not are_archived:
                for sentence in gone:
                    report(Passage(sentence, source))
            return "" if wanted.is_in(left) or (gone and not left.strip()) else left

        reminders = tuple(filter(None, (rest(note, NOTE).strip() for note in self.reminders)))
        system = rest(self.system or "", INSTRUCTIONS) or None
        pinned: list[tuple[str, bool]] = []
        for markup, run in groupby(self.pinned, lambda piece: piece[1]):
            if markup:  # taking a sentence out could leave a turn without its start or its end
                pinned += run
            else:  # a sentence can span pieces
                pinned.append((rest("".join(piece for piece, _ in run), INSTRUCTIONS), False))
        if wanted.is_in(whole := "".join(piece for piece, _ in pinned)):
            report(Passage(whole, INSTRUCTIONS))
            pinned = []
        return Instructions(system, tuple(pinned), reminders)


def rebuilt(old: Transcript, instructions: Instructions, archive: Archive) -> tuple[Transcript, bool]:
    """A new memory that has read the instructions and the end of the archive, and whether that was all of it."""
    new = transcript_for(old.model, old.context.cache.emptied())
    new.options = old.options
    if instructions.system or (old.speaker and old.model.runtime.default_messages and not instructions.pinned):
        new.instruct(instructions.system, may_overflow=True)
    for piece, markup in instructions.pinned:
        new.pin(piece, markup, may_overflow=True)
    return new, _replay(new, archive, in_turns=bool(old.speaker))


def _replay(transcript: Transcript, archive: Archive, in_turns: bool) -> bool:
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
