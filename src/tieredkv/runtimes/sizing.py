"""A new memory for a model: its budget, and its heads sized by the model's scorer or else by its retrieval scores."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tieredkv import calibrations
from tieredkv.calibrations import Scores
from tieredkv.errors import StateError
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.cache import Cache
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies import auto
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.head_budgets import Calibration, HeadBudgets
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.policies.window import SINKS
from tieredkv.memory.snapshot import require_room
from tieredkv.runtimes import free_memory

Kind = TypeVar("Kind", bound=Cache)


def new_cache(
    kind: type[Kind],
    model: Architecture,
    policy: Policy,
    scores: Callable[[], Scores],
    scorer: bytes | None,
    weight_bytes: int,
    free_on_accelerators: Callable[[], int] | None = None,
) -> Kind:
    """A bad budget is refused before `scores` is called, which may calibrate.

    Without `free_on_accelerators` the cache goes in the host's memory.
    """
    shapes, pins = model.shapes, getattr(policy, "pins", 0)
    is_auto, free = False, None
    if auto.is_auto(policy):  # a spec's pins go on top, as those of `pin` do
        is_auto, free = True, (free_on_accelerators or free_memory.free_bytes)()
        policy = auto.resolve(replace(policy, pins=min(pins, SINKS)), shapes, weight_bytes, free)

    def made(budgets: HeadBudgets | None) -> Kind:
        cache = kind(model, Memory(policy, shapes, budgets, auto=is_auto))
        cache.free_bytes = free
        if pins > SINKS:
            cache.pin(pins)
        return cache

    even = made(None).memory
    if not free_on_accelerators:
        require_room(even)
    offered = Calibration(scores, scorer, calibrations.has_two_sizes(model.fingerprint))
    return made(policy.head_budgets(shapes, offered))


def kept_or_measured(model: Architecture, measure: Callable[[], Scores]) -> Scores:
    key = model.fingerprint, [shape.heads for shape in model.shapes]
    if scores := calibrations.find(*key):
        return scores
    scores = measure()
    if sys.stderr.isatty() and not scorer_of(model):
        print(calibrations.HINT, file=sys.stderr)
    if meanwhile := calibrations.find(*key):  # another process's, perhaps from the user's own text
        return meanwhile
    with suppress(StateError):
        calibrations.keep(model.fingerprint, scores)
    return scores


def scorer_of(model: Architecture) -> bytes | None:
    """The one that it inherited, or the user's own for this checkpoint, or ours; or else one of the same norms."""
    inherited = calibrations.inherited_scorer(model.fingerprint)
    if inherited is not None:
        return inherited or None
    paths = calibrations.scorer_paths(model.checkpoint, model.norms)
    return next(filter(None, (read_scorer(model, path) for path in paths)), None)


def read_scorer(model: Architecture, path: Path) -> bytes | None:
    try:
        opened(data := path.read_bytes(), sum(shape.heads for shape in model.shapes), model.shapes[0].width)
    except OSError:
        return None
    except ValueError as error:
        warnings.warn(f"{path} is not used: {error}", stacklevel=1)
        return None
    return data
