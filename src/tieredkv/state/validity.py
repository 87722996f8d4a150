"""What every state obeys, whatever its model. A checksum finds accidents; this finds a file that was edited.

Each function raises ValueError, in one line.
"""

import re
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from tieredkv.state import quantise
from tieredkv.state.history import EMBEDDING, OPENING, History
from tieredkv.state.layout import EVENTS, SLOT_STATS, UNLIMITED
from tieredkv.state.slots import FREE

MOST_TOKENS = UNLIMITED // 2  # a row must never read as far as the position that stands for never
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
_NAME = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,3})\.([01])\.([a-z_]+)")

Part = dict[str, Tensor]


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


def check_allotment(allotment: dict[str, Any]) -> None:
    if allotment.keys() != {"retrieval_heads", "retrieval_slots", "local_slots"}:
        raise ValueError("its allotment has a field too few or too many")
    if not all(type(allotment[name]) is int and allotment[name] > 0 for name in ("retrieval_slots", "local_slots")):
        raise ValueError("a number of slots is not a whole number above 0")
    layers: Any = allotment["retrieval_heads"]
    for heads in layers if isinstance(layers, list) else [layers]:
        are_numbers = isinstance(heads, list) and all(type(head) is int and head >= 0 for head in heads)
        if not are_numbers or heads != sorted(set(heads)):
            raise ValueError("its retrieval heads are not a rising list for each layer")


def parts_of(tensors: dict[str, Tensor]) -> dict[tuple[int, int, int], Part]:
    """By row, layer and part."""
    parts: dict[tuple[int, int, int], Part] = {}
    for key, tensor in tensors.items():
        if not (match := _NAME.fullmatch(key)):
            raise ValueError(f"no state has a tensor {key[:40]!r}")
        parts.setdefault((int(match[1]), int(match[2]), int(match[3])), {})[match[4]] = tensor
    return parts


def check_tensors(tensors: dict[str, Tensor], lengths: list[int], dtype: str) -> None:
    """`lengths` are those of the rows. Only a memory that grows can have no tensors, in a row of padding alone."""
    parts = parts_of(tensors)
    rows = {row for row, _, _ in parts}
    if not {row for row, length in enumerate(lengths) if length} <= rows <= set(range(len(lengths))):
        raise ValueError("they are not those of its rows")
    for (row, layer, index), part in parts.items():
        if (layer and (row, layer - 1, 0) not in parts) or (row, layer, 0) not in parts:
            raise ValueError(f"row {row} lacks a part of a layer")
        if name := _misshapen(part, DTYPES[dtype]):
            raise ValueError(f"{row}.{layer}.{index}.{name} is missing, or has the wrong size or type")
        if name := _impossible(part, lengths[row]):
            raise ValueError(f"{row}.{layer}.{index}.{name} holds a number that it cannot")


def _misshapen(part: Part, dtype: torch.dtype) -> str | None:
    if "keys" not in part or part["keys"].dim() != 3:
        return "keys"
    (heads, exact, width), precise = part["keys"].shape, torch.promote_types(dtype, torch.float32)
    forms: dict[str, tuple[torch.dtype, tuple[Any, ...]]] = dict.fromkeys(("keys", "values"), (dtype, (exact, width)))
    optional: dict[str, tuple[torch.dtype, tuple[Any, ...]]] = {}  # a size of None is free
    if "bank_stats" in part:
        stats = part["bank_stats"].shape
        if len(stats) != 3 or not 2 <= stats[1] <= len(SLOT_STATS):
            return "bank_stats"
        forms |= {"bank_stats": (precise, stats[1:]), "events": (torch.int64, (len(EVENTS),))}
        bank = (torch.uint8, (stats[2], None)) if "ranges" in part else (dtype, (stats[2], width))
        forms |= {"bank_keys": bank, "bank_values": bank}
        optional = {"heat": (precise, (None,)), "probes": (precise, (None, width)), "registers": (precise, (None,))}
        optional["ranges"] = (dtype, (4, width))
    if odd := (forms.keys() - part.keys()) | (part.keys() - forms.keys() - optional.keys()):
        return min(odd)
    for name, tensor in part.items():
        kind, size = (forms | optional)[name]
        fits = all(want in (got, None) and got for want, got in zip((heads, *size), tensor.shape, strict=False))
        if not fits or (tensor.dtype, tensor.dim()) != (kind, 1 + len(size)):
            return name
        if kind == torch.uint8 and tensor.shape[2] not in (quantise.packed_bytes(width, bits) for bits in (4, 8)):
            return name
    return None


def _impossible(part: Part, length: int) -> str | None:
    for name, tensor in part.items():
        if not (quantise.scales(tensor) if tensor.dtype == torch.uint8 else tensor).isfinite().all():
            return name
    if "bank_stats" not in part:
        return None
    bias, age = part["bank_stats"][:, :2].unbind(1)
    age = age[bias > FREE / 2]
    # An age is a rounded mean, so it may pass the length by a little.
    if (age < 0).any() or (age > 2 * length).any():
        return "bank_stats"
    if "ranges" in part and (part["ranges"][:, 1::2] <= 0).any():  # a spread is divided by
        return "ranges"
    return "events" if (part["events"] < 0).any() else None
