"""The architectures that are known to work, and what the memory must know about each."""

from dataclasses import dataclass
from typing import Any

from tieredkv.engine.architecture import Architecture, checked_length
from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.hf import adapters, identity
from tieredkv.runtimes.hf.versions import decoder_of, rope_parameters
from tieredkv.state.layout import UNLIMITED, LayerShape
from tieredkv.state.rotary import Rotary

_STRETCHED = ("linear", "llama3")  # their factor says nothing of the length, unless the config gives the one before it


@dataclass(frozen=True)
class Family:
    interleaved: bool = False  # RoPE pairs neighbouring dimensions, not the two halves
    slides: bool = False  # it honours `sliding_window`
    learned_positions: bool = False
    fuses: bool = False  # its layers are those of fused.py
    hybrid: bool = False  # its config can make some layers recurrent


FAMILIES = {
    "cohere": Family(interleaved=True),
    "gemma": Family(),
    "gemma2": Family(slides=True),
    "gemma3_text": Family(slides=True),
    "gpt2": Family(learned_positions=True),
    "gpt_neox": Family(),
    "granite": Family(),
    "granitemoehybrid": Family(hybrid=True),
    "llama": Family(fuses=True),
    "mistral": Family(slides=True, fuses=True),
    "olmo2": Family(),
    "phi": Family(),
    "phi3": Family(slides=True),
    "qwen2": Family(slides=True, fuses=True),
    "qwen3": Family(slides=True, fuses=True),
    "smollm3": Family(slides=True, fuses=True),
}


def trained_length(model: Any) -> int:
    """The greatest distance that the model knows. `config.trained_length` gives it by hand."""
    config = model.config
    length = config.max_position_embeddings
    if (given := length_by_hand(config)) is not None:
        return given if rope_parameters(config) else min(given, length)
    # A config with YaRN often keeps the length from before the scaling.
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


def family_of(config: Any) -> Family:
    """Raises UnsupportedError for what the config alone shows cannot be served."""
    if config.model_type not in FAMILIES:
        raise _unknown(config.model_type)
    for feature in ("use_bidirectional_attention", "add_cross_attention"):
        if getattr(config, feature, False):
            raise UnsupportedError(f"{config.model_type} with {feature} is not supported")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError(f"{config.model_type} with is_causal=False is not supported")
    family = FAMILIES[config.model_type]
    if family.hybrid and (others := set(config.layer_types) - {"attention", "full_attention"}):
        kinds = ", ".join(sorted(others))
        raise UnsupportedError(
            f"{config.model_type} with {kinds} layers is not supported: all must be attention layers"
        )
    return family


def describe(model: Any, length: int | None = None) -> Architecture:
    """Raises UnsupportedError for a model that cannot be served. `length` stands for its trained length."""
    if not hasattr(model, "config"):
        raise UnsupportedError(f"expected a transformers model, not {type(model).__name__}")
    decoder, config = decoder_of(model), model.config
    family = family_of(config)
    if not type(decoder).__module__.startswith("transformers.models."):
        raise _unknown(f"{config.model_type} ({type(decoder).__name__})")
    for adapter in getattr(model, "peft_config", {}).values():
        adapters.require_served(adapter)

    # The digests go by the config's own length, so that no other makes it another model.
    stated, shapes = (
        tuple(_shape(decoder, family, index, each) for index in range(config.num_hidden_layers))
        for each in (config.max_position_embeddings, length or trained_length(model))
    )
    samples = identity.sampled(decoder)
    return Architecture(
        config.name_or_path,
        identity.fingerprint(samples, stated),
        shapes,
        family.learned_positions,
        *_limit(config, family),
        weights=identity.of_weights(decoder, samples, stated),
        adapters=identity.of_adapters(decoder),
        checkpoint=identity.of_checkpoint(decoder, samples),
    )


def _unknown(name: str) -> UnsupportedError:
    return UnsupportedError(f"the architecture {name} is not supported; these are: {', '.join(FAMILIES)}")


def _limit(config: Any, family: Family) -> tuple[int, str]:
    if family.learned_positions:
        return config.max_position_embeddings, f"{config.model_type} has learned positions"
    for rope in rope_parameters(config):
        if rope["rope_type"] in ("dynamic", "longrope"):
            switch = rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None
            reason = f"{config.model_type} has {rope['rope_type']} RoPE scaling, which changes every key"
            return switch or config.max_position_embeddings, reason
    return UNLIMITED, ""


def _shape(decoder: Any, family: Family, index: int, length: int) -> LayerShape:
    config = decoder.config
    queries = config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or queries
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    kind = config.layer_types[index] if getattr(config, "layer_types", None) else None
    window = config.sliding_window if family.slides and kind != "full_attention" else None
    if not window or window >= length:
        window = UNLIMITED

    frequencies = []
    rotates = not family.learned_positions and decoder.rotary_emb is not None  # granitemoehybrid can go without
    if rotates and (config.model_type != "smollm3" or config.no_rope_layers[index]):
        prefix = f"{kind}_" if hasattr(decoder.rotary_emb, f"{kind}_inv_freq") else ""
        frequencies = getattr(decoder.rotary_emb, f"{prefix}original_inv_freq").tolist()
    rotary = Rotary(tuple(frequencies), family.interleaved)
    return LayerShape(heads, queries // heads, width, decoder.dtype, rotary, length, window)
