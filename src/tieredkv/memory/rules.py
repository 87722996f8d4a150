"""How a full bank makes room, and how the default policy scores a token, as numbers."""

from typing import Any, NamedTuple

# docs/how-it-works.md explains each.
ATTENTION_DECAY = 0.5
COUNT_DECAY = 0.97
COUNT_WEIGHT = 0.3
PROBE_DECAY = 0.75
PROBE_SHRINK = 0.2
VALUE_FLOOR = 1e-3
CANDIDATES = 4  # for each token of a block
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
    leaks: bool = True
    protected: int = 0  # a slot younger than this stays, whatever its score
    fade: float = 0.0  # the score that a slot loses with each block


NOVELTY_MEMORY = 512  # tokens in the running means
NOVELTY_REACH = 2  # neighbours on each side that a key's angle is averaged over
NOVELTY_VALUE_WEIGHT = 0.5
DEVIATIONS = 4.0  # the most that one sign of novelty counts for
LEAST_SPREAD = 1e-3  # of the mean
LOWEST_SCORE, HIGHEST_SCORE = -16.0, 1.0  # of a scorer. No teacher gives more, so an odd token cannot stay for ever


class ScoreRule(NamedTuple):
    """One head's score: its novelty, and what its scorer predicts if it has one. See memory/policies/scorer.py."""

    novelty_weight: float
    weights: Any = None  # NumPy arrays
    biases: Any = None
    gains: Any = None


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
