"""Opening a GGUF model. A file is examined, and held to stock llama.cpp, the first time that it is seen."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tieredkv import calibrations
from tieredkv.atomic import replace_file
from tieredkv.checked import parsed
from tieredkv.errors import InputError, UnsupportedError
from tieredkv.memory.architecture import checked_length
from tieredkv.memory.formats import DTYPES
from tieredkv.runtimes.gguf import compat, library, metadata
from tieredkv.runtimes.gguf.locating import locate
from tieredkv.runtimes.gguf.model import Model
from tieredkv.runtimes.gguf.runtime import GgufRuntime
from tieredkv.runtimes.gguf.survey import Survey, Trial, surveyed
from tieredkv.runtimes.gguf.vocabulary import PROBE

DTYPE = "float16"  # as llama.cpp's own cache
MOST_ERROR = 0.15  # of a logit, against the spread of logits. Quantised activations alone cause some
_SURVEYORS = [
    Path(__file__).with_stem(name) for name in ("survey", "probe", "identity", "vocabulary", "compat", "recurrent")
]


def load_runtime(
    name: str, device: str | None, dtype: str | None, trained_length: int | None, revision: str | None = None
) -> GgufRuntime:
    if device not in (None, "cpu", "auto"):
        raise InputError(f"a GGUF model runs on the CPU, not on {device}")
    checked_length(trained_length)
    (name, parts, modelfile), threads = locate(name, revision), library.default_threads()
    kept = _kept_at(parts)
    known = _read(kept)
    survey = known or surveyed(parts, threads)
    values = metadata.read(parts[0]).values
    model = Model(parts, compat.overrides(values))
    values |= model.overrides
    runtime = GgufRuntime(name, model, values, survey, DTYPES[dtype or DTYPE], threads, modelfile)
    if not known:
        _require_agreement(runtime, survey.architecture, survey.trial)
        with suppress(OSError):  # it is then examined each time
            kept.parent.mkdir(parents=True, exist_ok=True)
            replace_file(kept, json.dumps(asdict(survey)).encode())
    runtime.trained_length = trained_length or runtime.trained_length
    return runtime


def error_of(runtime: GgufRuntime, trial: Trial) -> float:
    """How far the likeliest tokens' logits are from stock llama.cpp's, with a memory that is exact."""
    cache, (first, second) = runtime.new_cache("exact"), trial.pieces
    runtime.predict([(cache, first)], [])
    logits = runtime.predict([(cache, second)], range(len(second) - len(trial.logits), len(second)))
    errors = np.take_along_axis(logits, np.array(trial.likeliest), 1) - trial.logits
    # The median, since rounding can send a token to another expert.
    return float(np.quantile(errors.std(1, ddof=1), 0.5, method="lower")) / trial.spread


def _require_agreement(runtime: GgufRuntime, architecture: str, trial: Trial) -> None:
    if runtime.vocabulary.encode(PROBE).ids != trial.ids:
        raise UnsupportedError(f"the tokenizer of {runtime.name} is not supported: it differs from llama.cpp's")
    if not error_of(runtime, trial) <= MOST_ERROR:
        raise UnsupportedError(
            f"the architecture {architecture} is not supported: with the memory it differs from stock llama.cpp"
        )


def _kept_at(parts: Sequence[Path]) -> Path:
    """Any change to a file, to llama.cpp or to the way that files are examined gives another path."""
    try:
        files = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, parts)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    key = repr((files, library.BINDINGS)).encode() + b"".join(map(Path.read_bytes, _SURVEYORS))
    return calibrations.cache_folder() / "gguf" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"


def _read(path: Path) -> Survey | None:
    try:
        return parsed(Survey, path.read_bytes())
    except (OSError, ValueError):
        return None
