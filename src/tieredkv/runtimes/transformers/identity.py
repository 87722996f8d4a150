"""Digests by which a state knows its model. None depends on the model's name or device."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import torch

from tieredkv.memory.layout import LayerShape
from tieredkv.runtimes.norms import digest_of_norms
from tieredkv.runtimes.transformers import adapters
from tieredkv.runtimes.transformers.versions import rope_parameters, text_part

Samples = dict[str, list[bytes]]  # of each parameter

# What changes keys and values, beside weights and geometry. It is a list, since a config also holds much that does not.
_OPTIONS = (
    *("model_type", "hidden_act", "hidden_activation", "activation_function", "use_parallel_residual"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier"),
    *("query_pre_attn_scalar", "attn_logit_softcapping"),
)
_ROPE_OPTIONS = (
    *("rope_type", "rope_theta", "factor", "attention_factor"),
    *("beta_fast", "beta_slow", "low_freq_factor", "high_freq_factor"),
)
# More such options. A digest can take no new ones, so a state holds these by name, and this list may grow.
_NAMED_OPTIONS = (
    *("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "n_group", "topk_group", "norm_topk_prob"),
    *("routed_scaling_factor", "moe_routed_scaling_factor", "router_scaling_factor", "route_scale"),
    *("expert_selection_fn", "shared_expert_combination_strategy", "use_expert_bias"),
    *("moe_router_logit_softcapping", "moe_apply_router_weight_on_input"),
    *("time_step_limit", "linear_allow_neg_eigval", "mamba_norm_before_gate", "mamba_hidden_act", "mlp_hidden_act"),
    *("attention_in_multiplier", "attention_out_multiplier", "key_multiplier", "mlp_multipliers"),
    *("ssm_in_multiplier", "ssm_out_multiplier", "ssm_multipliers", "mup_enabled", "scale_embedding"),
    *("norm_eps", "norm_epsilon", "do_layer_norm_before", "clip_qkv", "swiglu_alpha", "swiglu_limit"),
    *("activation_sparsity_pattern", "global_attention_scale", "layer_rope_theta"),
)
_NAMED_ROPE_OPTIONS = ("llama_4_scaling_beta", "mscale", "mscale_all_dim", "truncate")


def sampled(decoder: Any, names: Iterable[str] | None = None) -> Samples:
    """A few numbers of each parameter, or of those with these `names`."""
    offloaded = {}
    for name, module in decoder.named_modules():
        if weights := getattr(getattr(module, "_hf_hook", None), "weights_map", None):
            offloaded[name] = weights
    parameters, samples = dict(decoder.named_parameters()), {}
    for name in parameters if names is None else names:
        weight = parameters[name]
        if weight.is_meta:  # accelerate has put it on disk or in main memory
            owner, _, own_name = name.rpartition(".")
            weight = offloaded[owner][own_name].to(weight.dtype)
        samples[name] = _samples(weight)
    return samples


def fingerprint(samples: Samples, shapes: tuple[LayerShape, ...]) -> str:
    """Of the geometry and all the weights, in no order. Calibrations and older states go by it, so it cannot change."""
    parts = _geometry(shapes) + [part for sample in samples.values() for part in sample]
    return _digest(sorted(parts))


def of_weights(decoder: Any, samples: Samples, shapes: tuple[LayerShape, ...], long_factors: bool = False) -> str:
    """Of the model without its adapters: its geometry and options, and each weight in its place."""
    config, layers = decoder.config, adapters.adapted_layers(decoder)
    options = [getattr(config, name, None) for name in _OPTIONS]
    options += [rope.get(name) for rope in rope_parameters(config) for name in _ROPE_OPTIONS]
    options += [rope.get("long_factor") for rope in rope_parameters(config) if long_factors]
    described = repr([float(each) if isinstance(each, int) else each for each in options]).encode()
    named = [(adapters.own_name(name, layers), sample) for name, sample in samples.items()]
    weights = sorted(b"".join([name.encode(), *sample]) for name, sample in named if name is not None)
    return _digest([*_geometry(shapes), described, *weights])


def named_options(config: Any) -> dict[str, str]:
    """Those that `config` has, each as JSON in which 2.0 is 2."""
    found = {name: getattr(config, name) for name in _NAMED_OPTIONS if hasattr(config, name)}
    for name in _NAMED_ROPE_OPTIONS:
        if values := [rope[name] for rope in rope_parameters(config) if name in rope]:
            found[name] = values
    return {name: re.sub(r"\.0\b", "", json.dumps(value, default=str)) for name, value in found.items()}


def of_checkpoint(decoder: Any, samples: Samples) -> str:
    """Of the signs of the model's own weights, which are the same in every dtype."""
    layers, weights = adapters.adapted_layers(decoder), dict(decoder.named_parameters())
    named = [
        (adapters.own_name(name, layers), b"".join(parts), weights[name].dtype.itemsize)
        for name, parts in samples.items()
    ]
    # The sign is the top bit of a little-endian number's last byte.
    return _digest(
        sorted(
            name.encode() + bytes(each >> 7 for each in data[size - 1 :: size]) for name, data, size in named if name
        )
    )


def of_norms(decoder: Any) -> str:
    """Of its norms' weights as llama.cpp's converter writes them, which is with Gemma's offset added."""
    weights = [each for name, each in decoder.named_parameters() if name.endswith("norm.weight")]
    offset = decoder.config.model_type in ("gemma", "gemma2", "gemma3_text")
    return digest_of_norms((each.detach().float().cpu() + offset).numpy() for each in weights if not each.is_meta)


def of_adapters(decoder: Any) -> str:
    """Of the adapters that are in force now. Empty if there are none."""
    decoder = text_part(decoder)
    described = dict(adapters.weights_in_force(decoder, adapters.adapted_layers(decoder)))
    if not described:
        return ""
    samples = sampled(decoder, described)
    return _digest(sorted(b"".join([described[name].encode(), *sample]) for name, sample in samples.items()))


def _geometry(shapes: tuple[LayerShape, ...]) -> list[bytes]:
    parts = [f"{s.heads} {s.group} {s.width} {s.window} {s.trained_length}".encode() for s in shapes]
    return parts + [f"{min(s.rotary.frequencies, default=0):.1e}".encode() for s in shapes]


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def _samples(weight: Any) -> list[bytes]:
    if hasattr(weight, "__tensor_flatten__"):  # a quantised tensor, which wraps its codes and scales
        return [part for name in weight.__tensor_flatten__()[0] for part in _samples(getattr(weight, name))]
    if getattr(weight, "quant_state", None):  # bitsandbytes reorders 4-bit codes when it first uses them
        return [b"4 bits"]
    flat = weight.detach().flatten()
    sample = flat[:: max(1, len(flat) // 61)].cpu().clone(memory_format=torch.contiguous_format)
    return [sample.view(torch.uint8).numpy().tobytes()]
