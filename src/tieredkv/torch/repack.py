"""The reference for the repack: from the exact layout, the opening, in which a row begins to the one that it keeps."""

from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import torch

from tieredkv.memory.policies.base import Plan
from tieredkv.memory.row import Shard
from tieredkv.torch import fold
from tieredkv.torch.codecs import measure_ranges
from tieredkv.torch.slots import Slots
from tieredkv.torch.tiers import Tiers

STRETCH = 512


def repack_layer(source: Shard, target: Shard, layer: int) -> None:
    for (index, plan), place in zip(source.program.groups[layer].items(), target.program.groups[layer], strict=True):
        tiers = Tiers.unpack(source.arena, index, plan.shape)
        (kept_slots(plan, tiers) if plan.packed else tiers).pack(target.arena, place)


def repack(plan: Plan, tiers: Tiers) -> Tiers:
    """The same heads in the layout of `plan.packed`, as they would come back from an arena."""
    packed = kept_slots(plan, tiers)
    packed.bank = _with_free_slots(packed.bank, packed.layout.bank)
    packed.round_bank()
    return packed


def kept_slots(plan: Plan, tiers: Tiers) -> Tiers:
    """As `repack`, but only fit to be packed: the bank is not rounded, and one free slot stands for all.

    A large bank is mostly free at this point, and to encode that part would take longer than all the rest.
    """
    assert plan.packed is not None
    layout = plan.packed.layout
    slots, packed = tiers.bank.first(plan.layout.bank_used(plan.repack_at)), replace(tiers, layout=layout)
    if layout.quantised:
        # The opening tokens are left out: they are attention sinks, and unlike any other.
        ring = slice(max(1, layout.pins), plan.repack_at)
        samples = ((slots.keys, tiers.keys[:, ring]), (slots.values, tiers.values[:, ring]))
        packed.ranges = tiers.rounded(torch.cat([measure_ranges(torch.cat(each, 1)) for each in samples], 1))
    slots = fold.offset_rounding(packed, _shrink(plan.policy, packed, slots))
    packed.bank = _with_free_slots(slots, min(len(slots) + 1, layout.bank))
    return packed


def _with_free_slots(slots: Slots, total: int) -> Slots:
    spare = slots.map(lambda each: each.new_zeros(len(each), total - len(slots), *each.shape[2:]))
    return slots.join(spare.free(spare.occupied))


def _shrink(policy: Any, tiers: Tiers, slots: Slots) -> Slots:
    """Each stretch of the text shrinks to its share by itself, or the work would grow as the square of the budget."""
    capacity, total = tiers.layout.bank, len(slots)
    if total <= capacity:
        return slots
    count = min(capacity, -(-total // STRETCH))
    edges = pairwise((total * index // count, capacity * index // count) for index in range(count + 1))
    parts = (
        fold.shrink(policy, tiers, slots.first(end).after(start), to - since) for (start, since), (end, to) in edges
    )
    return reduce(Slots.join, parts)
