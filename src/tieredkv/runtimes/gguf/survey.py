"""A file's first opening, in a process of its own: llama.cpp aborts on much that a damaged file can hold."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tieredkv.checked import parsed
from tieredkv.errors import InputError, TieredKVError, UnsupportedError
from tieredkv.runtimes.gguf import compat, identity, metadata, translation
from tieredkv.runtimes.gguf.library import F32, api
from tieredkv.runtimes.gguf.model import LEAST_BATCH, Model
from tieredkv.runtimes.gguf.probe import Layer, Probe
from tieredkv.runtimes.gguf.recurrent import StateFormat
from tieredkv.runtimes.gguf.refusals import logged_errors
from tieredkv.runtimes.gguf.vocabulary import PROBE

PREDICTED, LIKELIEST = 8, 32  # the last tokens of the trial text, and the logits that are kept of each
_ERRORS = {kind.__name__: kind for kind in (InputError, UnsupportedError)}
_SHORT_LENGTH = "rope.scaling.original_context_length"


@dataclass(frozen=True)
class Trial:
    """What stock llama.cpp makes of a text."""

    ids: list[int]  # of PROBE
    pieces: list[list[int]]  # its opening, in two steps, so that the second needs the memory and the positions
    likeliest: list[list[int]]  # [PREDICTED, LIKELIEST]
    logits: list[list[float]]
    spread: float  # the standard deviation of all the logits of a prediction


@dataclass(frozen=True)
class ShortRope:
    """LongRoPE's rotation for short texts. The layers are described with that for long ones."""

    length: int
    ratios: list[float]  # of each frequency to the long one


@dataclass(frozen=True)
class Survey:
    architecture: str
    layers: tuple[Layer, ...]
    trained_length: int
    end_tokens: list[int]
    weights: str  # digests: see identity.py
    source: str
    trial: Trial
    recurrent: StateFormat | None = None
    short_rope: ShortRope | None = None
    copy: str = ""  # the file that llama.cpp loads in place of the user's: see translation.py


def surveyed(parts: Sequence[Path], threads: int) -> Survey:
    """A copy is made in this process, which can show its progress, and is not kept if it is refused."""
    if survey := _survey_in_child(parts, threads):
        return survey
    copy = translation.copy_of(parts[0])
    try:
        survey = _survey_in_child([copy], threads)
    except TieredKVError as refusal:
        copy.unlink(missing_ok=True)
        raise type(refusal)(str(refusal).replace(str(copy), str(parts[0]))) from None
    assert survey, "a copy is in the hub's form"
    return replace(survey, copy=str(copy))


def run_in_child(
    module: str, arguments: Sequence[object], given: bytes = b""
) -> tuple["subprocess.CompletedProcess[bytes]", str]:
    """Runs one of our modules in a process that llama.cpp may abort. Also returns the last line of its errors."""
    # -P: a file in the working folder must not stand in for a module.
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    environment = os.environ | {"GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(command, input=given, capture_output=True, env=environment, check=False)
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return done, re.sub(r"^\S+:\d+: ", "", last)  # an assertion begins with its place in llama.cpp's source


def _survey_in_child(parts: Sequence[Path], threads: int) -> Survey | None:
    done, last = run_in_child(__name__, [threads, *parts])
    if not done.returncode:
        return parsed(Survey, done.stdout) if done.stdout else None
    kind, _, message = last.partition(": ")
    if kind in _ERRORS:
        raise _ERRORS[kind](message)
    if -done.returncode == getattr(signal, "SIGKILL", None):
        raise InputError(
            f"opening {parts[0]} was killed, most likely because this machine has too little memory for it"
        )
    if done.returncode == 1:  # an exception in Python
        raise InputError(f"{parts[0]} could not be examined: {last}")
    cause = last or signal.strsignal(abs(done.returncode))
    raise InputError(f"{parts[0]} is damaged, or not a model that llama.cpp can run: it stopped with {cause}")


def _survey(parts: Sequence[Path], threads: int) -> Survey | None:
    """None for a file that llama.cpp can load only from a copy."""
    headers = [metadata.read(part) for part in parts]
    compat.require_text_model(headers[0].values)
    if len(parts) == 1 and translation.needs_copy(headers[0]):
        return None
    overrides, name = compat.overrides(headers[0].values), str(headers[0].values.get("general.architecture"))
    values = headers[0].values | overrides
    if short_rope := _short_rope(parts, headers, values.get(f"{name}.{_SHORT_LENGTH}")):
        overrides[f"{name}.{_SHORT_LENGTH}"] = 1  # so llama.cpp takes the long factors
    model = _load(parts, headers, overrides)
    try:
        probe = Probe(model, threads)
        layers = probe.layers()
        recurrent = StateFormat.of(probe.context) if model.is_hybrid else None
    except UnsupportedError as error:
        raise UnsupportedError(f"the architecture {name} is not supported: {error}") from None

    ids = model.tokenise(PROBE)
    pieces = [ids[:LEAST_BATCH], ids[LEAST_BATCH:][: 2 * PREDICTED]]
    probe.context.clear()
    probe.context.decode(pieces[0], [])
    logits = probe.context.decode(pieces[1], range(PREDICTED, 2 * PREDICTED))
    if not np.isfinite(logits).all():
        raise InputError(f"{parts[0]} is damaged: its predictions are not finite")
    likeliest = np.argsort(-logits)[:, :LIKELIEST]
    kept = np.take_along_axis(logits, likeliest, 1).tolist()
    trial = Trial(ids, pieces, likeliest.tolist(), kept, float(logits.std(1).mean()))

    trained = max(layer.longest for layer in layers) or api.llama_model_n_ctx_train(model.handle)
    if values.get(f"{name}.attention.temperature_scale"):  # past this length it scales queries by their position
        trained = min(trained, values.get(f"{name}.rope.scaling.original_context_length", trained))
    listed = np.ravel(values.get("tokenizer.ggml.eos_token_ids", [])).tolist()  # Ollama's key, unknown to llama.cpp
    ends = [token for token in range(model.vocab_size) if token in listed or api.llama_vocab_is_eog(model.vocab, token)]
    digests = identity.of_weights(parts, headers), identity.of_source(parts, headers)
    return Survey(name, layers, trained, ends, *digests, trial, recurrent, short_rope)


def _short_rope(parts: Sequence[Path], headers: Sequence[metadata.Header], length: Any) -> ShortRope | None:
    factors = {
        weight.name: data.view(np.float32)
        for weight, data in metadata.weights(parts, headers)
        if weight.name.startswith("rope_factors_") and weight.type == F32
    }
    if not (isinstance(length, int) and len(factors) == 2):
        return None
    return ShortRope(length, (factors["rope_factors_long.weight"] / factors["rope_factors_short.weight"]).tolist())


def _load(parts: Sequence[Path], headers: Sequence[metadata.Header], overrides: dict[str, Any]) -> Model:
    """As `Model`, with llama.cpp's own reason for a failure."""
    with logged_errors() as errors:
        try:
            return Model(parts, overrides, check_weights=True)
        except InputError as error:
            reason = errors[0].partition(": ")[2].strip() if errors else "it gives no reason"
            weights = [weight.name for header in headers for weight in header.weights]
            raise InputError(f"{error}: {compat.explained(headers[0].values, weights, reason)}") from None


if __name__ == "__main__":
    try:
        if found := _survey([*map(Path, sys.argv[2:])], int(sys.argv[1])):
            json.dump(asdict(found), sys.stdout)
    except TieredKVError as refusal:
        sys.exit(f"{type(refusal).__name__}: {' '.join(str(refusal).split())}")
