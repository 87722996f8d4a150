"""Compares a model under the memory with stock llama.cpp. On a GPU that is done in another process, which may crash."""

import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tieredkv.checked import parsed
from tieredkv.errors import InputError, TieredKVError
from tieredkv.memory.formats import DTYPES
from tieredkv.runtimes.gguf import compat, library, metadata, offload
from tieredkv.runtimes.gguf.model import Model
from tieredkv.runtimes.gguf.runtime import GgufRuntime
from tieredkv.runtimes.gguf.survey import Survey, Trial, run_in_child
from tieredkv.runtimes.gguf.vocabulary import tokenizer_of

MOST_ERROR = 0.15  # of a logit, against the spread of logits. Quantised activations alone cause some


def error_of(runtime: GgufRuntime, trial: Trial, singly: bool = False) -> float:
    """How far the likeliest tokens' logits are from stock llama.cpp's, with a memory that is exact.

    `singly` decodes the last tokens one at a time, for which a GPU has other kernels.
    """
    cache, (first, second) = runtime.new_cache("exact"), trial.pieces
    start = len(second) - len(trial.logits)
    runtime.predict([(cache, first)], [])
    if singly:
        logits = np.concatenate([runtime.step([(cache, [token])]) for token in second])[start:]
    else:
        logits = runtime.predict([(cache, second)], range(start, len(second)))
    errors = np.take_along_axis(logits, np.array(trial.likeliest), 1) - trial.logits
    # The median, since rounding can send a token to another expert.
    return float(np.quantile(errors.std(1, ddof=1), 0.5, method="lower")) / trial.spread


def try_on_gpu(parts: Sequence[Path], survey: Survey, layers: int) -> None:
    """Raises InputError, with the reason, unless the model gives the survey's logits with so many layers offloaded."""
    done, last = run_in_child(__name__, [layers, *parts], json.dumps(asdict(survey)).encode())
    if done.returncode < 0:
        raise InputError(f"llama.cpp crashed ({signal.strsignal(-done.returncode)}){last and ' after: '}{last}")
    if done.returncode:
        raise InputError(last or f"llama.cpp stopped with the code {done.returncode}")


def _try(parts: Sequence[Path], survey: Survey, layers: int) -> None:
    values = metadata.read(parts[0]).values
    model = Model(parts, compat.overrides(values), offload=offload.Offload(offload.gpus(), layers))
    values |= model.overrides
    threads = library.default_threads()
    runtime = GgufRuntime("", model, tokenizer_of(values), values, survey, DTYPES["float16"], threads, None)
    if not all(error_of(runtime, survey.trial, singly) <= MOST_ERROR for singly in (False, True)):
        raise InputError("its predictions differ from stock llama.cpp's on the CPU")


if __name__ == "__main__":
    try:
        _try([*map(Path, sys.argv[2:])], parsed(Survey, sys.stdin.buffer.read()), int(sys.argv[1]))
    except TieredKVError as failure:
        sys.exit(str(failure))
