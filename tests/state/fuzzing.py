"""Property tests draw the same examples in every run. TIEREDKV_FUZZ=N draws N times as many, and new ones."""

import os

from hypothesis import HealthCheck, settings


def fuzzed(examples):
    times = int(os.environ.get("TIEREDKV_FUZZ", 0))
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=examples * (times or 1), derandomize=not times, **options)
