"""From a model's name to the runtime that runs it. Only that runtime is imported."""

from typing import TYPE_CHECKING

from tieredkv.errors import InputError
from tieredkv.runtimes import revisions
from tieredkv.runtimes.gguf import hub
from tieredkv.runtimes.gguf.locating import is_gguf

if TYPE_CHECKING:
    from tieredkv.runtimes.base import Runtime


def load_runtime(
    name: str,
    device: str | None = None,
    dtype: str | None = None,
    trained_length: int | None = None,
    allow_bfloat16: bool = True,
    revision: str | None = None,
) -> "Runtime":
    """None stands for a default. In transformers a CPU's default is bfloat16 where that is faster and allowed."""
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise InputError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    if is_gguf(name):
        from tieredkv.runtimes.gguf import loading as gguf

        return gguf.load_runtime(name, device, dtype, trained_length, revision)
    from tieredkv.runtimes.transformers import loading as hf

    return hf.load_runtime(name, device, dtype, trained_length, allow_bfloat16, revision)


def resumed_name(recorded: str, given: str | None) -> str:
    """The model with which a state goes on. Naming its repository again does not move it off its commit."""
    if not given:
        return recorded
    (name, commit), (other, own) = revisions.split(recorded), revisions.split(given)
    is_same = (hub.parse(name) or [name])[0] == (hub.parse(other) or [other])[0] and not revisions.is_path(other)
    return revisions.pinned(other, own or commit) if is_same else given
