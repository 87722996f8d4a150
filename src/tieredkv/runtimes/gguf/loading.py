"""Opening a GGUF model. A file is examined, and held to stock llama.cpp, the first time that it is seen."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tieredkv import calibrations
from tieredkv.atomic import replace_file
from tieredkv.checked import parsed
from tieredkv.errors import InputError, OffloadWarning, UnsupportedError
from tieredkv.memory.architecture import checked_length
from tieredkv.memory.formats import DTYPES
from tieredkv.runtimes.gguf import compat, library, metadata, offload
from tieredkv.runtimes.gguf.locating import locate
from tieredkv.runtimes.gguf.metadata import Header
from tieredkv.runtimes.gguf.model import Model
from tieredkv.runtimes.gguf.runtime import GgufRuntime
from tieredkv.runtimes.gguf.survey import Survey, Trial, surveyed
from tieredkv.runtimes.gguf.trial import MOST_ERROR, error_of, try_on_gpu
from tieredkv.runtimes.gguf.vocabulary import PROBE, tokenizer_of

DTYPE = "float16"  # as llama.cpp's own cache
_SURVEYORS = [
    Path(__file__).with_stem(name)
    for name in ("survey", "probe", "identity", "vocabulary", "compat", "recurrent", "translation", "trial")
]


def load_runtime(
    name: str,
    device: str | None,
    dtype: str | None,
    trained_length: int | None,
    revision: str | None = None,
    gpu_layers: int | None = None,
) -> GgufRuntime:
    """`gpu_layers` is by default as many as fit, or none if `device` is the CPU."""
    if device not in (None, "cpu", "auto"):
        raise InputError(f"a GGUF model takes --gpu-layers for a GPU, not the device {device}")
    if device == "cpu" and gpu_layers:
        raise InputError("--gpu-layers cannot go with the device cpu")
    checked_length(trained_length)
    (name, parts, modelfile), threads = locate(name, revision), library.default_threads()
    kept = _kept_at(parts)
    known = _read(kept)
    survey = known or surveyed(parts, threads)
    parts = (Path(survey.copy),) if survey.copy else parts
    headers = [metadata.read(part) for part in parts]
    overrides = compat.overrides(headers[0].values)
    model = None if device == "cpu" or gpu_layers == 0 else _on_gpu(parts, headers, overrides, survey, gpu_layers)
    values = headers[0].values | overrides
    with ThreadPoolExecutor(1) as pool:  # the two take about as long, and llama.cpp needs no GIL
        loading = pool.submit(lambda: model or Model(parts, overrides))
        vocabulary = tokenizer_of(values)
    dtype_of_memory = DTYPES[dtype or DTYPE]
    runtime = GgufRuntime(name, loading.result(), vocabulary, values, survey, dtype_of_memory, threads, modelfile)
    if not known:
        _require_agreement(runtime, survey.architecture, survey.trial)
        _keep(kept, asdict(survey))
    runtime.trained_length = trained_length or runtime.trained_length
    return runtime


def _on_gpu(
    parts: Sequence[Path], headers: Sequence[Header], overrides: dict[str, Any], survey: Survey, layers: int | None
) -> Model | None:
    """The model with so many layers offloaded, by default as many as fit. Warns and gives None if that fails."""
    gpus = offload.gpus()
    try:
        if not gpus:
            if layers is None:
                return None
            raise InputError("this build of llama.cpp finds no GPU")
        sizes = offload.layer_bytes(headers)
        layers = min(layers or offload.layers_that_fit(sizes, [*map(offload.free_bytes, gpus)]), len(sizes))
        if not layers:
            raise InputError("the GPU has too little free memory for a layer")
        chosen = offload.Offload(gpus, layers)
        if not (passed := _kept_at(parts, str(chosen), layers)).exists():
            try_on_gpu(parts, survey, layers)
            _keep(passed, {"gpus": str(chosen), "layers": layers})
        return Model(parts, overrides, offload=chosen)
    except InputError as error:
        where = f" in place of {offload.Offload(gpus)}" if gpus else ""
        warnings.warn(f"the weights run on the CPU{where}: {error}", OffloadWarning, stacklevel=1)
        return None


def _require_agreement(runtime: GgufRuntime, architecture: str, trial: Trial) -> None:
    if runtime.vocabulary.encode(PROBE).ids != trial.ids:
        raise UnsupportedError(f"the tokenizer of {runtime.name} is not supported: it differs from llama.cpp's")
    if not error_of(runtime, trial) <= MOST_ERROR:
        raise UnsupportedError(
            f"the architecture {architecture} is not supported: with the memory it differs from stock llama.cpp"
        )


def _kept_at(parts: Sequence[Path], *circumstances: object) -> Path:
    """Any change to a file, to llama.cpp or to the way that files are examined gives another path."""
    try:
        files = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, parts)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    key = repr((files, library.BUILD, circumstances)).encode() + b"".join(map(Path.read_bytes, _SURVEYORS))
    return calibrations.cache_folder() / "gguf" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"


def _read(path: Path) -> Survey | None:
    try:
        survey = parsed(Survey, path.read_bytes())
    except (OSError, ValueError):
        return None
    return None if survey.copy and not Path(survey.copy).is_file() else survey


def _keep(path: Path, record: dict[str, Any]) -> None:
    with suppress(OSError):  # the file is then examined each time
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps(record).encode())
