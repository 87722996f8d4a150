"""The files of a GGUF model, from a path, an Ollama name or a name on the hub."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tieredkv.errors import InputError
from tieredkv.runtimes import revisions
from tieredkv.runtimes.gguf import hub, ollama
from tieredkv.runtimes.gguf.modelfile import Modelfile


class Located(NamedTuple):
    name: str  # what a state file records: it gives the same model from any folder
    parts: tuple[Path, ...]  # in order. Ollama's are named by their hashes, so llama.cpp needs the whole list
    modelfile: Modelfile | None = None  # if it is Ollama's


def is_gguf(name: str) -> bool:
    """Whether `name` is for `locate` rather than for transformers. Opens no file and no connection."""
    if _holds(Path(name).is_dir):
        return False
    name, _ = revisions.split(name)
    return _is_path(name) or hub.parse(name) is not None or ollama.claims(name)


def locate(name: str, revision: str | None = None) -> Located:
    """Downloads a model on the hub, unless Ollama or the hub's cache has it. Ollama's have no revisions."""
    name, revision = revisions.split(name, revision)
    if _is_path(name):
        revisions.require_none(name, revision)
        parts = _parts(_followed(Path(name)))
        return Located(str(parts[0]), parts)
    wanted = hub.parse(name)
    if wanted is None or (not revision and ollama.claims(name) and ollama.has(name)):
        revisions.require_none(name, revision)
        return Located(*ollama.find(name))
    recorded, first = hub.fetch(*wanted, revision)
    return Located(recorded, _parts(first))


def _is_path(name: str) -> bool:
    return name.lower().endswith(".gguf") or _holds(Path(name).is_file)


def _followed(path: Path) -> Path:
    """Follows links only while the name stays of use: those of the hub's cache end in files named by their hashes."""
    if not _holds(path.is_file):
        raise InputError(f"cannot load the model {path}: there is no such file that you can read")
    while path.is_symlink() and len(hub.part_names(path.name)) == 1 and path.readlink().suffix.lower() == ".gguf":
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name


def _parts(path: Path) -> tuple[Path, ...]:
    parts = tuple(map(path.with_name, hub.part_names(path.name)))
    if missing := [part for part in parts if not _holds(part.is_file)]:
        others = f", as are {len(missing) - 1} more" if missing[2:] else ", as is one more" if missing[1:] else ""
        raise InputError(f"the model is split into {len(parts)} files, and {missing[0]} is missing{others}")
    return parts


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except OSError:  # a name too long, or a folder closed to this user
        return False
