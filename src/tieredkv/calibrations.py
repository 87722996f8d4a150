"""Each model's calibration, kept in the user's cache folder: a retrieval score for each KV head, and its scorer."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tieredkv.atomic import replace_file
from tieredkv.errors import StateError
from tieredkv.folders import cache_folder

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("scorers")  # each is named MODEL.CHECKPOINT.safetensors
HINT = "This model has no scorer. `tieredkv calibrate --fit --model NAME` fits one, and it then recalls more."
Scores = list[list[float]]

_unwritten: dict[Path, Scores] = {}  # what this process could not save, so that it measures only once
_two_sizes: set[str] = set()
_lent_scorers: dict[str, bytes] = {}


def path_of(fingerprint: str) -> Path:
    """The version is in the name, so that releases which share a folder leave each other's files alone."""
    return cache_folder() / "calibrations" / f"{fingerprint}.v{FORMAT_VERSION}.json"


def find(fingerprint: str, heads: list[int]) -> Scores | None:
    """None if there is no whole calibration for a model with this many `heads` in each layer."""
    path = path_of(fingerprint)
    try:
        scores = _unwritten.get(path) or json.loads(path.read_bytes())["scores"]
        whole = list(map(len, scores)) == heads and _finite(scores)
    except (OSError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None
    return scores if whole else None


def keep(fingerprint: str, scores: Scores) -> None:
    if not _finite(scores):
        raise StateError("the model's attention was not finite, so it cannot be calibrated; try a wider dtype")
    _unwritten[path := path_of(fingerprint)] = scores
    _write(path, json.dumps({"scores": scores}).encode())
    _unwritten.pop(path, None)


def inherit(fingerprint: str, scores: Scores | None, two_sizes: bool = False) -> None:
    """Give a tuned model the calibration that it was tuned with, in this process, unless it has its own."""
    if scores and not path_of(fingerprint).exists():
        _unwritten[path_of(fingerprint)] = scores
    if scores and two_sizes:
        _two_sizes.add(fingerprint)


def has_two_sizes(fingerprint: str) -> bool:
    return fingerprint in _two_sizes


def scorer_path(checkpoint: str) -> Path:
    return cache_folder() / "scorers" / f"{checkpoint}.v{FORMAT_VERSION}.safetensors"


def scorers(checkpoint: str) -> Iterator[bytes]:
    """The user's own, then the one that the model was tuned with, then ours."""
    with suppress(OSError):
        yield scorer_path(checkpoint).read_bytes()
    if checkpoint in _lent_scorers:
        yield _lent_scorers[checkpoint]
    yield from (path.read_bytes() for path in SHIPPED.glob(f"*.{checkpoint}.safetensors"))


def keep_scorer(checkpoint: str, scorer: bytes) -> None:
    _write(scorer_path(checkpoint), scorer)


def inherit_scorer(checkpoint: str, path: Path) -> None:
    with suppress(OSError):
        _lent_scorers[checkpoint] = path.read_bytes()


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, data)
    except OSError as error:
        reason = f"{error.strerror}; set TIEREDKV_CACHE to another folder"
        raise StateError(f"cannot keep the calibration in {path.parent}: {reason}") from error


def _finite(scores: Scores) -> bool:
    return all(math.isfinite(score) for row in scores for score in row)
