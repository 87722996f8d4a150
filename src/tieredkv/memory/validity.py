"""What every state obeys, whatever its model. A checksum finds accidents; this finds a file that was edited.

Each function raises ValueError, in one line.
"""

from dataclasses import fields
from itertools import groupby
from typing import Any

import torch

from tieredkv.memory.arena import Arena
from tieredkv.memory.codecs import CODECS, FLOATS
from tieredkv.memory.history import EMBEDDING, OPENING, History
from tieredkv.memory.layout import UNLIMITED
from tieredkv.memory.table import HeadGroup
from tieredkv.torch.slots import FREE

MOST_TOKENS = UNLIMITED // 2  # a row must never read as far as the position that stands for never
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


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
    for index, group in enumerate(arena.table.groups):
        stored, layout = arena.fields(index), group.layout
        for name, codec in (("bank_keys", layout.key_codec), ("bank_values", layout.value_codec)):
            stored[name] = CODECS[codec].scales(stored[name]) if codec else stored[name]
        age = stored["age"][stored["bias"] > FREE / 2]
        # NaN or infinity shows in the extremes, which are far quicker to find than a mask of every number.
        wrong = [(name, ~torch.stack(each.aminmax()).isfinite()) for name, each in stored.items() if each.numel()]
        # An age is a rounded mean, so it may pass the length by a little. A spread is divided by.
        wrong += [("age", (age < 0) | (age > 2 * length)), ("ranges", stored["ranges"][:, 1::2] <= 0)]
        for name, places in [*wrong, ("events", stored["events"] < 0)]:
            if places.any():
                raise ValueError(f"{name} in layer {group.layer} holds a number that it cannot")
