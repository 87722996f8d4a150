"""Passages as the bytes that a state file holds."""

import struct
from collections.abc import Iterable, Iterator

from tieredkv.archive.passage import SPEAKERS, Entry, Passage

VECTOR_BYTES = 384
# start, line, page, turn, speaker, skimmed, and the lengths of the text, the source and the vector that follow
_HEAD = struct.Struct("<qqIIBBHHH")
_FARTHEST = 1 << 62  # so that a later passage's start still fits
_BEFORE_SECTION, _BEFORE_HEADING = b"\xff", b"\xfe"  # within the source's bytes. UTF-8 never has them


def size(entry: Entry) -> int:
    passage, vector = entry
    return _HEAD.size + len(passage.text.encode()) + len(_source(passage)) + len(vector)


def encode(entry: Entry) -> bytes:
    passage, vector = entry
    text, source = passage.text.encode(), _source(passage)
    place = (passage.start, passage.line, passage.page or 0, passage.turn or 0, SPEAKERS.index(passage.speaker))
    return _HEAD.pack(*place, passage.skimmed, len(text), len(source), len(vector)) + text + source + vector


def entry(record: bytes) -> Entry:
    """The inverse of `encode`."""
    start, line, page, turn, speaker, skimmed, text_bytes, source_bytes, _ = _HEAD.unpack_from(record)
    source_at = _HEAD.size + text_bytes
    vector_at = source_at + source_bytes
    name, *headings = record[source_at:vector_at].split(_BEFORE_HEADING)
    source, _, section = name.partition(_BEFORE_SECTION)
    place = (source.decode(), start, line, page or None, SPEAKERS[speaker], turn or None, bool(skimmed))
    text = record[_HEAD.size : source_at].decode()
    passage = Passage(text, *place, section.decode() or None, tuple(map(bytes.decode, headings)))
    return passage, record[vector_at:]


def decode(blocks: Iterable[bytes]) -> Iterator[list[Entry]]:
    """The entries that each block completes. Raises ValueError for bytes that `encode` cannot have written."""
    data = b""
    for block in blocks:
        data, at, entries = data + block, 0, []
        while len(data) - at >= _HEAD.size:
            start, line, _, _, speaker, skimmed, *lengths = _HEAD.unpack_from(data, at)
            if not (0 <= start < _FARTHEST and 0 < line < _FARTHEST and speaker < len(SPEAKERS) and skimmed <= 1):
                raise ValueError("a passage has an impossible place")
            if lengths[2] not in (0, VECTOR_BYTES):
                raise ValueError("a passage has an embedding of the wrong size")
            if (end := at + _HEAD.size + sum(lengths)) > len(data):
                break
            entries.append(entry(data[at:end]))
            at = end
        data = data[at:]
        yield entries
    if data:
        raise ValueError("the last passage is cut short")


def _source(passage: Passage) -> bytes:
    source = passage.source.encode()
    if passage.section:
        source += _BEFORE_SECTION + passage.section.encode()
    return _BEFORE_HEADING.join([source, *map(str.encode, passage.headings)])
