"""What a state file keeps of a stream besides its memory, its waiting text and its passages."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

from tieredkv.checked import Count, parsed
from tieredkv.stream.chat import SPEAKER_NOTE, SYSTEM_NOTE
from tieredkv.stream.text import Speaker

WAITING_NOTE, RECORD_NOTE = "stream", "stream.record"
OWN_NOTES = (WAITING_NOTE, RECORD_NOTE, SPEAKER_NOTE, SYSTEM_NOTE)


@dataclass
class Record:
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
