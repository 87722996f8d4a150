import numpy as np
import pytest
from noise import FAILS, HOLDS, UNCLEAR, Check, interval, verdict


@pytest.mark.parametrize("size", [2, 3, 4, 8, 16, 32])
def test_the_interval_covers_the_true_mean_19_times_in_20(size):
    intervals = map(interval, np.random.default_rng(0).normal(size=(4000, size)))
    assert np.mean([abs(mean) <= half for mean, half in intervals]) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(
    ("samples", "claimed", "expected"),
    [
        ([0.50, 0.51, 0.52], {"low": 0.02}, HOLDS),
        ([-0.50, -0.51, -0.52], {"low": 0.02}, FAILS),
        ([0, 0, 0], {"low": 0.02}, FAILS),
        ([0.1, 0.5, 0.9], {"low": 0.02}, UNCLEAR),
        ([0, 0, 0], {"low": -0.01, "high": 0.01}, HOLDS),
        ([-1, 0, 1], {"low": -0.01, "high": 0.01}, UNCLEAR),
        (0, {"high": 0}, HOLDS),
        (1, {"high": 0}, FAILS),
        (np.nan, {"high": 0}, UNCLEAR),
    ],
)
def test_a_check_is_decided_only_by_its_whole_interval(samples, claimed, expected):
    assert Check("", samples, **claimed).verdict == expected


def test_a_finding_needs_all_its_checks():
    holds, fails, unclear = Check("", 1, low=0), Check("", -1, low=0), Check("", [-1, 1], low=0)
    assert verdict([holds, holds]) == HOLDS
    assert verdict([holds, unclear]) == UNCLEAR
    assert verdict([holds, unclear, fails]) == FAILS
