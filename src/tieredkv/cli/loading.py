"""From the command's options to a model."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tieredkv import tuned
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.cli.policies import short_spec
from tieredkv.errors import UnsupportedError, has_transformers
from tieredkv.folders import cache_folder

if TYPE_CHECKING:
    from tieredkv.runtimes.base import Runtime


def load_runtime(
    name: str | None,
    device: str | None = None,
    dtype: str | None = None,
    trained_length: int | None = None,
    allow_bfloat16: bool = True,
    revision: str | None = None,
    gpu_layers: str = "auto",
) -> "Runtime":
    """Takes the options as given, None for a default. A CPU's default is bfloat16 where that is faster and allowed."""
    from tieredkv.runtimes import loading

    return loading.load_runtime(
        name or DEFAULT_MODEL, device, dtype, trained_length, allow_bfloat16, revision, gpu_layers
    )


def load_model(
    name: str | None,
    device: str | None = None,
    dtype: str | None = None,
    trained_length: int | None = None,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """A transformers model and its tokenizer, for `train`. A CPU's default is float32."""
    require_transformers(name)
    from tieredkv.runtimes.transformers import loading

    return loading.load_model(name or DEFAULT_MODEL, device, dtype, trained_length, revision=revision)


def require_transformers(name: str | None) -> None:
    from tieredkv.runtimes.gguf.locating import is_gguf

    if name and is_gguf(name):
        raise UnsupportedError(f"{name} is a GGUF model, and this needs the transformers model that it was made from")


def tuned_memory(model: str | None, revision: str | None = None) -> str | None:
    """The memory that a model was tuned with, if it was. An adapter on the hub is downloaded to find out."""
    from tieredkv.runtimes.gguf.locating import is_gguf
    from tieredkv.runtimes.revisions import is_path

    folder: str | Path | None = model
    if model and not is_path(model) and not is_gguf(model) and has_transformers():
        from tieredkv.runtimes.transformers.loading import folder_of

        folder = folder_of(model, revision)
    record = tuned.read(folder) if folder else None
    return record.memory if record else None


def chosen_memory(memory: str | None, model: str | None, revision: str | None = None) -> str:
    """The spec that `--memory` and `--model` come to, checked and in its short form."""
    from tieredkv.memory import spec

    return str(spec.parse(tuned_memory(model, revision) or spec.DEFAULT)) if memory is None else short_spec(memory)


def keep_compiled_code() -> None:
    """Call it before torch is imported. Its own choice of folder is a temporary one, which a restart empties."""
    folder = cache_folder() / "compiled"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))
