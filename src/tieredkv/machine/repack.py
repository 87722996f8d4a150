"""From the exact layout in which a row begins to the one that it keeps."""

from dataclasses import replace

import torch

from tieredkv.memory.quantise import measure_ranges
from tieredkv.memory.state import State, Tiers
from tieredkv.policies.base import Plan


def repack(plan: Plan, tiers: Tiers) -> tuple[State, Tiers]:
    """A new state in the layout of `plan.packed`, still empty, and the tiers to go on with and to pack into it."""
    assert plan.packed is not None
    layout, shape = plan.packed.layout, plan.shape
    state = State.empty(shape, layout, tiers.keys.device)
    empty = state.unpack(shape, layout)
    slots = tiers.bank.first(plan.layout.bank_used(plan.repack_at))
    packed = replace(tiers, layout=layout, events=state.events.copy_(tiers.events))
    if layout.quantised:
        # The first token is left out where it can be: it is the attention sink, and unlike any other.
        ring = slice(max(1, layout.pins), plan.repack_at)
        samples = ((slots.keys, tiers.keys[:, ring]), (slots.values, tiers.values[:, ring]))
        packed.ranges = tiers.rounded(torch.cat([measure_ranges(torch.cat(each, 1)) for each in samples], 1))
    slots = plan.policy.shrink(packed, slots)
    packed.bank = slots.join(empty.bank.after(len(slots)))
    packed.round_bank()
    return state, packed
