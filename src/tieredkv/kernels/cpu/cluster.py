"""K-Means Memory and Tiered Memory, held to policies/kmeans.py and tiered.py."""

import numpy as np

from tieredkv.kernels.cpu.ageing import turn_by_ages
from tieredkv.kernels.cpu.algebra import add_product, padded, squared_distance
from tieredkv.kernels.cpu.head import (
    AGE,
    BIAS,
    BIRTHS,
    DEATHS,
    MERGES,
    NERODE_MERGES,
    REFUSALS,
    Head,
    Layer,
    bank_used,
    exact_slot,
    free,
    occupied,
    open_head,
    rule_numbers,
)
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.journal import note_slot, note_token
from tieredkv.kernels.cpu.scratch import Floats, Integers, empty, integers, zeros
from tieredkv.kernels.cpu.storage import fetch, put
from tieredkv.kernels.rules import DISTANCE_RATE, EPOCH, ClusterRule


def after_span(layer: Layer, description: Integers, position: int, queries: Floats) -> int:
    head = open_head(description, layer.width)
    leak_rate, log_floor, beta, gate, nerode, tau, tv, sums_mass = rule_numbers(description)
    rule = ClusterRule(leak_rate, log_floor, beta, gate, int(nerode), tau, tv, bool(sums_mass))
    if rule.nerode:
        for g in range(layer.group):
            for d in range(layer.width):
                head.probes[(position * layer.group + g) % len(head.probes), d] = queries[g, d]

    position += 1
    leaked, used = rule.leak_rate * (position % EPOCH), bank_used(head, position)
    for slot in range(used):
        if position % EPOCH == 0:
            head.stats[BIAS, slot] -= np.float32(rule.leak_rate * EPOCH)
        if occupied(head, slot) and head.stats[BIAS, slot] < np.float32(rule.log_floor + leaked):
            free(head, slot)
            head.events[DEATHS] += 1
            note_slot(description, head, position, slot, slot, 0.0)
    if used:
        keys = empty(layer.scratch, used, layer.width)
        fetch(head.bank_keys, 0, keys)
        slot, share = _insert(rule, layer, head, keys, exact_slot(head, position - head.ring - 1), leaked)
        note_token(description, head, position, slot, share)
        if rule.nerode and position % rule.nerode == 0:
            fetch(head.bank_keys, 0, keys)
            _nerode(rule, layer, head, keys, description, position)
    return 1


@inner
def _insert(rule: ClusterRule, layer: Layer, head: Head, keys: Floats, source: int, leaked: float) -> tuple[int, float]:
    """Returns the slot that took the token, and the token's share of it."""
    token = zeros(layer.scratch, 2, keys.shape[1])
    fetch(head.keys, source, token[:1])
    fetch(head.values, source, token[1:])
    nearest, vacancy, least = -1, -1, np.float32(np.inf)
    for slot in range(len(keys)):
        if occupied(head, slot):
            gap = squared_distance(keys[slot], token[0])
            if gap < least or nearest < 0:
                nearest, least = slot, gap
        elif vacancy < 0:
            vacancy = slot
    distance, mean = np.sqrt(least), head.registers[0]
    born = vacancy >= 0 and (nearest < 0 or rule.gate == 0 or distance > rule.gate * mean)
    head.events[BIRTHS if born else MERGES] += 1
    head.events[REFUSALS] += vacancy >= 0 and not born
    if nearest >= 0:
        head.registers[0] = mean + DISTANCE_RATE * (distance - mean) if mean > 0 else distance
    slot = vacancy if born else nearest
    return slot, _blend(layer, head, slot, token, leaked, np.float64(head.ring + 1))


@inner
def _blend(layer: Layer, head: Head, slot: int, pair: Floats, log_mass: float, age: float) -> float:
    """Merge a key and a value, `pair` [2, width], into `slot` by mass. Returns their share."""
    top = max(head.stats[BIAS, slot], log_mass)
    kept, added = np.exp(head.stats[BIAS, slot] - top), np.exp(log_mass - top)
    old, new = np.float32(kept / (kept + added)), np.float32(added / (kept + added))
    vector = zeros(layer.scratch, 1, pair.shape[1])
    for part, stored in enumerate((head.bank_keys, head.bank_values)):
        fetch(stored, slot, vector)
        for d in range(pair.shape[1]):
            vector[0, d] = old * vector[0, d] + new * pair[part, d]
        put(stored, slot, vector[0])
    head.stats[AGE, slot] = old * head.stats[AGE, slot] + new * age
    head.stats[BIAS, slot] = top + np.log(kept + added)
    return np.float64(new)


@inner
def _nerode(rule: ClusterRule, layer: Layer, head: Head, keys: Floats, description: Integers, position: int) -> None:
    slots, width = keys.shape
    if len(layer.age_phases):
        turn_by_ages(layer, keys, head.stats[AGE], 0, 1)
    columns = padded(len(head.probes))
    across, profiles = zeros(layer.scratch, width, columns), zeros(layer.scratch, slots, columns)
    values = empty(layer.scratch, slots, width)
    for probe in range(len(head.probes)):
        for d in range(width):
            across[d, probe] = head.probes[probe, d]
    add_product(profiles, keys, width, 1, across)
    fetch(head.bank_values, 0, values)

    first, value_limit = integers(layer.scratch, slots), rule.tv * rule.tv * width
    for slot in range(slots):
        first[slot] = slot
        for other in range(slot if occupied(head, slot) else 0):
            same_values = occupied(head, other) and squared_distance(values[slot], values[other]) <= value_limit
            if same_values and _agree(profiles[slot], profiles[other], rule.tau):
                first[slot] = other
                break

    pair = zeros(layer.scratch, 2, width)
    for target in range(slots):
        heaviest = head.stats[BIAS, target]
        for slot in range(target + 1, slots if first[target] == target else 0):
            if first[slot] == target:
                fetch(head.bank_keys, slot, pair[:1])
                fetch(head.bank_values, slot, pair[1:])
                heaviest = max(heaviest, head.stats[BIAS, slot])
                log_mass, age = np.float64(head.stats[BIAS, slot]), np.float64(head.stats[AGE, slot])
                note_slot(description, head, position, target, slot, _blend(layer, head, target, pair, log_mass, age))
                free(head, slot)
                note_slot(description, head, position, slot, slot, 0.0)
                head.events[NERODE_MERGES] += 1
        if not rule.sums_mass and head.stats[BIAS, target] > heaviest:
            head.stats[BIAS, target] = heaviest
            note_slot(description, head, position, target, target, 0.0)


@inner
def _agree(left: Floats, right: Floats, tolerance: float) -> bool:
    differing = 0
    for i in range(len(left)):
        differing += not abs(left[i] - right[i]) <= tolerance
    return differing == 0
