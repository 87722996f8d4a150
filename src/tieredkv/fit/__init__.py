"""Fitting a model's scorer, by which `adaptive` knows what to keep."""

from collections.abc import Sequence

from tieredkv import calibrations
from tieredkv.errors import InputError, UnsupportedError
from tieredkv.fit.corpus import passages
from tieredkv.fit.regression import regress
from tieredkv.fit.teacher import teach
from tieredkv.progress import progress_bar
from tieredkv.runtimes.base import Runtime


def fit_scorer(runtime: Runtime, texts: Sequence[str] = (), seed: int = 0) -> bytes:
    """Fit on `texts`, with the model's own writing for what they lack, and keep the result for later caches."""
    empty = runtime.new_cache("exact")
    if calibrations.inherited_scorer(empty.architecture.fingerprint) is not None:
        raise InputError(
            f"{runtime.name} takes its scorer from the model that it was made from: fit that, and then tune"
        )
    if len({shape.width for shape in empty.architecture.shapes}) > 1:
        raise UnsupportedError(f"no scorer can be fitted for {runtime.name}, whose layers have heads of several widths")
    calibrations.require_room_for_scorer(empty.architecture.checkpoint)
    with progress_bar() as bar:
        drawn = passages(runtime, empty.architecture, texts, seed, bar)
        lessons = [teach(runtime, empty, each) for each in bar.track(drawn, description="Watching the model quote")]
        scorer = regress(lessons, seed, bar).serialised()
    calibrations.keep_scorer(empty.architecture.checkpoint, scorer)
    # A fine-tune can have the norms of its base, whose files must keep the scorer that they have.
    if runtime.norms and not any(path.exists() for path in calibrations.scorer_paths(runtime.norms)):
        calibrations.keep_scorer(runtime.norms, scorer)
    return scorer
