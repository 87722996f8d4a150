"""From a model's name to the runtime that runs it. Only that runtime is imported."""

from typing import TYPE_CHECKING

from tieredkv.errors import InputError, has_transformers, missing_extra
from tieredkv.runtimes import revisions
from tieredkv.runtimes.gguf import hub
from tieredkv.runtimes.gguf.locating import CONVERTED, gguf_name, is_gguf

if TYPE_CHECKING:
    from tieredkv.runtimes.base import Runtime


def load_runtime(
    name: str,
    device: str | None = None,
    dtype: str | None = None,
    trained_length: int | None = None,
    allow_bfloat16: bool = True,
    revision: str | None = None,
    gpu_layers: int | str = "auto",
) -> "Runtime":
    """None stands for a default. In transformers a CPU's default is bfloat16 where that is faster and allowed.

    Where transformers is not installed, a name on the hub stands for that model in GGUF.
    """
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise InputError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    if gpu_layers != "auto" and not str(gpu_layers).isdecimal():
        raise InputError(f"--gpu-layers must be auto or a number from 0 up, not {gpu_layers!r}")
    layers = None if gpu_layers == "auto" else int(gpu_layers)
    if not is_gguf(name) and not has_transformers():
        is_on_hub = not revisions.is_path(name) and hub.parse(f"{revisions.split(name)[0]}:{CONVERTED}")
        if not is_on_hub:
            raise missing_extra(
                "transformers", f"{name} is no GGUF model that can be found, and any other needs transformers"
            )
        if device not in (None, "cpu", "auto"):
            raise missing_extra("transformers", f"the device {device} needs transformers")
        name = gguf_name(name, revision)
    if is_gguf(name):
        from tieredkv.runtimes.gguf import loading as gguf

        return gguf.load_runtime(name, device, dtype, trained_length, revision, layers)
    if layers is not None:
        raise InputError(f"--gpu-layers is for a GGUF model, and {name} runs in transformers: give --device")
    from tieredkv.runtimes.transformers import loading as hf

    return hf.load_runtime(name, device, dtype, trained_length, allow_bfloat16, revision)


def resumed_name(recorded: str, given: str | None) -> str:
    """The model with which a state goes on. Naming its repository again changes neither its commit nor its runtime."""
    name = _with_origin(given, recorded) if given else recorded
    if not is_gguf(name) and not is_gguf(recorded) and not has_transformers():
        raise missing_extra("transformers", "this state was saved by transformers, which is not installed")
    return name


def _with_origin(given: str, recorded: str) -> str:
    (name, commit), (other, own) = revisions.split(recorded), revisions.split(given)
    if revisions.is_path(other):
        return given
    repository = (hub.parse(name) or [name])[0]
    if hub.parse(name) and not hub.parse(other) and repository in (other, f"{other}-GGUF"):  # it stood in for `other`
        return revisions.pinned(name, own or commit)
    return revisions.pinned(other, own or commit) if repository == (hub.parse(other) or [other])[0] else given
