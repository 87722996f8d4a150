"""The two ways to a scorer: the short fit of a model's first calibration, and the full one of `calibrate --fit`."""

from collections.abc import Sequence
from copy import copy

from rich.progress import Progress
from tokenizers import Tokenizer

from tieredkv import calibrations
from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.fit import corpus
from tieredkv.fit.regression import regress
from tieredkv.fit.teacher import Read, teach
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.scorer import opened
from tieredkv.progress import progress_bar
from tieredkv.vocabulary import without_limits


def first_scorer(
    read: Read, model: Architecture, vocabulary: Tokenizer, vocab_size: int, texts: Sequence[str], bar: Progress
) -> bytes:
    """Reads at most `corpus.FIRST_TOKENS` tokens: of `texts`, and of built-in text for what they lack.

    The scorer is linear, since so few tokens cannot fit a hidden layer. Raises UnsupportedError if this model or its
    tokenizer can give none.
    """
    lessons = teach(read, model, corpus.first_passages(model, without_limits(vocabulary), vocab_size, texts), bar)
    try:
        scorer = regress(lessons, 0, bar, hidden=0).serialised()
        opened(scorer, len(lessons[0].targets), model.shapes[0].width)
    except (StateError, ValueError) as error:  # its numbers are not finite
        raise UnsupportedError(f"the first calibration of {model.name or 'the model'} failed: {error}") from None
    return scorer


def fit_scorer(runtime: corpus.Writer, texts: Sequence[str] = (), seed: int = 0) -> bytes:
    """Fit on `texts`, with the model's own writing for what they lack, and keep the result for later caches."""
    cache = runtime.new_cache("exact")
    model = cache.architecture
    if calibrations.is_made_from_another(model.fingerprint):
        raise InputError(
            f"{runtime.name} takes its scorer from the model that it was made from: fit that, and then tune"
        )
    if reason := model.why_no_scorer:
        raise UnsupportedError(f"no scorer can be fitted for {runtime.name}: {reason}")
    calibrations.require_room_for_scorer(model.checkpoint)

    def read(memory: Memory, ids: list[int]) -> None:
        cache.memory = memory
        runtime.step([(cache, ids)], logits=False)

    writer = copy(runtime)
    writer.vocabulary = without_limits(runtime.vocabulary)
    with progress_bar() as bar:
        drawn = corpus.passages(writer, model, texts, seed, bar)
        scorer = regress(teach(read, model, drawn, bar), seed, bar).serialised()
    calibrations.keep_scorer(model.checkpoint, scorer)
    # A fine-tune can have the norms of its base, whose files must keep the scorer that they have.
    if runtime.norms and not any(path.exists() for path in calibrations.scorer_paths(runtime.norms)):
        calibrations.keep_scorer(runtime.norms, scorer)
    return scorer
