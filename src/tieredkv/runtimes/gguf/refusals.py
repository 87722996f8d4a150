"""What a model's header alone shows cannot be run, so that nobody downloads it in vain."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.runtimes.gguf import metadata
from tieredkv.runtimes.gguf.library import api, silence_log
from tieredkv.runtimes.gguf.model import Model
from tieredkv.runtimes.gguf.vocabulary import require_known_kind

_ANOTHER = "choose another model, such as one of Qwen, Gemma, Llama, Granite or gpt-oss"
_TRANSFORMERS = "use its transformers model, as in --model owner/repository, with the extra `transformers`"
_ARCHITECTURES = {
    "mamba mamba2 rwkv6 rwkv6qwen2 rwkv7 arwkv7": "it is recurrent, so llama.cpp alone runs it in a fixed size already",
    "bloom mpt refact jais": f"it has ALiBi: {_ANOTHER}",
    "gpt2 starcoder": f"it has learned positions: {_TRANSFORMERS}",
    "llama4": f"it has chunked attention: {_ANOTHER}",
    "t5 t5encoder": f"it has an encoder: {_ANOTHER}",
    "dream llada llada-moe rnd1": f"it is a diffusion model: {_ANOTHER}",
}
_REASONS = {name: reason for names, reason in _ARCHITECTURES.items() for name in names.split()}
_LOGGED_ERROR = 4  # ggml's level


def require_possible(values: Mapping[str, Any]) -> None:
    """`values` may be only the first of a header's."""
    if not isinstance(name := values.get("general.architecture"), str):
        return
    own = {key.removeprefix(f"{name}."): value for key, value in values.items()}
    widths = {str(own[key]) for key in ("attention.key_length", "attention.value_length") if key in own}
    reason = _REASONS.get(name)
    if own.get("attention.causal") is False:
        reason = f"it is an encoder, and writes no text: {_ANOTHER}"
    elif own.get("attention.kv_lora_rank") or len(widths) > 1:
        reason = f"it has latent attention, or keys and values of different widths: {_ANOTHER}"
    elif not (reason or _is_known(name)):
        reason = f"this version of llama.cpp does not know it: {_TRANSFORMERS}"
    if reason:
        raise UnsupportedError(f"the architecture {name} is not supported: {reason}")
    if "tokenizer.ggml.model" in values:
        try:
            require_known_kind(values)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}: {_TRANSFORMERS}") from None


def _is_known(architecture: str) -> bool:
    """llama.cpp lists its architectures nowhere, but says what is wrong with a file that has only a name."""
    header = metadata.Header({"general.architecture": architecture}, [])
    with TemporaryDirectory() as folder, logged_errors() as errors, suppress(InputError):
        (path := Path(folder, "empty.gguf")).write_bytes(metadata.encoded(header))
        Model([path], {})
    return not any("unknown model architecture" in each for each in errors)


@contextmanager
def logged_errors() -> Iterator[list[str]]:
    """Gathers the errors that llama.cpp logs."""
    errors: list[str] = []

    @api.llama_log_callback
    def log(level: int, text: bytes, _: int) -> None:
        if level == _LOGGED_ERROR:
            errors.append(text.decode(errors="replace"))

    api.llama_log_set(log, None)
    try:
        yield errors
    finally:
        silence_log()
