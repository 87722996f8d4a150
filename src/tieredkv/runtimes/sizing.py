"""A new memory for a model: its budget, and its heads' sizes, for which the model may have to be calibrated."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import Tokenizer

from tieredkv import calibrations
from tieredkv.calibrations import Scores
from tieredkv.errors import StateError, UnsupportedError
from tieredkv.memory import provisional
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.cache import Cache
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies import auto
from tieredkv.memory.policies.head_budgets import Calibration, HeadBudgets
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.policies.window import SINKS
from tieredkv.memory.snapshot import require_room
from tieredkv.progress import progress_bar
from tieredkv.runtimes import free_memory

Kind = TypeVar("Kind", bound=Cache)
NOTE = "\nCalibrating the memory for this model. It is done once."  # it may come in the middle of an answer's line


@dataclass(frozen=True)
class Calibrator:
    """Finds a model's calibration, or makes it: a scorer if the model can have one, and otherwise retrieval scores."""

    model: Architecture
    read: Callable[[Memory, list[int]], None]  # takes ids through the model and into the memory
    vocabulary: Callable[[], Tokenizer | None]  # it may have to be loaded
    vocab_size: int
    measure: Callable[[], Scores]
    given_scores: Scores | None = None  # in place of those that are kept

    @property
    def can_fit(self) -> bool:
        return not (self.model.why_no_scorer or calibrations.inheritance_of(self.model.fingerprint).scores)

    def is_done(self) -> bool:
        """Whether `calibration` is sure to read no tokens."""
        return bool(scorer_of(self.model) or (not self.can_fit and self._known_scores()))

    def calibration(self, wants_scorer: bool = True) -> Calibration:
        scorer = scorer_of(self.model)
        if wants_scorer and not scorer:
            with suppress(StateError, UnsupportedError):  # a scorer that cannot be written still serves this process
                self.fit_first_scorer()
            scorer = scorer_of(self.model)
        return Calibration(self._scores, scorer, calibrations.inheritance_of(self.model.fingerprint).has_two_sizes)

    def calibrate(self, cache: Cache) -> None:
        """Gives a provisional cache the model's own head budgets."""
        provisional.calibrate(cache, self.calibration())

    def fit_first_scorer(self, texts: Sequence[str] = ()) -> Path | None:
        """Returns where it is kept, or None if the model can have none."""
        if not self.can_fit or (vocabulary := self.vocabulary()) is None:
            return None
        from tieredkv.fit.scorers import first_scorer  # slow to import, and needed once

        bar = progress_bar()
        if not bar.disable:
            bar.console.print(NOTE)
        with bar:
            scorer = first_scorer(self.read, self.model, vocabulary, self.vocab_size, texts, bar)
        calibrations.keep_first_scorer(self.model.checkpoint, scorer)
        return calibrations.first_scorer_path(self.model.checkpoint)

    def _known_scores(self) -> Scores | None:
        heads = [shape.heads for shape in self.model.shapes]
        return self.given_scores or calibrations.find(self.model.fingerprint, heads)

    def _scores(self) -> Scores:
        if scores := self._known_scores():
            return scores
        scores = self.measure()
        if meanwhile := self._known_scores():  # another process's, perhaps from the user's own text
            return meanwhile
        with suppress(StateError):
            calibrations.keep(self.model.fingerprint, scores)
        return scores


def new_cache(
    kind: type[Kind],
    calibrator: Calibrator,
    policy: Any,
    weight_bytes: int,
    free_on_accelerators: Callable[[], int] | None = None,
    may_wait: bool = True,
) -> Kind:
    """A bad budget is refused before the model is calibrated. Under `budget=auto` the calibration `may_wait`.

    Without `free_on_accelerators` the cache goes in the host's memory.
    """
    model = calibrator.model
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
    wants_scorer = bool(even.budgets) and getattr(policy, "heads", None) == "calibrated"
    if is_auto and wants_scorer and may_wait and not calibrator.is_done():
        return made(provisional.provisional_budgets(policy, shapes))
    return made(policy.head_budgets(shapes, calibrator.calibration(wants_scorer)))


def scorer_of(model: Architecture) -> bytes | None:
    """The one that it inherited, or else one that was fitted in full, or else that of its first calibration."""
    inherited = calibrations.inheritance_of(model.fingerprint)
    if inherited.scores:
        return inherited.scorer
    return full_scorer_of(model) or read_scorer(model, calibrations.first_scorer_path(model.checkpoint))


def full_scorer_of(model: Architecture) -> bytes | None:
    """One that outranks that of a first calibration."""
    kept = (read_scorer(model, path) for path in calibrations.scorer_paths(model.checkpoint, model.norms))
    return calibrations.inheritance_of(model.fingerprint).scorer or next(filter(None, kept), None)


def read_scorer(model: Architecture, path: Path) -> bytes | None:
    try:
        opened(data := calibrations.read(path), sum(shape.heads for shape in model.shapes), model.shapes[0].width)
    except OSError:
        return None
    except ValueError as error:
        warnings.warn(f"{path} is not used: {error}", stacklevel=1)
        return None
    return data
