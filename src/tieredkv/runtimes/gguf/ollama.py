"""A model that Ollama has pulled. Its folder is only read, and Ollama need not be running."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tieredkv.errors import InputError

SERVICE = Path("/usr/share/ollama/.ollama/models")  # of the account that Ollama's Linux installer makes

_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?", re.A
)
_PUBLIC = ("registry.ollama.ai", "ollama.com")  # one registry, by its old name and its new
_LAYER = "application/vnd.ollama.image."


def claims(name: str) -> bool:
    """No name for transformers has a tag. `owner/model` is always one of those, and `model` unless Ollama has it."""
    found = _NAME.fullmatch(name)
    return found is not None and (bool(found["tag"]) or (name.count("/") != 1 and has(name)))


def has(name: str) -> bool:
    return _manifest_of(name) is not None


def blobs(name: str) -> tuple[str, tuple[Path, ...]]:
    """The name with its tag, which cannot be taken for one of transformers', and the model's files."""
    if not (found := _manifest_of(name)):
        raise InputError(f"unknown model {name}: Ollama's folder has none that you can read: run `ollama pull {name}`")
    store, path = found
    try:
        layers = _layers(store, json.loads(path.read_bytes()))
        parts = tuple(_blob(store, layer) for layer in layers if layer["mediaType"] == f"{_LAYER}model")
        is_adapted = any(layer["mediaType"] == f"{_LAYER}adapter" for layer in layers)
        missing = [part for part in parts if not part.is_file()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise InputError(f"cannot read the Ollama model {name} from {path}: {reason}") from None
    if is_adapted:
        raise InputError(f"the Ollama model {name} has a LoRA adapter, which would be left out: merge it in first")
    if not parts:
        raise InputError(f"the Ollama model {name} has no GGUF file here: it runs in the cloud, or on another engine")
    if missing:
        raise InputError(f"the Ollama model {name} lacks its file {missing[0]}: run `ollama pull {name}`")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest", parts


def _manifest_of(name: str) -> tuple[Path, Path] | None:
    """The first of Ollama's folders that has the model, and the manifest in it."""
    if not (found := _NAME.fullmatch(name)):
        return None
    host = (found["host"] or _PUBLIC[0]).lower()
    hosts = _PUBLIC if host in _PUBLIC else (host,)
    trees = [("manifests-v2", hosts[-1].replace(":", "%3A")), *(("manifests", each) for each in hosts)]
    rest = found["namespace"] or "library", found["model"], found["tag"] or "latest"
    for folder in filter(None, (os.getenv("OLLAMA_MODELS"), "~/.ollama/models", str(SERVICE))):
        for tree in trees:
            with suppress(OSError, RuntimeError):  # not there, closed to this user, or a user with no home
                store = Path(folder).expanduser().absolute()
                if (path := _in_any_case(store, *tree, *rest)).is_file():
                    return store, path
    return None


def _in_any_case(folder: Path, *names: str) -> Path:
    for name in names:
        alike = (path for path in folder.iterdir() if path.name.lower() == name.lower())
        folder = folder / name if (folder / name).exists() else next(alike, folder / name)
    return folder


def _layers(store: Path, manifest: Any) -> list[Any]:
    """A manifest may list one for each of Ollama's engines, in place or as a blob. Not all of them are pulled."""
    if "manifests" not in manifest:
        return manifest["layers"] or []
    for engine in ("llamacpp", "ollama"):
        for child in (child for child in manifest["manifests"] if child.get("runner") == engine):
            with suppress(FileNotFoundError):
                return child.get("layers") or json.loads(_blob(store, child).read_bytes())["layers"]
    return []


def _blob(store: Path, entry: Any) -> Path:
    if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", entry["digest"]):
        raise ValueError(entry["digest"])
    return store / "blobs" / entry["digest"].replace(":", "-")
