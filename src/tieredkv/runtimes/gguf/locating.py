"""The files of a GGUF model, from a path, an Ollama name or a name on the hub."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tieredkv.errors import InputError, TieredKVError, missing_extra
from tieredkv.folders import cache_folder
from tieredkv.runtimes import revisions
from tieredkv.runtimes.gguf import hub, ollama
from tieredkv.runtimes.gguf.modelfile import Modelfile

CONVERTED = "Q8_0"  # as a tag, it also names a repository that has only safetensors, which are then converted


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
    repository, tag = wanted
    may_convert = tag is not None and tag.upper() == CONVERTED
    if may_convert and _holds(_conversion_path(repository, revision).is_file):
        return _converted(repository, revision)
    try:
        recorded, first = hub.fetch(repository, tag, revision)
    except hub.NoGgufError:
        if may_convert:
            return _converted(repository, revision)
        raise
    return Located(recorded, _parts(first))


def gguf_name(name: str, revision: str | None = None) -> str:
    """The GGUF model that stands in for a transformers model on the hub: its publisher's, or else our conversion."""
    repository, revision = revisions.split(name, revision)
    # A revision of this repository says nothing of the publisher's other one.
    if not revision and not _holds(_conversion_path(repository, None).is_file):
        with suppress(InputError):
            return hub.fetch(f"{repository}-GGUF", CONVERTED)[0]
    return revisions.pinned(f"{repository}:{CONVERTED}", revisions.split(name)[1])


def _conversion_path(repository: str, commit: str | None) -> Path:
    return cache_folder() / "models" / repository / revisions.pinned(CONVERTED, commit) / "model.gguf"


def _converted(repository: str, revision: str | None) -> Located:
    if not _conversion_path(repository, revision).is_file():
        revision = _convert(repository, revision)
    return Located(revisions.pinned(f"{repository}:{CONVERTED}", revision), (_conversion_path(repository, revision),))


def _convert(repository: str, revision: str | None) -> str | None:
    """Returns the commit, if a `revision` was asked for. A model is refused before its weights are downloaded."""
    from tieredkv.runtimes.gguf import converter

    folder = hub.download_matching(repository, revision, ["*.json", "*.jinja"])
    path = _conversion_path(repository, commit := revision and folder.name)
    try:
        if not converter.can_convert(folder):
            raise missing_extra("transformers", f"{repository} is not a GGUF model, nor one that can be converted here")
        if not path.is_file():
            hub.download_matching(repository, folder.name, ["model*.safetensors"])
            path.parent.mkdir(parents=True, exist_ok=True)
            converter.convert(folder, path, repository.partition("/")[2])
    except TieredKVError:
        raise
    except OSError as error:
        reason = f"{error.strerror or error}; TIEREDKV_CACHE chooses another folder"
        raise InputError(f"cannot convert {repository} into {path.parent}: {reason}") from None
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"cannot convert {repository}: {type(error).__name__}: {error}") from None
    return commit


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
