"""What differs between the supported versions of transformers."""

import inspect
from functools import cache
from typing import Any

import torch
import transformers
from packaging.version import Version

from tieredkv.errors import UnsupportedError

OLDEST, NEWEST = (5, 17), (5, 27)
TESTED = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
CACHE_KEYWORDS = ("cache", "past_key_values")


def require_supported() -> None:
    """A newer version is let through, to be tried on the model."""
    if _release() < OLDEST:
        raise UnsupportedError(f"tieredkv works with transformers {TESTED}, not {installed()}")


def is_untested() -> bool:
    return _release() > NEWEST


def installed() -> str:
    return transformers.__version__


def _release() -> tuple[int, ...]:
    return Version(installed()).release[:2]


def rope_parameters(config: Any) -> list[dict[str, Any]]:
    """One set for the whole model, or one for each type of layer; none without RoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [rope[kind] for kind in sorted(rope) if isinstance(rope[kind], dict)]


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """`cache` under the keyword that this version of transformers wants; older ones ignore the other in silence."""
    return {"cache" if "cache" in parameters(decoder_of(model)) else "past_key_values": cache}


def decoder_of(model: Any) -> Any:
    """The stack of layers inside a language model, also through a wrapper such as peft's."""
    while (inner := getattr(model, "base_model", model)) is not model:
        model = inner
    inner = getattr(model, "decoder", None)  # OPT's head calls this, and goes round the base model
    return inner if isinstance(inner, transformers.PreTrainedModel) else model


def text_part(model: Any) -> Any:
    """The decoder, less the towers by which a model such as Gemma 3 reads images and sound."""
    decoder = decoder_of(model)
    return decoder_of(getattr(decoder, "language_model", decoder))


def input_device(model: Any) -> torch.device:
    """Where ids should go. accelerate moves them itself for an embedding that it has offloaded."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def is_checkpointing(model: Any) -> bool:
    renamed = hasattr(type(model), "is_activation_checkpointing")
    return model.is_activation_checkpointing if renamed else model.is_gradient_checkpointing


def parameters(module: Any) -> tuple[str, ...]:
    """The names of the parameters of the module's stock `forward`."""
    return _parameters(type(module).forward)[1:]


@cache
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
