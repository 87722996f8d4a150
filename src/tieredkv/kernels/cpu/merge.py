"""Which slots merge and what they become, held to `select` and `pool` in torch/fold.py."""

import numpy as np

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.algebra import add_product, padded, smallest
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.job import AGE, ATTENTION, BIAS, COUNT, SCORE
from tieredkv.kernels.cpu.lanes import LANES, where_less
from tieredkv.kernels.cpu.workspace import Floats, Integers, Workspace, empty, integers, zeros
from tieredkv.memory import rules


@inner
def weigh(workspace: Workspace, stats: Floats) -> Floats:
    all_attention, all_count, weight = np.float32(0), np.float32(0), zeros(workspace, 1, stats.shape[1])[0]
    for slot in range(len(weight)):
        all_attention += stats[ATTENTION, slot] + np.float32(rules.LEAST_ATTENTION)
        all_count += stats[COUNT, slot]
    for slot in range(len(weight)):
        share = (stats[ATTENTION, slot] + rules.LEAST_ATTENTION) / all_attention
        weight[slot] = (share + rules.COUNT_WEIGHT * stats[COUNT, slot] / all_count) * (1 + rules.TIE_BREAK * slot)
    return weight


@inner
def pair_up(
    workspace: Workspace,
    probes: Floats,
    keys: Floats,
    values: Floats,
    weight: Floats,
    candidates: Integers,
    gone: Integers,
    surplus: int,
) -> tuple[Integers, Integers]:
    """The `surplus` candidates that are cheapest to lose, marked in `gone`, and the survivor that each joins."""
    slots, width = keys.shape
    seen, mean_square = empty(workspace, slots, width), np.float32(0)
    centre, stretch, share = zeros(workspace, 1, width)[0], empty(workspace, 1, width)[0], np.float32(1 / slots)
    for d in range(width):
        mean_square += probes[1, d] / np.float32(width)
    for d in range(width):
        stretch[d] = np.sqrt((1 - rules.PROBE_SHRINK) * probes[1, d] + rules.PROBE_SHRINK * mean_square)
    for slot in range(slots):
        for d in range(width):
            centre[d] += keys[slot, d] * share
    for slot in range(slots):
        for d in range(width):
            seen[slot, d] = (keys[slot, d] - centre[d]) * stretch[d]
    cost, _ = _gaps(workspace, seen, candidates)
    value_gap, mean_value = _gaps(workspace, values, candidates)

    columns = cost.shape[1]
    light, cheapest = zeros(workspace, 1, columns)[0], zeros(workspace, 1, columns)[0]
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

    chosen = smallest(workspace, cheapest[: len(candidates)], surplus)
    sources, targets = integers(workspace, surplus), integers(workspace, surplus)
    for i, column in enumerate(chosen):
        sources[i] = candidates[column]
        gone[sources[i]] = True
    first, nearest = 0, empty(workspace, 1, columns)[0]
    while gone[first]:
        first += 1
    for j in range(0, columns, LANES):
        target, least = lanes.fill(first), lanes.load(cost, first * columns + j)
        for slot in range(first + 1, slots):
            if not gone[slot]:
                merge = lanes.load(cost, slot * columns + j)
                target, least = where_less(merge, least, slot, target), where_less(merge, least, merge, least)
        lanes.store(nearest, j, target)
    for i, column in enumerate(chosen):
        targets[i] = min(int(nearest[column]), slots - 1)  # past 2**24 slots the float is rounded
    return sources, targets


@inner
def _gaps(workspace: Workspace, vectors: Floats, candidates: Integers) -> tuple[Floats, float]:
    """Squared distances [slots, padded candidates], and the mean squared length."""
    slots, width = vectors.shape
    columns = padded(len(candidates))
    lengths, mean_length = zeros(workspace, 1, slots)[0], 0.0
    for slot in range(slots):
        length = np.float32(0)
        for d in range(width):
            length += vectors[slot, d] * vectors[slot, d]
        lengths[slot] = length
        mean_length += length / slots
    across, gaps = zeros(workspace, width, columns), zeros(workspace, slots, columns)
    their_lengths = zeros(workspace, 1, columns)[0]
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
def pool(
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
        entropy = old * entropy - old * np.log(old + 1e-30) - new * np.log(new + 1e-30)
        for d in range(len(query)):
            keys[target, d] = old * keys[target, d] + new * keys[source, d]
            values[target, d] = old * values[target, d] + new * values[source, d]
        for stat in (BIAS, AGE):
            stats[stat, target] = old * stats[stat, target] + new * stats[stat, source]
        for stat in (ATTENTION, COUNT):
            stats[stat, target] += stats[stat, source]
        stats[SCORE, target] = max(stats[SCORE, target], stats[SCORE, source])
    stats[BIAS, target] += entropy


@inner
def _pull(query: Floats, keys: Floats, stats: Floats, slot: int) -> float:
    logit = np.float32(0)
    for d in range(len(query)):
        logit += query[d] * keys[slot, d]
    return np.float64(logit + stats[BIAS, slot])
