"""A new memory for a model: its budget, and its heads' sizes, for which the model may have to be calibrated."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import Tokenizer

from tieredkv import calibrations
from tieredkv.calibrations import Scores
from tieredkv.errors import CalibrationWarning, StateError, UnsupportedError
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

# By fingerprint: the retrieval scores of each model whose fit failed, so that this process does not try it again.
_after_failure: dict[str, Scores] = {}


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
        is_tuned_with_scores = bool(calibrations.inheritance_of(self.model.fingerprint).scores)
        return not (self.model.why_no_scorer or is_tuned_with_scores or self.model.fingerprint in _after_failure)

    def has_full_scorer(self) -> bool:
        """Whether it has one that outranks that of a first calibration."""
        return bool(_full_scorer_of(self.model))

    def is_done(self) -> bool:
        """Whether `calibration` is sure to read no tokens."""
        return bool(scorer_of(self.model) or (not self.can_fit and self._known_scores()))

    def calibration(self, wants_scorer: bool = True) -> Calibration:
        scorer = scorer_of(self.model) or (self._first_scorer() if wants_scorer else None)
        return Calibration(self._scores, scorer, calibrations.inheritance_of(self.model.fingerprint).has_two_sizes)

    def calibrate(self, cache: Cache) -> None:
        """Gives a provisional cache the model's own head budgets."""
        cache.memory.require_whole()
        provisional.calibrate(cache, self.calibration())

    def fit_first_scorer(self, texts: Sequence[str] = ()) -> Path | None:
        """Replaces any earlier one. Returns where it is kept, or None if the model can have none."""
        if not self.can_fit or (vocabulary := self.vocabulary()) is None:
            return None
        calibrations.keep_first_scorer(self.model.checkpoint, self._fit(vocabulary, texts))
        return calibrations.first_scorer_path(self.model.checkpoint)

    def _first_scorer(self) -> bytes | None:
        """Of built-in text alone. A model for which none can be fitted goes on by its retrieval scores."""
        if not self.can_fit or (vocabulary := self.vocabulary()) is None:
            return None
        try:
            scorer = self._fit(vocabulary)
        except UnsupportedError as error:
            _after_failure[self.model.fingerprint] = self._scores()
            _warn(str(error))
            return None
        if meanwhile := scorer_of(self.model):  # another process's, perhaps from the user's own text
            return meanwhile
        with _warning_if_not_kept():
            calibrations.keep_first_scorer(self.model.checkpoint, scorer)
        return scorer

    def _fit(self, vocabulary: Tokenizer, texts: Sequence[str] = ()) -> bytes:
        from tieredkv.fit.scorers import first_scorer  # slow to import, and needed once

        bar = progress_bar()
        if not bar.disable:
            bar.console.print(NOTE)
        with bar:
            return first_scorer(self.read, self.model, vocabulary, self.vocab_size, texts, bar)

    def _known_scores(self) -> Scores | None:
        fingerprint, heads = self.model.fingerprint, [shape.heads for shape in self.model.shapes]
        return self.given_scores or calibrations.find(fingerprint, heads) or _after_failure.get(fingerprint)

    def _scores(self) -> Scores:
        if scores := self._known_scores():
            return scores
        scores = self.measure()
        if meanwhile := self._known_scores():
            return meanwhile
        with _warning_if_not_kept():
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
    return _full_scorer_of(model) or read_scorer(model, calibrations.first_scorer_path(model.checkpoint))


def _full_scorer_of(model: Architecture) -> bytes | None:
    kept = (read_scorer(model, path) for path in calibrations.scorer_paths(model.checkpoint, model.norms))
    return calibrations.inheritance_of(model.fingerprint).scorer or next(filter(None, kept), None)


def read_scorer(model: Architecture, path: Path) -> bytes | None:
    try:
        opened(data := calibrations.read(path), sum(shape.heads for shape in model.shapes), model.shapes[0].width)
    except OSError:
        return None
    except ValueError as error:
        _warn(f"{path} is not used: {error}")
        return None
    return data


@contextmanager
def _warning_if_not_kept() -> Iterator[None]:
    """The calibration still serves this process, but every other will have to repeat it."""
    try:
        yield
    except StateError as error:
        _warn(str(error))


def _warn(message: str) -> None:
    warnings.warn(message, CalibrationWarning, stacklevel=1)
