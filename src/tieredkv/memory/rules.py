"""How a full bank makes room and how a token is scored, as numbers, and the record that gives them to the kernels."""

from typing import Any, NamedTuple

import numpy as np

from tieredkv.memory.arena import ENTRY
from tieredkv.memory.layout import LayerShape, Layout

# docs/how-it-works.md explains each.
ATTENTION_DECAY = 0.5
COUNT_DECAY = 0.97
COUNT_WEIGHT = 0.3
PROBE_DECAY = 0.75
PROBE_SHRINK = 0.2
VALUE_FLOOR = 1e-3
CANDIDATES = 4  # for each token of a block
MOST_POOLS = 32
POOL_GAIN = 0.5  # of the bias that a merge would gain. With all of it, pools draw attention from kept tokens
TIE_BREAK = 1e-6
LEAST_ATTENTION = 1e-12


class WindowRule(NamedTuple):
    """A demoted token is forgotten."""


class FoldRule(NamedTuple):
    """The slots with the lowest scores leave, or where the layout has none, those with the least attention."""

    merges: bool  # into the survivor that they resemble most; else they are dropped
    age_cap: int
    first_cap: int  # the position at which the cap is first applied
    cap_period: int
    leaks: bool = True  # past the age cap. Otherwise a slot's mass leaks only until it is that of one token
    protected: int = 0  # a slot younger than this stays, whatever its score
    fade: float = 0.0  # the score that a slot loses with each block
    pools: int = 0  # unless it is 0, only so many survivors, those with the lowest scores, can be merged into


NOVELTY_MEMORY = 512  # tokens in the running means
NOVELTY_REACH = 2  # neighbours on each side that a key's angle is averaged over
NOVELTY_VALUE_WEIGHT = 0.5
DEVIATIONS = 4.0  # the most that one sign of novelty counts for
LEAST_SPREAD = 1e-3  # of the mean
LOWEST_SCORE, HIGHEST_SCORE = -16.0, 1.0  # of a scorer. No teacher gives more, so an odd token cannot stay for ever


NOVELTY_WEIGHT = 0.4  # beside a scorer, which alone keeps what is quoted and loses planted facts

# The papers' policies. A slot stores its log mass as it stood when the current epoch began.
EPOCH = 1024
DISTANCE_RATE = 0.05  # how much each token counts in the gate's running mean


class ClusterRule(NamedTuple):
    leak_rate: float  # log mass lost with each token
    log_floor: float
    beta: float
    gate: float
    nerode: int = 0
    tau: float = 0.0
    tv: float = 0.0
    sums_mass: bool = True


Rule = WindowRule | FoldRule | ClusterRule

_KINDS = (WindowRule, FoldRule, ClusterRule)
WINDOW, FOLD, CLUSTER = range(len(_KINDS))
_NUMBERS = {name: kind for rule in _KINDS for name, kind in rule.__annotations__.items()}
_OTHERS = ("group", "window", "max_age", "pairs", "interleaved", "kind", "journal")
# A head's entry in its arena's table, its layer's geometry and its rule. Every field has 8 bytes.
HEAD = np.dtype(
    ENTRY.descr
    + [(name, "i8") for name in _OTHERS]
    + [(name, "f8" if kind is float else "i8") for name, kind in _NUMBERS.items()]
)


def head_records(entries: np.ndarray, shape: LayerShape, layout: Layout, rule: Rule) -> np.ndarray:
    rotary, numbers = shape.rotary, {"beta": 1} | rule._asdict()
    geometry = shape.group, shape.window, layout.max_age(shape), len(rotary.frequencies), rotary.interleaved
    rest = *geometry, _KINDS.index(type(rule)), 0, *(numbers.get(name, 0) for name in _NUMBERS)
    return np.array([entry + rest for entry in entries.tolist()], HEAD)


def is_safe(rule: Any, layout: Layout) -> bool:
    """The kernels check no bounds, so a layout must hold all that its rule reaches for."""
    if type(rule) is FoldRule:
        needed = {"score"} if rule.pools else {"attention", "count"}
        can_merge = needed <= set(layout.stats) and layout.probes == 2 and 0 <= rule.pools <= MOST_POOLS
        return layout.bank > 0 and (can_merge if rule.merges else bool(layout.stats))
    if type(rule) is ClusterRule:
        fits = layout.registers > 0 and (layout.probes > 0 or not rule.nerode)
        return fits and layout.bank > 0 and layout.block == 1 and not (layout.quantised or layout.stats)
    return type(rule) is WindowRule and not (layout.bank or layout.reindex or layout.stats)
