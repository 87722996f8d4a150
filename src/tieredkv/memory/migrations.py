"""States that store each field as a tensor of its own, named ROW.LAYER.PART.NAME, and have no table."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from tieredkv.memory.arena import Arena, HeadGroup, Table
from tieredkv.memory.formats import CODECS
from tieredkv.memory.layout import Layout

Part = dict[str, np.ndarray]  # of a layer: its retrieval heads, if it has any, and then the rest
_NAME = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,3})\.(?:([01])\.)?([a-z_]+)")  # version 1 has no parts
_RULES = {"adaptive": "merge/1", "evict": "attention/1"}


def arenas(header: Any, tensors: dict[str, np.ndarray], dtype: np.dtype) -> dict[int, Arena]:
    """Of the rows that have tokens. Raises IndexError, KeyError or ValueError for what no such state had."""
    rows: dict[int, dict[tuple[int, int], Part]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in tensors.items():
        if not (match := _NAME.fullmatch(key)):
            raise ValueError(f"no state has a tensor {key[:40]!r}")
        rows[int(match[1])][int(match[2]), int(match[3] or 0)][match[4]] = tensor
    return {number: _arena(header, parts, dtype) for number, parts in rows.items() if header.rows[number]["length"]}


def _arena(header: Any, parts: dict[tuple[int, int], Part], dtype: np.dtype) -> Arena:
    found = sorted((_migrated(header, *place, part) for place, part in parts.items()), key=_order)
    table = Table(tuple(group for group, _ in found), dtype)
    for index, (group, fields) in enumerate(found):
        sizes = {name: each for name, each in table.fields[index].items() if table.head_bytes(index, name)}
        wanted = {name: ((len(group.heads), *size), kind) for name, (size, kind) in sizes.items()}
        if {name: (tensor.shape, tensor.dtype) for name, tensor in fields.items()} != wanted:
            raise ValueError(f"a tensor of layer {group.layer} is missing, or has the wrong size or type")
    arena = Arena.empty(table)
    for index, (_, fields) in enumerate(found):
        for name, tensor in fields.items():
            arena.field(index, name)[...] = tensor
    return arena


def _order(found: tuple[HeadGroup, Part]) -> tuple[int, tuple[int, ...]]:
    return found[0].layer, found[0].heads


def _migrated(header: Any, layer: int, index: int, part: Part) -> tuple[HeadGroup, Part]:
    name, _, rest = header.spec.partition(":")
    options = dict(item.partition("=")[::2] for item in rest.split(","))
    (count, exact, width), pins = part["keys"].shape, int(options.get("pins", 0))
    if not part["keys"].size:
        raise ValueError(f"layer {layer} has no keys")
    if "bank_stats" not in part:
        is_sink = name == "sink" and exact == pins + int(options["window"])
        pins = pins if is_sink else header.kept  # it is the layer's own sliding window, or it grows
        return HeadGroup(layer, tuple(range(count)), "window/1", width, Layout(pins, exact - pins - 1)), part

    retrieving = header.allotment["retrieval_heads"][layer] if header.allotment else []
    retrieves = bool(retrieving) and index == 0
    others = [head for head in range(count + len(retrieving)) if head not in retrieving]
    stats: Any = ("score",) if retrieves else ("attention", "count")[: part["bank_stats"].shape[1] - 2]
    part |= dict(zip(("bias", "age", *stats), part.pop("bank_stats").swapaxes(0, 1), strict=True))
    if "heat" in part:
        part["ring_attention"] = part.pop("heat")
    if retrieves:  # the mean key was a probe
        part["registers"] = np.concatenate([part.pop("probes").reshape(count, -1), part["registers"]], 1)

    block = 1 if name in ("kmeans", "tiered") else (exact - pins) // 2
    probes, registers = (part[field].shape[1] if field in part else 0 for field in ("probes", "registers"))
    layout = Layout(pins, exact - pins - block, block, part["bias"].shape[1], stats, probes, registers)
    if "ranges" in part:
        names = {CODECS[codec].nbytes(width): codec for codec in ("4", "8")}
        keys, values = (names[part[field].shape[2]] for field in ("bank_keys", "bank_values"))
        layout = replace(layout, key_codec=keys, value_codec=values)
    rule = "novelty/1" if retrieves else _RULES.get(name, f"{name}/1")
    return HeadGroup(layer, tuple(retrieving if retrieves else others), rule, width, layout), part
