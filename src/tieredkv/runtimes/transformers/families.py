"""What the memory must know about a model of any family, and the reasons to refuse one."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers

from tieredkv.errors import TieredKVError, UnsupportedError
from tieredkv.memory.architecture import Architecture, checked_length
from tieredkv.memory.layout import UNLIMITED, LayerShape
from tieredkv.runtimes.transformers import adapters, identity
from tieredkv.runtimes.transformers.observer import ExactAngles, Mismatch
from tieredkv.runtimes.transformers.passes import evaluating
from tieredkv.runtimes.transformers.probe import Layer, Probe, probe
from tieredkv.runtimes.transformers.versions import TESTED, installed, is_untested, rope_parameters, text_part
from tieredkv.torch.arena import numpy_dtype

EXAMINING = threading.RLock()  # the probe and `attach` both exchange the configs of a model's modules

_STRETCHED = ("linear", "llama3")  # their factor says nothing of the length, unless the config gives the one before it
# Options that no probe is needed for, or that a few tokens cannot show.
_REFUSED_OPTIONS = {
    "is_encoder_decoder": "it has an encoder",
    "add_cross_attention": "it has cross-attention",
    "use_bidirectional_attention": "its attention is not causal",
    "attn_temperature_tuning": "it scales its queries by the length of the ordinary cache",
    "index_topk": "each query reads only the keys that an indexer picks",
}
_PROBES: WeakKeyDictionary[Any, tuple[str, Probe]] = WeakKeyDictionary()  # by decoder, with the settings it had then


def trained_length(model: Any) -> int:
    """The greatest distance that the model knows. `config.trained_length` gives it by hand."""
    config = model.config.get_text_config()
    if (given := length_by_hand(model.config)) is not None:
        return given if rope_parameters(config) else min(given, config.max_position_embeddings)
    return _scaled_length(config)


def _scaled_length(config: Any) -> int:
    """A config with YaRN often keeps the length from before the scaling."""
    length = config.max_position_embeddings
    for rope in rope_parameters(config):
        original, factor = rope.get("original_max_position_embeddings"), rope.get("factor")
        if (
            original
            and factor
            and (rope["rope_type"] == "yarn" or (rope["rope_type"] in _STRETCHED and length <= original))
        ):
            length = max(length, int(original * factor))
    return length


def length_by_hand(config: Any) -> int | None:
    return checked_length(getattr(config, "trained_length", None))


def short_length(config: Any) -> int | None:
    """The length past which a model with LongRoPE takes its long factors."""
    ropes = (rope for rope in rope_parameters(config.get_text_config()) if rope["rope_type"] == "longrope")
    return next((rope["original_max_position_embeddings"] for rope in ropes), None)


def require_possible(config: Any) -> None:
    """Raises UnsupportedError for what the config alone shows cannot be served."""
    text = config if config.is_encoder_decoder else config.get_text_config()
    for option, reason in _REFUSED_OPTIONS.items():
        if getattr(text, option, None) not in (None, False, "vision"):  # Gemma 4 can be bidirectional in images alone
            raise _unsupported(config, f"{reason} ({option})")
    if not getattr(text, "is_causal", True):
        raise _unsupported(config, "its attention is not causal (is_causal)")
    if getattr(text, "kv_lora_rank", None):  # these are among the largest downloads, which the probe would wait for
        raise _unsupported(config, "it has latent attention (kv_lora_rank)")
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None)
    if kind and not hasattr(sys.modules[kind.__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise _unsupported(config, "no layer calls an attention function that can be replaced")
    if not isinstance(length := getattr(text, "max_position_embeddings", None), int) or length < 2:
        raise _unsupported(config, "its config states no trained length (max_position_embeddings)")


def probed(model: Any) -> Probe:
    """Raises UnsupportedError for a model that cannot be served. It is probed once, unless its settings change."""
    if not hasattr(model, "config"):
        raise UnsupportedError(f"expected a transformers model, not {type(model).__name__}")
    with EXAMINING:
        require_possible(model.config)
        decoder = text_part(model)
        if not type(decoder).__module__.startswith("transformers.models."):
            raise _unsupported(model.config, f"{type(decoder).__name__} is not transformers' own code")
        for adapter in getattr(model, "peft_config", {}).values():
            adapters.require_served(adapter)
        settings = _settings(decoder)
        if decoder not in _PROBES or _PROBES[decoder][0] != settings:
            with examining(model):
                found = probe(decoder, _scaled_length(decoder.config))
            _PROBES[decoder] = settings, found
        return _PROBES[decoder][1]


def _settings(decoder: Any) -> str:
    frequencies = [each.tolist() for name, each in decoder.named_buffers() if name.endswith("original_inv_freq")]
    return repr((installed(), vars(decoder.config), decoder.dtype, frequencies))


@contextmanager
def examining(model: Any) -> Iterator[None]:
    """For passes of our own. Any fault in what we assume of the model is a refusal in one line."""
    try:
        with torch.no_grad(), evaluating(model), torch.compiler.set_stance("force_eager"), ExactAngles():
            yield
    except (MemoryError, OSError, torch.OutOfMemoryError):  # these say nothing of the architecture
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if not isinstance(error, Mismatch | TieredKVError):
            reason = f"a trial pass fails with {type(error).__name__}: {reason}"
        if is_untested():
            version = f"transformers {installed()}"
            raise UnsupportedError(
                f"tieredkv does not work with {version} ({reason}): install one from {TESTED}"
            ) from error
        raise _unsupported(model.config, reason) from error


def _unsupported(config: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(f"the architecture {config.model_type} is not supported: {reason}")


def describe(model: Any, length: int | None = None, short_factors: bool = False) -> Architecture:
    """Raises UnsupportedError for a model that cannot be served. `length` stands for its trained length.

    LongRoPE has its long factors from the first token, unless `short_factors` or the trained length needs no others.
    """
    found, decoder = probed(model), text_part(model)
    config, length = decoder.config, length or trained_length(model)
    switch = short_length(config) or UNLIMITED
    is_long = length > switch and not short_factors
    # The digests go by the config's own length and the short factors, so that no other makes it another model.
    stated = tuple(_shape(layer, decoder.dtype, config.max_position_embeddings, False) for layer in found.layers)
    samples = identity.sampled(decoder)
    architecture = Architecture(
        model.config.name_or_path,
        identity.fingerprint(samples, stated),
        tuple(_shape(layer, decoder.dtype, length, is_long) for layer in found.layers),
        found.learned_positions,
        weights=identity.of_weights(decoder, samples, stated, is_long),
        adapters=identity.of_adapters(decoder),
        checkpoint=identity.of_checkpoint(decoder, samples),
        options=identity.named_options(config),
        mixers=found.mixers,
        attention_layers=tuple(layer.index for layer in found.layers),
    )
    if found.learned_positions:
        limit, reason = config.max_position_embeddings, "learned positions"
    elif any(rope["rope_type"] == "dynamic" for rope in rope_parameters(config)):
        limit, reason = config.max_position_embeddings, "dynamic RoPE scaling, which changes every key"
    elif length > switch and short_factors:
        limit, reason = switch, "longrope RoPE scaling, and this memory began with the short factors"
    else:
        return architecture
    return replace(architecture, limit=limit, limit_reason=f"{config.model_type} has {reason}")


def _shape(layer: Layer, dtype: torch.dtype, length: int, is_long: bool) -> LayerShape:
    rotary, window = layer.rotary if is_long else layer.short_rotary, layer.window
    return LayerShape(
        layer.heads,
        layer.group,
        layer.width,
        numpy_dtype(dtype),
        rotary,
        length,
        window if window < length else UNLIMITED,
    )
