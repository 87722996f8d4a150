"""Each model's calibration, kept in the user's cache folder: a retrieval score for each KV head of each layer."""

import json
import math
from pathlib import Path

from tieredkv.atomic import replace_file
from tieredkv.errors import StateError
from tieredkv.folders import cache_folder

FORMAT_VERSION = 1
Scores = list[list[float]]

_unwritten: dict[Path, Scores] = {}  # what this process could not save, so that it measures only once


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
    path = path_of(fingerprint)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps({"scores": scores}).encode())
    except OSError as error:
        _unwritten[path] = scores
        reason = f"{error.strerror}; set TIEREDKV_CACHE to another folder"
        raise StateError(f"cannot keep the calibration in {path.parent}: {reason}") from error
    _unwritten.pop(path, None)


def inherit(fingerprint: str, scores: Scores | None) -> None:
    """Give a tuned model the calibration that it was tuned with, in this process, unless it has its own."""
    if scores and not path_of(fingerprint).exists():
        _unwritten[path_of(fingerprint)] = scores


def _finite(scores: Scores) -> bool:
    return all(math.isfinite(score) for row in scores for score in row)
