"""Passages as the bytes that a state file holds."""

import struct
from collections.abc import Iterable, Iterator

from tieredkv.archive.index import Entry
from tieredkv.archive.passage import SPEAKERS, Passage

VECTOR_BYTES = 384
# start, line, page, turn, speaker, skimmed, and the lengths of the text, the source and the vector that follow
_HEAD = struct.Struct("<qqIIB?HHH")
_FARTHEST = 1 << 62  # so that a later passage's start still fits


def size(entry: Entry) -> int:
    passage, vector = entry
    return _HEAD.size + len(passage.text.encode()) + len(passage.source.encode()) + len(vector)


def encode(entry: Entry) -> bytes:
    passage, vector = entry
    text, source = passage.text.encode(), passage.source.encode()
    place = (passage.start, passage.line, passage.page or 0, passage.turn or 0, SPEAKERS.index(passage.speaker))
    return _HEAD.pack(*place, passage.skimmed, len(text), len(source), len(vector)) + text + source + vector


def decode(blocks: Iterable[bytes]) -> Iterator[list[Entry]]:
    """The entries that each block completes. Raises ValueError for bytes that `encode` cannot have written."""
    data = b""
    for block in blocks:
        data, at, entries = data + block, 0, []
        while len(data) - at >= _HEAD.size:
            start, line, page, turn, speaker, skimmed, *lengths = _HEAD.unpack_from(data, at)
            if not (0 <= start < _FARTHEST and 0 < line < _FARTHEST and speaker < len(SPEAKERS)):
                raise ValueError("a passage has an impossible place")
            if lengths[2] not in (0, VECTOR_BYTES):
                raise ValueError("a passage has an embedding of the wrong size")
            text_at = at + _HEAD.size
            source_at = text_at + lengths[0]
            vector_at = source_at + lengths[1]
            if (end := vector_at + lengths[2]) > len(data):
                break
            text, source = data[text_at:source_at].decode(), data[source_at:vector_at].decode()
            passage = Passage(text, source, start, line, page or None, SPEAKERS[speaker], turn or None, skimmed)
            entries.append((passage, data[vector_at:end]))
            at = end
        data = data[at:]
        yield entries
    if data:
        raise ValueError("the last passage is cut short")
