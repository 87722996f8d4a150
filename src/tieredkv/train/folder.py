"""The output folder. While a run lasts it holds one checkpoint, and afterwards the result."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tieredkv import tuned
from tieredkv.atomic import DRAFT, replace_file
from tieredkv.errors import StateError

CHECKPOINT = "checkpoint.safetensors"
_METADATA = "tieredkv-checkpoint-1"  # a later format takes another name


@dataclass
class Checkpoint:
    run: dict[str, Any]  # all that decides the result
    calibration: list[list[float]] | None = None
    before: dict[str, float] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)


def check(folder: Path) -> None:
    """Refuses a folder that is neither empty nor that of an unfinished run."""
    with _explained(folder):
        names = _names(folder)
    if names and CHECKPOINT not in names:
        raise _holds(folder, "the result of a finished run" if tuned.FILE in names else min(names))


def resume(folder: Path, run: dict[str, Any]) -> Checkpoint:
    """The checkpoint of this very run, or a new one."""
    check(folder)
    path = folder / CHECKPOINT
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            return Checkpoint(run)
        try:
            with safe_open(path, "pt") as file:
                found = Checkpoint(**json.loads(file.metadata()[_METADATA]))
            found.tensors = safetensors.torch.load(path.read_bytes())
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise _holds(folder, f"a {CHECKPOINT} that is damaged, or not from this version of tune") from None
    if changed := [name.replace("_", " ") for name in run if found.run.get(name) != run[name]]:
        raise _holds(folder, f"an unfinished run that differs in its {' and '.join(changed)}")
    # Only after its last step can a run have written more.
    if len(found.losses) < run["steps"] and (others := _names(folder) - {CHECKPOINT}):
        raise _holds(folder, f"{min(others)} beside its checkpoint")
    return found


def save(folder: Path, checkpoint: Checkpoint) -> None:
    described = json.dumps({name: value for name, value in vars(checkpoint).items() if name != "tensors"})
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    with _explained(folder):
        replace_file(folder / CHECKPOINT, safetensors.torch.save(tensors, {_METADATA: described}))


def publish(folder: Path, write: Callable[[Path], None]) -> None:
    """Move in the files that `write` makes, each whole. The checkpoint goes last, so a kill loses nothing."""
    with _explained(folder):
        draft = folder / f".result{DRAFT}"
        shutil.rmtree(draft, ignore_errors=True)
        for left_by_a_kill in folder.glob(f".*{DRAFT}"):
            left_by_a_kill.unlink()
        draft.mkdir()
        write(draft)
        for path in sorted(path for path in draft.rglob("*") if path.is_file()):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            target = folder / path.relative_to(draft)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        shutil.rmtree(draft)
        (folder / CHECKPOINT).unlink()


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.endswith(DRAFT)} if folder.exists() else set()


def _holds(folder: Path, what: str) -> StateError:
    return StateError(f"{folder} holds {what}, and nothing was overwritten: name a new or empty folder")


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(f"cannot use {folder} as the output folder: {error.strerror or error}") from error
