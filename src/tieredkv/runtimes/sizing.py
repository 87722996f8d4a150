"""A new memory for a model, with its heads sized by the model's scorer, or else by its retrieval scores."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tieredkv import calibrations
from tieredkv.calibrations import Scores
from tieredkv.engine.architecture import Architecture
from tieredkv.engine.cache import Cache
from tieredkv.engine.memory import Memory
from tieredkv.errors import StateError
from tieredkv.policies.base import Policy
from tieredkv.policies.head_budgets import Calibration
from tieredkv.policies.pinning import SINKS
from tieredkv.policies.scorer import opened

Kind = TypeVar("Kind", bound=Cache)


def new_cache(
    kind: type[Kind], model: Architecture, policy: Policy, scores: Callable[[], Scores], scorer: bytes | None
) -> Kind:
    offered = Calibration(scores, scorer, calibrations.has_two_sizes(model.fingerprint))
    cache = kind(model, Memory(policy, model.shapes, policy.head_budgets(model.shapes, offered)))
    if (pins := getattr(policy, "pins", 0)) > SINKS:
        cache.pin(pins)
    return cache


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
