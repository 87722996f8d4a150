"""The block step in plain PyTorch. It is the definition, and it runs wherever there is no kernel."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.kernels.reference import read
from tieredkv.policies.base import Policy
from tieredkv.state.call import Projections
from tieredkv.state.layout import Layout
from tieredkv.state.slots import Slots
from tieredkv.state.state import Tiers

SPAN = 256  # the most tokens read at once where no bank needs blocks


def step(policy: Policy, tiers: Tiers, start: int, inputs: Projections, phases: Tensor, pin_phases: Tensor) -> Tensor:
    """Take one row's real tokens through `tiers`. Inputs and the result are [heads, tokens, width]."""
    shape, layout, turn = tiers.shape, tiers.layout, tiers.shape.rotary.turn
    unturned = inputs.queries.to(shape.precise_dtype).unflatten(0, (shape.heads, shape.group)) * inputs.scale
    queries, pin_queries = turn(unturned, phases), turn(unturned, pin_phases)
    keys = inputs.keys.to(shape.precise_dtype)
    keys = tiers.rounded(keys if layout.reindex else turn(keys, phases))
    values = tiers.rounded(inputs.values.to(shape.precise_dtype))

    outputs, position, end = [], start, start + keys.shape[1]
    while position < end:
        stop = min(end, position + (layout.block - position % layout.block if layout.bank else SPAN))
        stop = min(stop, layout.pins) if position < layout.pins else stop
        span = slice(position - start, stop - start)
        fresh = Projections(queries[:, :, span], keys[:, span], values[:, span], 1.0, inputs.softcap)
        outputs.append(_read(policy, tiers, position, fresh, pin_queries[:, :, span]))
        write(tiers, position, fresh)
        policy.observe(tiers, fresh.queries, position)
        position = stop
        if layout.bank and position % layout.block == 0:
            _close_block(policy, tiers, position)
    return torch.cat(outputs, 2).flatten(0, 1)


def _read(policy: Policy, tiers: Tiers, position: int, fresh: Projections, pin_queries: Tensor) -> Tensor:
    """Slots are read in the order pinned, ring, span, bank."""
    shape, layout, device = tiers.shape, tiers.layout, tiers.keys.device
    pinned, stored = min(position, layout.pins), min(position, layout.pins + layout.recent)
    bank = tiers.bank.first(layout.bank_used(position))
    keys = torch.cat([tiers.keys[:, :stored], fresh.keys, bank.keys], 1)
    values = torch.cat([tiers.values[:, :stored], fresh.values, bank.values], 1)

    slot, token = torch.arange(stored, device=device), torch.arange(fresh.keys.shape[1], device=device)
    age = torch.cat([position - slot[:pinned], 1 + (position - 1 - slot[pinned:]) % layout.recent, -token])
    reach = torch.full_like(age, layout.recent if position >= layout.pins else shape.window)
    reach = reach.masked_fill(age > layout.ring + position % layout.block, 0)  # demoted, but not yet overwritten
    reach[:pinned] = shape.window
    distance = age + token[:, None]
    visible = F.pad((distance >= 0) & (distance < reach), (0, len(bank)), value=True)
    if layout.reindex:
        ahead = layout.block - 1 - position % layout.block
        age = age + ahead
        if position >= layout.pins_held_from:
            age[:pinned] = layout.pins_held_at - slot[:pinned]
        exact_ages = age.expand(shape.heads, -1).to(keys.dtype)
        keys = tiers.turn_by_age(keys, torch.cat([exact_ages, bank.age + layout.block - 1], 1))

    scores = torch.cat([pin_queries @ keys[:, None, :pinned].mT, fresh.queries @ keys[:, None, pinned:].mT], -1)
    bias = F.pad(policy.read_bias(bank, position), (len(age), 0))
    out, attention = read(scores, bias, visible, values, fresh.softcap)
    if layout.tracks_heat:
        received = attention.detach().sum((1, 2)) / (layout.block * shape.group)
        tiers.heat = tiers.heat + F.pad(received[:, pinned:stored], (0, layout.recent - stored + pinned))
        heat = tiers.bank.heat + F.pad(received[:, len(age) :], (0, layout.bank - len(bank)))
        tiers.bank = replace(tiers.bank, heat=heat)
    return out


def _exact_slots(layout: Layout, positions: Tensor) -> Tensor:
    return torch.where(positions < layout.pins, positions, layout.pins + (positions - layout.pins) % layout.recent)


def write(tiers: Tiers, position: int, fresh: Projections) -> None:
    tokens = fresh.keys.shape[1]
    skipped = 0 if position < tiers.layout.pins else max(0, tokens - tiers.layout.recent)
    slots = _exact_slots(tiers.layout, torch.arange(position + skipped, position + tokens, device=tiers.keys.device))
    tiers.keys = tiers.keys.index_copy(1, slots, fresh.keys[:, skipped:])
    tiers.values = tiers.values.index_copy(1, slots, fresh.values[:, skipped:])


def _close_block(policy: Policy, tiers: Tiers, position: int) -> None:
    layout = tiers.layout
    oldest = max(layout.pins, position - layout.recent)
    born = torch.arange(oldest, max(oldest, position - layout.ring), device=tiers.keys.device)
    slots = _exact_slots(layout, born)
    ones = tiers.keys.new_ones((tiers.shape.heads, len(born)))
    heat = tiers.heat[:, slots - layout.pins] if layout.tracks_heat else 0 * ones
    demoted = Slots(tiers.keys[:, slots], tiers.values[:, slots], 0 * ones, (position - born) * ones, heat, ones)

    tiers.bank = replace(tiers.bank, age=tiers.bank.age + layout.block * tiers.bank.occupied)
    policy.absorb(tiers, demoted, position)
    tiers.round_bank()
    tiers.heat = torch.zeros_like(tiers.heat)
    if position + layout.block > tiers.shape.window:
        expired = tiers.bank.occupied & (tiers.bank.age + layout.block > tiers.shape.window)
        tiers.bank = tiers.bank.free(expired)
        tiers.record("deaths", expired.sum(1))
