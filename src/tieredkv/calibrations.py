"""Each model's calibration, kept in the user's cache folder: a retrieval score for each KV head, and its scorer."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from tieredkv.atomic import replace_file
from tieredkv.errors import StateError
from tieredkv.folders import cache_folder

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("scorers")  # each is named MODEL.NORMS.CHECKPOINT.safetensors
HINT = "`tieredkv calibrate --fit --model NAME` fits a scorer on more text, which takes minutes."
Scores = list[list[float]]

_unwritten: dict[Path, Scores] = {}  # what this process could not save, so that it measures only once
_unwritten_scorers: dict[Path, bytes] = {}
_two_sizes: set[str] = set()
_tuned_with_scores: set[str] = set()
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
    if scores:
        _tuned_with_scores.add(fingerprint)
    if scores and two_sizes:
        _two_sizes.add(fingerprint)


def was_tuned_with_scores(fingerprint: str) -> bool:
    return fingerprint in _tuned_with_scores


def has_two_sizes(fingerprint: str) -> bool:
    return fingerprint in _two_sizes


def scorer_path(checkpoint: str) -> Path:
    return cache_folder() / "scorers" / f"{checkpoint}.v{FORMAT_VERSION}.safetensors"


def first_scorer_path(checkpoint: str) -> Path:
    """Of the scorer from a model's first calibration, which any other outranks."""
    return scorer_path(f"{checkpoint}.first")


def scorer_paths(*digests: str) -> list[Path]:
    """For each digest of a checkpoint or of its norms: the user's own, and then ours."""
    return [path for each in filter(None, digests) for path in (scorer_path(each), *SHIPPED.glob(f"*.{each}.*"))]


def require_room_for_scorer(checkpoint: str) -> None:
    """So that minutes of fitting are not lost."""
    with _writing(folder := scorer_path(checkpoint).parent):
        TemporaryFile(dir=folder).close()


def keep_scorer(checkpoint: str, scorer: bytes) -> None:
    _write(scorer_path(checkpoint), scorer)


def keep_first_scorer(checkpoint: str, scorer: bytes) -> None:
    _unwritten_scorers[path := first_scorer_path(checkpoint)] = scorer
    _write(path, scorer)
    _unwritten_scorers.pop(path, None)


def scorer_at(path: Path) -> bytes:
    return _unwritten_scorers.get(path) or path.read_bytes()


def inherit_scorer(fingerprint: str, scorer: bytes | None) -> None:
    """Hold a model that was made from another to this scorer, in this process. With none it gets a first one."""
    _lent_scorers[fingerprint] = scorer or b""


def inherited_scorer(fingerprint: str) -> bytes | None:
    """Empty if the model that it was made from has none."""
    return _lent_scorers.get(fingerprint)


def _write(path: Path, data: bytes) -> None:
    with _writing(path.parent):
        replace_file(path, data)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        reason = f"{error.strerror}; set TIEREDKV_CACHE to another folder"
        raise StateError(f"cannot keep the calibration in {folder}: {reason}") from error


def _finite(scores: Scores) -> bool:
    return all(math.isfinite(score) for row in scores for score in row)
