"""What a state file keeps of a stream besides its memory and its passages. Each record is a note, in JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self, get_args

from tieredkv.checked import Count, parsed
from tieredkv.session.turn import Context
from tieredkv.stream.transcript import SURROGATE, Speaker, Transcript

WAITING_NOTE, RECORD_NOTE = "stream", "stream.record"
SPEAKER_NOTE, SYSTEM_NOTE = "speaker", "system"  # where the command kept them in format 2
OWN_NOTES = (WAITING_NOTE, RECORD_NOTE, SPEAKER_NOTE, SYSTEM_NOTE)


@dataclass
class Waiting:
    """The text that is not in the cache yet, and the last tokens that are."""

    tail: str
    at_start: bool
    unread: list[Count]
    recent: list[Count]
    opening: bool
    held: list[Count]
    shown: Count

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of(cls, transcript: Transcript) -> Self:
        encoder, decoder, context = transcript.encoder, transcript.decoder, transcript.context
        ids = list(context.pending), list(context.recent)
        return cls(encoder.tail, encoder.at_start, *ids, transcript.is_opening, decoder.held, decoder.shown)

    def restore(self, transcript: Transcript) -> None:
        """Raises ValueError if no stream of this model can have written it."""
        runtime, cache = transcript.context.runtime, transcript.context.cache
        if max([0, *self.unread, *self.recent, *self.held]) >= runtime.vocab_size or SURROGATE.search(self.tail):
            raise ValueError("it has a token that this model lacks")
        transcript.context = Context(runtime, cache, self.unread, self.recent)
        transcript.encoder.tail, transcript.encoder.at_start = self.tail, self.at_start
        transcript.decoder.held, transcript.decoder.shown = self.held, self.shown
        transcript.is_opening = self.opening and not cache.tokens_seen


@dataclass
class Record:
    """The state of the chat and of the archive."""

    speaker: Speaker = ""
    system: str | None = None
    opening: list[tuple[str, bool]] = field(default_factory=list)  # each pinned text, and whether it is markup
    reminders: list[str] = field(default_factory=list)
    archive_limit: Count | None = None
    dropped: Count = 0
    memory_lacks_text: bool = False
    archive_lacks_text: bool = False

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of(cls, notes: dict[str, Any]) -> "Record":
        """Raises ValueError for a note that no stream wrote."""
        if RECORD_NOTE in notes:
            return parsed(cls, str(notes[RECORD_NOTE]))
        speaker, system = notes.get(SPEAKER_NOTE, "none"), notes.get(SYSTEM_NOTE)
        if speaker in get_args(Speaker):  # the command's notes; other programs may have their own by these names
            return cls(speaker, system if isinstance(system, str) else None)
        return cls()
