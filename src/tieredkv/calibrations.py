"""Each model's calibration, kept in the user's cache folder: a retrieval score for each KV head, and its scorer."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from tieredkv.atomic import replace_file
from tieredkv.errors import StateError
from tieredkv.folders import cache_folder

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("scorers")  # each is named MODEL.NORMS.CHECKPOINT.safetensors
HINT = "`tieredkv calibrate --fit --model NAME` fits a scorer on more text, which takes minutes."
Scores = list[list[float]]


class Inheritance(NamedTuple):
    """What an adapter or a tuned model takes from the model that it was made from."""

    scorer: bytes | None = None  # with neither this nor scores, it gets a first calibration of its own
    scores: Scores | None = None  # that it was tuned with, in place of any scorer
    has_two_sizes: bool = False  # it was tuned under `heads=retrieval`, when that was the default


_inheritances: dict[str, Inheritance] = {}  # by fingerprint
_unwritten: dict[Path, bytes] = {}  # the files that this process could not write, so that it calibrates only once


def path_of(fingerprint: str) -> Path:
    """The version is in the name, so that releases which share a folder leave each other's files alone."""
    return cache_folder() / "calibrations" / f"{fingerprint}.v{FORMAT_VERSION}.json"


def find(fingerprint: str, heads: list[int]) -> Scores | None:
    """Its own, or else those it inherited. None unless they are whole, for this many `heads` in each layer."""
    try:
        scores = _kept_scores(fingerprint)
        return scores if scores and list(map(len, scores)) == heads and _finite(scores) else None
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def keep(fingerprint: str, scores: Scores) -> None:
    if not _finite(scores):
        raise StateError("the model's attention was not finite, so it cannot be calibrated; try a wider dtype")
    _write(path_of(fingerprint), json.dumps({"scores": scores}).encode())


def inherit(fingerprint: str, inheritance: Inheritance) -> None:
    """It holds for as long as this process runs."""
    _inheritances[fingerprint] = inheritance


def inheritance_of(fingerprint: str) -> Inheritance:
    return _inheritances.get(fingerprint, Inheritance())


def is_made_from_another(fingerprint: str) -> bool:
    return fingerprint in _inheritances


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
    _write(first_scorer_path(checkpoint), scorer)


def read(path: Path) -> bytes:
    return _unwritten.get(path) or path.read_bytes()


def _kept_scores(fingerprint: str) -> Scores | None:
    try:
        return json.loads(read(path_of(fingerprint)))["scores"]
    except OSError:
        return inheritance_of(fingerprint).scores


def _write(path: Path, data: bytes) -> None:
    """If it raises StateError, this process can still `read` the data."""
    _unwritten[path] = data
    with _writing(path.parent):
        replace_file(path, data)
    _unwritten.pop(path, None)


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
