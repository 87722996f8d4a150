"""The architectures that are known to work, and what the memory must know about each."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from tieredkv.errors import UnsupportedError
from tieredkv.hf.versions import decoder_of
from tieredkv.memory.layout import UNLIMITED, LayerShape
from tieredkv.memory.rotary import Rotary


@dataclass(frozen=True)
class Family:
    interleaved: bool = False  # RoPE pairs neighbouring dimensions, not the two halves
    slides: bool = False  # it honours `sliding_window`
    learned_positions: bool = False


FAMILIES = {
    "cohere": Family(interleaved=True),
    "gemma": Family(),
    "gemma2": Family(slides=True),
    "gemma3_text": Family(slides=True),
    "gpt2": Family(learned_positions=True),
    "gpt_neox": Family(),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family(slides=True),
    "olmo2": Family(),
    "phi": Family(),
    "phi3": Family(slides=True),
    "qwen2": Family(slides=True),
    "qwen3": Family(slides=True),
    "smollm3": Family(slides=True),
}


@dataclass(frozen=True)
class Architecture:
    """A model as its caches remember it. It holds no tensor and no reference to the model."""

    name: str
    fingerprint: str
    shapes: tuple[LayerShape, ...]
    learned_positions: bool
    limit: int = UNLIMITED  # the most tokens that a sequence may have
    limit_reason: str = ""

    @property
    def dtype(self) -> str:
        return str(self.shapes[0].dtype).removeprefix("torch.")


def trained_length(model: Any) -> int:
    return model.config.max_position_embeddings


def describe(model: Any) -> Architecture:
    """Raises UnsupportedError for a model that cannot be served."""
    if not hasattr(model, "config"):
        raise UnsupportedError(f"expected a transformers model, not {type(model).__name__}")
    decoder, config = decoder_of(model), model.config
    family = FAMILIES.get(config.model_type)
    if family is None or not type(decoder).__module__.startswith("transformers.models."):
        raise UnsupportedError(
            f"the architecture {config.model_type} ({type(decoder).__name__}) is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    for feature in ("use_bidirectional_attention", "add_cross_attention"):
        if getattr(config, feature, False):
            raise UnsupportedError(f"{config.model_type} with {feature} is not supported")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError(f"{config.model_type} with is_causal=False is not supported")

    shapes = tuple(_shape(decoder, family, index) for index in range(config.num_hidden_layers))
    architecture = Architecture(config.name_or_path, _fingerprint(decoder, shapes), shapes, family.learned_positions)
    if family.learned_positions:
        reason = f"{config.model_type} has learned positions"
        return replace(architecture, limit=trained_length(model), limit_reason=reason)
    rope = config.rope_parameters
    for each in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if each["rope_type"] in ("dynamic", "longrope"):
            switch = each["original_max_position_embeddings"] if each["rope_type"] == "longrope" else None
            reason = f"{config.model_type} has {each['rope_type']} RoPE scaling, which changes every key"
            return replace(architecture, limit=switch or trained_length(model), limit_reason=reason)
    return architecture


def _shape(decoder: Any, family: Family, index: int) -> LayerShape:
    config = decoder.config
    queries = config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or queries
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    kind = config.layer_types[index] if getattr(config, "layer_types", None) else None
    window = config.sliding_window if family.slides and kind != "full_attention" else None
    if not window or window >= trained_length(decoder):
        window = UNLIMITED

    frequencies = []
    if not family.learned_positions and (config.model_type != "smollm3" or config.no_rope_layers[index]):
        prefix = f"{kind}_" if hasattr(decoder.rotary_emb, f"{kind}_inv_freq") else ""
        frequencies = getattr(decoder.rotary_emb, f"{prefix}original_inv_freq").tolist()
    rotary = Rotary(tuple(frequencies), family.interleaved)
    return LayerShape(heads, queries // heads, width, decoder.dtype, rotary, trained_length(decoder), window)


def _fingerprint(decoder: Any, shapes: tuple[LayerShape, ...]) -> str:
    """A digest of the layers' geometry and of a sample of each weight matrix, whatever its name or device."""
    parts = [f"{s.heads} {s.group} {s.width} {s.window} {s.trained_length}".encode() for s in shapes]
    parts += [f"{min(s.rotary.frequencies, default=0):.1e}".encode() for s in shapes]
    offloaded = {}
    for name, module in decoder.named_modules():
        if weights := getattr(getattr(module, "_hf_hook", None), "weights_map", None):
            offloaded[name] = weights
    for name, weight in decoder.named_parameters():
        if weight.is_meta:  # accelerate has put it on disk or in main memory
            owner, _, own_name = name.rpartition(".")
            weight = offloaded[owner][own_name].to(weight.dtype)
        parts += _samples(weight)
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:32]


def _samples(weight: Any) -> list[bytes]:
    if hasattr(weight, "__tensor_flatten__"):  # a quantised tensor, which wraps its codes and scales
        return [part for name in weight.__tensor_flatten__()[0] for part in _samples(getattr(weight, name))]
    if getattr(weight, "quant_state", None):  # bitsandbytes reorders 4-bit codes when it first uses them
        return [b"4 bits"]
    flat = weight.detach().flatten()
    sample = flat[:: max(1, len(flat) // 61)].cpu().clone(memory_format=torch.contiguous_format)
    return [sample.view(torch.uint8).numpy().tobytes()]
