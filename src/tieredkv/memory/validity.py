"""What every state obeys, whatever its model. A checksum finds accidents; this finds a file that was edited.

Each function raises ValueError, in one line.
"""

from collections.abc import Iterator
from dataclasses import fields
from itertools import groupby
from typing import Any

import numpy as np

from tieredkv.memory.arena import Arena, HeadGroup
from tieredkv.memory.formats import CODECS, FLOATS, is_finite, widened
from tieredkv.memory.history import EMBEDDING, OPENING, History
from tieredkv.memory.layout import FREE, UNLIMITED

MOST_TOKENS = UNLIMITED // 2  # a row must never read as far as the position that stands for never


def history_of(saved: dict[str, Any], tokens_seen: int) -> History:
    counts = {name: value for name, value in saved.items() if name != "first"}
    if not all(type(value) is int and value >= 0 for value in counts.values()):
        raise ValueError("a count of a row is not a natural number")
    if not {"length", "checksum", "opening"} <= saved.keys() <= {each.name for each in fields(History)}:
        raise ValueError("a row has a field too few or too many")
    first = saved.get("first", [])
    if not isinstance(first, list | tuple) or not all(type(each) is int and each >= EMBEDDING for each in first):
        raise ValueError("a row's first ids are not ids")
    history = History(**counts, first=tuple(first))
    if max(history.length, history.embedded) > tokens_seen or len(first) > min(history.length, OPENING):
        raise ValueError("a row has more tokens than were read")
    if max(history.checksum, history.opening, history.padded, history.since) >> 32:
        raise ValueError("a row's checksum has more than 32 bits")
    return history


def check_rows(rows: list[dict[str, Any]], tokens_seen: int) -> None:
    for row in rows:
        history_of(row, tokens_seen)
    if tokens_seen > MOST_TOKENS or bool(rows) != bool(tokens_seen):
        raise ValueError(f"{len(rows)} rows cannot have read {tokens_seen:,} tokens")


def check_groups(groups: tuple[HeadGroup, ...]) -> None:
    layers = [[head for group in run for head in group.heads] for _, run in groupby(groups, lambda group: group.layer)]
    in_order = list(dict.fromkeys(group.layer for group in groups)) == list(range(len(layers)))
    if not (layers and in_order and all(sorted(heads) == list(range(len(heads))) for heads in layers)):
        raise ValueError("a row does not have each head of each layer once")
    for group in groups:
        if unknown := {group.layout.key_codec, group.layout.value_codec} - {"", *CODECS}:
            raise ValueError(f"there is no format {min(unknown)!r}")
        if min(len(group.heads), group.width, group.layout.block) < 1 or min(group.layout.ring, group.layout.pins) < 0:
            raise ValueError(f"a head of layer {group.layer} has no room for a token")


def check_numbers(arena: Arena, length: int) -> None:
    """`length` is that of the arena's row."""
    arena = arena.in_numpy()
    for index, group in enumerate(arena.table.groups):
        stored, layout = arena.fields(index), group.layout
        for name, codec in (("bank_keys", layout.key_codec), ("bank_values", layout.value_codec)):
            stored[name] = CODECS[codec].scales(stored[name]) if codec else stored[name]
        if wrong := next(_impossible(stored, length), None):
            raise ValueError(f"{wrong} in layer {group.layer} holds a number that it cannot")


def _impossible(stored: dict[str, np.ndarray], length: int) -> Iterator[str]:
    """The names of the fields that are wrong."""
    yield from (name for name, each in stored.items() if each.dtype in FLOATS and not is_finite(each))
    age = stored["age"][stored["bias"] > FREE / 2]
    if ((age < 0) | (age > 2 * length)).any():  # an age is a rounded mean, so it may pass the length by a little
        yield "age"
    if (widened(stored["ranges"][:, 1::2]) <= 0).any():  # a spread is divided by
        yield "ranges"
    if (stored["events"] < 0).any():
        yield "events"
