"""The fold of `adaptive` and `evict`, held to policies/budgeted.py, adaptive.py and evict.py."""

import numpy as np

from tieredkv.kernels import rules
from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.algebra import Floats, Integers, add_product, padded, smallest, turn, zeros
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
)
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.lanes import LANES, where_less
from tieredkv.kernels.cpu.storage import fetch, put
from tieredkv.kernels.rules import FoldRule


def after_span(layer: Layer, description: Integers, position: int, queries: Floats) -> int:
    head, numbers = open_head(description, layer.width), layer.rule
    rule = FoldRule(bool(numbers[0]), int(numbers[1]), int(numbers[2]), int(numbers[3]))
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
        for moment in head.probes:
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
    keys, values, stats = zeros(slots - skipped, layer.width), zeros(slots - skipped, layer.width), zeros(4, slots)
    fetch(head.bank_keys, 0, keys[: used - skipped])
    fetch(head.bank_values, 0, values[: used - skipped])
    for stat in range(len(head.stats)):
        decay = np.float32(rules.HEAT_DECAY if stat == HEAT else rules.COUNT_DECAY if stat == COUNT else 1)
        for slot in range(used):
            stats[stat, slot] = decay * head.stats[stat, slot]
    for slot in range(used, slots):
        born = oldest + slot - used
        source = exact_slot(head, born)
        fetch(head.keys, source, keys[slot - skipped : slot - skipped + 1])
        fetch(head.values, source, values[slot - skipped : slot - skipped + 1])
        stats[AGE, slot], stats[HEAT, slot], stats[COUNT, slot] = position - born, head.heat[source - head.pins], 1

    gone, changed = np.zeros(slots, np.bool_), np.zeros(slots, np.bool_)
    if surplus and rule.merges:
        sources, targets = _choose(head.probes, keys, values, stats, gone, surplus)
        for target in targets:
            if not changed[target]:
                changed[target] = True
                _pool(head.probes[0], keys, values, stats, sources, targets, target)
    elif surplus:
        for source in smallest(stats[HEAT], surplus):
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
            put(head.bank_keys, slot, keys[source - skipped])
            put(head.bank_values, slot, values[source - skipped])
        for stat in range(len(head.stats)):
            head.stats[stat, slot] = stats[stat, source]


@inner
def _choose(
    probes: Floats, keys: Floats, values: Floats, stats: Floats, gone: np.ndarray, surplus: int
) -> tuple[Integers, Integers]:
    slots, width = keys.shape
    all_heat, all_count, weight = np.float32(0), np.float32(0), zeros(1, slots)[0]
    for slot in range(slots):
        all_heat += stats[HEAT, slot] + np.float32(rules.LEAST_HEAT)
        all_count += stats[COUNT, slot]
    for slot in range(slots):
        share = (stats[HEAT, slot] + rules.LEAST_HEAT) / all_heat + rules.COUNT_WEIGHT * stats[COUNT, slot] / all_count
        weight[slot] = share * (1 + rules.TIE_BREAK * slot)
    candidates = smallest(weight, min(slots - 1, rules.CANDIDATES))

    seen, centre, stretch, mean_square = zeros(slots, width), zeros(1, width)[0], zeros(1, width)[0], np.float32(0)
    for d in range(width):
        mean_square += probes[1, d] / np.float32(width)
    for d in range(width):
        stretch[d] = np.sqrt((1 - rules.PROBE_SHRINK) * probes[1, d] + rules.PROBE_SHRINK * mean_square)
    for slot in range(slots):
        for d in range(width):
            centre[d] += keys[slot, d] / np.float32(slots)
    for slot in range(slots):
        for d in range(width):
            seen[slot, d] = (keys[slot, d] - centre[d]) * stretch[d]
    cost, _ = _gaps(seen, candidates)
    value_gap, mean_value = _gaps(values, candidates)

    columns = cost.shape[1]
    light, cheapest = zeros(1, columns)[0], zeros(1, columns)[0]
    for column, slot in enumerate(candidates):
        light[column] = weight[slot]
    for j in range(0, columns, LANES):
        mine, best = lanes.load(light, j), lanes.fill(np.inf)
        for slot in range(slots):
            at = slot * columns + j
            gap = lanes.load(cost, at) * (lanes.load(value_gap, at) + rules.VALUE_FLOOR * mean_value)
            merge = gap * (mine * weight[slot] / (mine + weight[slot]))
            lanes.store(cost, at, merge)
            best = where_less(mine, weight[slot], where_less(merge, best, merge, best), best)
        lanes.store(cheapest, j, best)

    chosen = smallest(cheapest[: len(candidates)], surplus)
    sources, targets = np.empty(surplus, np.int64), np.empty(surplus, np.int64)
    for i, column in enumerate(chosen):
        sources[i] = candidates[column]
        gone[sources[i]] = True
    for i, column in enumerate(chosen):
        target, least = -1, np.float32(np.inf)
        for slot in range(slots):
            if not gone[slot] and (cost[slot, column] < least or target < 0):
                target, least = slot, cost[slot, column]
        targets[i] = target
    return sources, targets


@inner
def _gaps(vectors: Floats, candidates: Integers) -> tuple[Floats, float]:
    """Squared distances [slots, padded candidates], and the mean squared length."""
    slots, width = vectors.shape
    columns = padded(len(candidates))
    lengths, mean_length = zeros(1, slots)[0], 0.0
    for slot in range(slots):
        length = np.float32(0)
        for d in range(width):
            length += vectors[slot, d] * vectors[slot, d]
        lengths[slot] = length
        mean_length += length / slots
    across, their_lengths, gaps = zeros(width, columns), zeros(1, columns)[0], zeros(slots, columns)
    for column, slot in enumerate(candidates):
        their_lengths[column] = lengths[slot]
        for d in range(width):
            across[d, column] = vectors[slot, d]
    add_product(gaps, vectors, width, 1, across)
    for slot in range(slots):
        for j in range(0, columns, LANES):
            gap = lanes.load(their_lengths, j) + lengths[slot] - lanes.load(gaps, slot * columns + j) * 2
            lanes.store(gaps, slot * columns + j, where_less(gap, 0, 0, gap))
    return gaps, mean_length


@inner
def _pool(
    query: Floats, keys: Floats, values: Floats, stats: Floats, sources: Integers, targets: Integers, target: int
) -> None:
    """Merge into `target` its sources one at a time, which gives the same result as all at once."""
    target_pull, entropy = _pull(query, keys, stats, target), 0.0
    for i, source in enumerate(sources):
        if targets[i] != target:
            continue
        source_pull = _pull(query, keys, stats, source)
        top = np.maximum(target_pull, source_pull)
        kept, added = np.exp(target_pull - top), np.exp(source_pull - top)
        target_pull = top + np.log(kept + added)
        old, new = np.float32(kept / (kept + added)), np.float32(added / (kept + added))
        entropy = old * entropy - old * np.log(max(old, 1e-30)) - new * np.log(max(new, 1e-30))
        for d in range(len(query)):
            keys[target, d] = old * keys[target, d] + new * keys[source, d]
            values[target, d] = old * values[target, d] + new * values[source, d]
        for stat in (BIAS, AGE):
            stats[stat, target] = old * stats[stat, target] + new * stats[stat, source]
        for stat in (HEAT, COUNT):
            stats[stat, target] += stats[stat, source]
    stats[BIAS, target] += entropy


@inner
def _pull(query: Floats, keys: Floats, stats: Floats, slot: int) -> float:
    score = np.float32(0)
    for d in range(len(query)):
        score += query[d] * keys[slot, d]
    return np.float64(score + stats[BIAS, slot])


@inner
def _hold_at_cap(rule: FoldRule, layer: Layer, head: Head, position: int) -> None:
    key, phases = zeros(1, layer.width), zeros(2, len(layer.frequencies))
    for slot in range(bank_used(head, position)):
        excess = head.stats[AGE, slot] - np.float32(rule.age_cap)
        if excess > 0:
            for i, frequency in enumerate(layer.frequencies):
                phases[0, i], phases[1, i] = np.cos(excess * frequency), np.sin(excess * frequency)
            fetch(head.bank_keys, slot, key)
            turn(key[0], phases, layer.interleaved)
            put(head.bank_keys, slot, key[0])
            head.stats[AGE, slot] = rule.age_cap
            head.stats[BIAS, slot] -= excess / rule.age_cap
