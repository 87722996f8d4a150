"""The numbers of each built-in policy, in the form that kernels take them."""

from typing import NamedTuple

# The adaptive policy; docs/how-it-works.md explains each.
HEAT_DECAY = 0.5
COUNT_DECAY = 0.97
COUNT_WEIGHT = 0.3
PROBE_DECAY = 0.75
PROBE_SHRINK = 0.2
VALUE_FLOOR = 1e-3
CANDIDATES = 4  # for each token of a block
TIE_BREAK = 1e-6
LEAST_HEAT = 1e-12

# Its retrieval heads. Novelty is counted in standard deviations.
NOVELTY_MEMORY = 512  # tokens in the running means
NOVELTY_REACH = 2  # neighbours on each side that a key's angle is averaged over
VALUE_NOVELTY = 0.5
MOST_NOVELTY = 4.0
LEAST_SPREAD = 1e-3  # of the mean
NOVELTY_LIFE = 8  # a slot loses 1 while this many times the bank's capacity is read
PROTECTED_SHARE = 1 / 8


class WindowRule(NamedTuple):
    """A demoted token is forgotten."""


class FoldRule(NamedTuple):
    merges: bool  # else the coldest slots are dropped
    age_cap: int
    first_turn: int
    turn_period: int
    retains: bool = False  # heat is novelty, and nothing leaks
    protected: int = 0
    fade: float = 0.0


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
