"""A model that Ollama has pulled. Its folder is only read, and Ollama need not be running."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tieredkv.checked import parsed
from tieredkv.errors import InputError
from tieredkv.runtimes.gguf.modelfile import Modelfile, Parameters, Turn

SERVICE = Path("/usr/share/ollama/.ollama/models")  # of the account that Ollama's Linux installer makes

_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?", re.A
)
_PUBLIC = ("registry.ollama.ai", "ollama.com")  # one registry, by its old name and its new
_LAYER = "application/vnd.ollama.image."
_UNREADABLE = OSError, ValueError, LookupError, TypeError, AttributeError


def claims(name: str) -> bool:
    """No name for transformers has a tag. `owner/model` is always one of those, and `model` unless Ollama has it."""
    found = _NAME.fullmatch(name)
    return found is not None and (bool(found["tag"]) or (name.count("/") != 1 and has(name)))


def has(name: str) -> bool:
    return _manifest_of(name) is not None


def find(name: str) -> tuple[str, tuple[Path, ...], Modelfile]:
    """The name with its tag, which cannot be taken for one of transformers', the model's files, and its Modelfile."""
    if not (found := _manifest_of(name)):
        raise InputError(f"unknown model {name}: Ollama's folder has none that you can read: run `ollama pull {name}`")
    store, path = found
    try:
        manifest = _for_gguf(store, json.loads(path.read_bytes()))
        parts = tuple(_blob(store, layer) for layer in _layers(manifest, "model"))
        if _layers(manifest, "adapter"):
            raise InputError(f"the Ollama model {name} has a LoRA adapter, which would be left out: merge it in first")
        if not parts:
            raise InputError(
                f"the Ollama model {name} has no GGUF file here: it runs in the cloud, or on another engine"
            )
        for part in parts:
            part.stat()
        modelfile = _modelfile(store, manifest)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"the Ollama model {name} lacks its file {error.filename}: run `ollama pull {name}`") from None
    except _UNREADABLE as error:
        reason = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise InputError(f"cannot read the Ollama model {name} from {path}: {reason}") from None
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest", parts, modelfile


def _modelfile(store: Path, manifest: Any) -> Modelfile:
    def text(*kinds: str) -> str:
        """Of several layers of a kind, Ollama takes the last."""
        layers = _layers(manifest, *kinds)
        return _blob(store, layers[-1]).read_bytes().decode(errors="replace") if layers else ""

    renderer = ""
    if manifest.get("config", {}).get("digest"):
        with suppress(FileNotFoundError):
            renderer = json.loads(_blob(store, manifest["config"]).read_bytes()).get("renderer", "")
    return Modelfile(
        system=text("system"),
        turns=parsed(list[Turn], text("messages") or "[]"),
        parameters=parsed(Parameters, text("params") or "{}"),
        template=text("template", "prompt"),
        renderer=renderer,
        replaces_template=_replaces_template(manifest),
    )


def _replaces_template(manifest: Any, generations: int = 8) -> bool:
    """`ollama create` marks each layer that it inherits with the model that it is from. A new TEMPLATE has no mark."""
    try:
        weights, template = _layers(manifest, "model")[0], _layers(manifest, "template")[-1]
        if not generations or not (found := _manifest_of(weights.get("from", ""))):
            return False
        parent = _for_gguf(found[0], json.loads(found[1].read_bytes()))
        inherited = {layer["digest"] for layer in _layers(parent, "model", "template")}
    except _UNREADABLE:
        return False
    if template.get("from"):
        return template["digest"] in inherited and _replaces_template(parent, generations - 1)
    return weights["digest"] in inherited and template["digest"] not in inherited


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


def _for_gguf(store: Path, manifest: Any) -> Any:
    """A manifest may list one for each of Ollama's engines, in place or as a blob. Not all of them are pulled."""
    if "manifests" not in manifest:
        return manifest
    for engine in ("llamacpp", "ollama"):
        for child in (child for child in manifest["manifests"] if child.get("runner") == engine):
            with suppress(FileNotFoundError):
                return child if child.get("layers") else json.loads(_blob(store, child).read_bytes())
    return {"layers": []}


def _layers(manifest: Any, *kinds: str) -> list[Any]:
    return [layer for layer in manifest["layers"] or [] if layer["mediaType"].removeprefix(_LAYER) in kinds]


def _blob(store: Path, entry: Any) -> Path:
    if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", entry["digest"]):
        raise ValueError(entry["digest"])
    return store / "blobs" / entry["digest"].replace(":", "-")
