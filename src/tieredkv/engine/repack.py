"""From the exact layout in which a row begins to the one that it keeps."""

from dataclasses import replace
from functools import reduce
from itertools import pairwise

import torch

from tieredkv.policies.base import Plan, Policy
from tieredkv.state.quantise import measure_ranges
from tieredkv.state.slots import Slots
from tieredkv.state.state import State, Tiers

STRETCH = 512


def repack(plan: Plan, tiers: Tiers) -> tuple[State, Tiers]:
    """A new state in the layout of `plan.packed`, still empty, and the tiers to go on with and to pack into it."""
    assert plan.packed is not None
    layout, shape = plan.packed.layout, plan.shape
    state = State.empty(shape, layout, tiers.keys.device)
    empty = state.unpack(shape, layout)
    slots = tiers.bank.first(plan.layout.bank_used(plan.repack_at))
    packed = replace(tiers, layout=layout, events=state.events.copy_(tiers.events))
    if layout.quantised:
        # The opening tokens are left out: they are attention sinks, and unlike any other.
        ring = slice(max(1, layout.pins), plan.repack_at)
        samples = ((slots.keys, tiers.keys[:, ring]), (slots.values, tiers.values[:, ring]))
        packed.ranges = tiers.rounded(torch.cat([measure_ranges(torch.cat(each, 1)) for each in samples], 1))
    slots = _shrink(plan.policy, packed, slots)
    packed.bank = slots.join(empty.bank.after(len(slots)))
    packed.round_bank()
    return state, packed


def _shrink(policy: Policy, tiers: Tiers, slots: Slots) -> Slots:
    """Each stretch of the text shrinks to its share by itself, or the work would grow as the square of the budget."""
    capacity, total = tiers.layout.bank, len(slots)
    if total <= capacity:
        return slots
    count = min(capacity, -(-total // STRETCH))
    edges = pairwise((total * index // count, capacity * index // count) for index in range(count + 1))
    parts = (policy.shrink(tiers, slots.first(end).after(start), to - since) for (start, since), (end, to) in edges)
    return reduce(Slots.join, parts)
