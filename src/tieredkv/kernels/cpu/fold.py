"""The fold of `adaptive` and `evict`, held to policies/budgeted.py, adaptive.py, retain.py and evict.py."""

import numpy as np

from tieredkv.kernels import rules
from tieredkv.kernels.cpu.ageing import turn_by_ages
from tieredkv.kernels.cpu.algebra import smallest, turn
from tieredkv.kernels.cpu.codec import decode, encode
from tieredkv.kernels.cpu.head import (
    AGE,
    BIAS,
    BIRTHS,
    COUNT,
    DEATHS,
    HEAT,
    MERGES,
    Head,
    Layer,
    bank_used,
    exact_slot,
    open_head,
    open_ranges,
    rule_numbers,
)
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.merge import choose, pool
from tieredkv.kernels.cpu.novelty import add_novelty
from tieredkv.kernels.cpu.scratch import Floats, Integers, Scratch, empty, integers, zeros
from tieredkv.kernels.cpu.storage import fetch, put
from tieredkv.kernels.rules import FoldRule
from tieredkv.state.layout import AGE_ROUNDING
from tieredkv.state.slots import FREE


def after_span(layer: Layer, description: Integers, position: int, queries: Floats) -> int:
    head = open_head(description, layer.width)
    merges, cap, first_turn, period, retains, protected, fade, _ = rule_numbers(description)
    rule = FoldRule(bool(merges), int(cap), int(first_turn), int(period), bool(retains), int(protected), fade)
    if rule.merges:
        share = np.float32((1 - rules.PROBE_DECAY) / (head.block * layer.group))
        for query in queries:
            for d in range(layer.width):
                head.probes[0, d] += share * query[d]
                head.probes[1, d] += share * query[d] * query[d]
    position += len(queries) // layer.group
    if position % head.block == 0:
        if position - head.ring > head.pins:
            _demote(rule, layer, head, position)
        for moment in head.probes[: 2 * rule.merges]:
            for d in range(layer.width):
                moment[d] *= np.float32(rules.PROBE_DECAY)
        if position >= rule.first_turn and (position - rule.first_turn) % rule.turn_period == 0:
            _hold_at_cap(rule, layer, head, position)
    return 1


@inner
def _demote(rule: FoldRule, layer: Layer, head: Head, position: int) -> None:
    used, capacity = bank_used(head, position - 1), head.stats.shape[1]
    oldest = max(head.pins, position - head.ring - head.block)
    slots = used + position - head.ring - oldest
    surplus = max(0, slots - capacity)

    # Without a surplus no slot of the bank is looked at, which keeps filling a large bank cheap.
    skipped = 0 if surplus and rule.merges else used
    scratch, stats = layer.scratch, zeros(layer.scratch, 4, slots)
    keys, values = empty(scratch, slots - skipped, layer.width), empty(scratch, slots - skipped, layer.width)
    key_ranges, value_ranges = open_ranges(layer, head)
    decode(head.bank_keys, 0, keys[: used - skipped], key_ranges)
    decode(head.bank_values, 0, values[: used - skipped], value_ranges)
    stored = head.stats
    for stat in range(len(stored)):
        heat_decay = 1 if rule.retains else rules.HEAT_DECAY
        decay = np.float32(heat_decay if stat == HEAT else rules.COUNT_DECAY if stat == COUNT else 1)
        for slot in range(used):
            stats[stat, slot] = decay * stored[stat, slot]
    for slot in range(used, slots):
        born = oldest + slot - used
        source = exact_slot(head, born)
        fetch(head.keys, source, keys[slot - skipped : slot - skipped + 1])
        fetch(head.values, source, values[slot - skipped : slot - skipped + 1])
        stats[AGE, slot], stats[COUNT, slot] = position - born, 1
        stats[HEAT, slot] = 0 if rule.retains else head.heat[source - head.pins]
    if rule.retains:
        for slot in range(used):
            stats[HEAT, slot] -= np.float32(rule.fade if stats[BIAS, slot] > FREE / 2 else 0)
        add_novelty(scratch, head, keys, values, position, stats[HEAT, used:])

    gone, changed = integers(scratch, slots), integers(scratch, slots)
    turns = surplus > 0 and rule.merges and len(layer.age_phases) > 0
    if turns:
        turn_by_ages(layer, keys, stats[AGE], head.block - 1, 1)
    if surplus and rule.merges:
        sources, targets = choose(scratch, head.probes, keys, values, stats, gone, surplus, head.block)
        for target in targets:
            if not changed[target]:
                changed[target] = True
                pool(head.probes[0], keys, values, stats, sources, targets, target)
    elif surplus:
        for source in smallest(scratch, _worth(scratch, rule, stats) if rule.retains else stats[HEAT], surplus):
            gone[source] = True
    head.events[BIRTHS] += slots - used
    head.events[MERGES if rule.merges else DEATHS] += surplus

    # Survivors beyond the capacity move into the holes.
    mover = capacity
    for slot in range(slots - surplus):
        source = slot
        if gone[slot]:
            while gone[mover]:
                mover += 1
            source, mover = mover, mover + 1
        if source >= used or changed[source]:
            if turns:
                stats[AGE, source] = np.floor(stats[AGE, source] + np.float32(AGE_ROUNDING))
                turn_by_ages(layer, keys[source : source + 1], stats[AGE, source:], head.block - 1, -1)
            encode(head.bank_keys, slot, keys[source - skipped], key_ranges)
            encode(head.bank_values, slot, values[source - skipped], value_ranges)
        for stat in range(len(stored)):
            stored[stat, slot] = stats[stat, source]


@inner
def _worth(scratch: Scratch, rule: FoldRule, stats: Floats) -> Floats:
    worth = empty(scratch, 1, stats.shape[1])[0]
    for slot in range(len(worth)):
        kept = np.inf if stats[AGE, slot] < rule.protected else stats[HEAT, slot]
        worth[slot] = kept if stats[BIAS, slot] > FREE / 2 else -np.inf
    return worth


@inner
def _hold_at_cap(rule: FoldRule, layer: Layer, head: Head, position: int) -> None:
    key, phases = empty(layer.scratch, 1, layer.width), empty(layer.scratch, 2, len(layer.frequencies))
    stats = head.stats
    for slot in range(bank_used(head, position)):
        excess = stats[AGE, slot] - np.float32(rule.age_cap)
        if excess > 0:
            stats[AGE, slot] = rule.age_cap
            stats[BIAS, slot] -= 0 if rule.retains else excess / rule.age_cap
        if excess > 0 and not len(layer.age_phases):
            for i, frequency in enumerate(layer.frequencies):
                phases[0, i], phases[1, i] = np.cos(excess * frequency), np.sin(excess * frequency)
            fetch(head.bank_keys, slot, key)
            turn(key[0], phases, layer.interleaved)
            put(head.bank_keys, slot, key[0])
