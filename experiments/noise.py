"""The one rule by which every claim is judged."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

HOLDS, FAILS, UNCLEAR = "holds", "does not hold", "cannot be told at this noise"

# Student's t for a two-sided 95% interval, by degrees of freedom. Between entries the wider interval is taken.
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 10: 2.228, 15: 2.131, 30: 2.042}


def interval(samples: ArrayLike) -> tuple[float, float]:
    """The mean and the half-width of its 95% interval. A single number, such as a count, is taken as it is."""
    values = np.atleast_1d(np.asarray(samples, dtype=float))
    if len(values) == 1:
        return values.item(), 0.0
    t = T_95[max(freedom for freedom in T_95 if freedom < len(values))]
    return float(values.mean()), float(t * values.std(ddof=1) / math.sqrt(len(values)))


def show(samples: ArrayLike, style: str = ".3f") -> str:
    mean, half = interval(samples)
    if np.ndim(samples):
        return f"{mean:{style}} ± {half:{style}}"
    if isinstance(samples, int):
        return f"{samples:,}"
    return "undefined" if math.isnan(mean) else f"{mean:.3g}"


@dataclass
class Check:
    """The claim that the mean of `samples`, one for each passage or seed, lies from `low` to `high`."""

    what: str
    samples: ArrayLike
    low: float = -math.inf
    high: float = math.inf

    @property
    def verdict(self) -> str:
        mean, half = interval(self.samples)
        if self.low <= mean - half and mean + half <= self.high:
            return HOLDS
        return FAILS if mean + half < self.low or mean - half > self.high else UNCLEAR

    @property
    def claim(self) -> str:
        if self.low == -math.inf:
            return f"≤ {self.high:.3g}"
        return f"≥ {self.low:.3g}" if self.high == math.inf else f"{self.low:.3g} to {self.high:.3g}"


def verdict(checks: list[Check]) -> str:
    """A finding holds if all its checks do, and does not if any one fails."""
    verdicts = {check.verdict for check in checks}
    return FAILS if FAILS in verdicts else UNCLEAR if UNCLEAR in verdicts else HOLDS
