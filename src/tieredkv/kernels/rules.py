"""The numbers of each built-in policy, in the form that kernels take them."""

from typing import NamedTuple

# The adaptive policy; docs/how-it-works.md explains each.
HEAT_DECAY = 0.5
COUNT_DECAY = 0.97
COUNT_WEIGHT = 0.3
PROBE_DECAY = 0.75
PROBE_SHRINK = 0.2
VALUE_FLOOR = 1e-3
CANDIDATES = 128
TIE_BREAK = 1e-6
LEAST_HEAT = 1e-12


class WindowRule(NamedTuple):
    """A demoted token is forgotten."""

    unused: int = 0  # Numba cannot take an empty named tuple


class FoldRule(NamedTuple):
    merges: bool  # else the coldest slots are dropped
    age_cap: int
    first_turn: int
    turn_period: int
