"""Tiny random models, and ways to feed them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tieredkv.runtimes.transformers import cache_argument

VOCABULARY = 211
TEXT_PARTS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "ministral3"}  # of those that read images
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "llama_4_scaling_beta": 0.1}
# What a family's defaults leave too large or too long.
_SMALL = {
    **{name: {"head_dim": 16} for name in ("ernie4_5", "glm", "glm4", "ministral", "ministral3", "seed_oss")},
    **{name: {"num_local_experts": 4, **_EXPERTS} for name in ("granitemoe", "mixtral")},
    **{name: {"num_experts": 4, **_EXPERTS} for name in ("olmoe", "qwen3_moe")},
    "apertus": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 32, **_EXPERTS},
    "glm4_moe": {"n_routed_experts": 4, **_EXPERTS},
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
}


def tiny_model(model_type="llama", dtype=torch.float32, seed=0, **overrides):
    """Weights are large enough that attention is sharp, so a wrong key or position shows in the logits."""
    torch.manual_seed(seed)
    if model_type not in TEXT_PARTS:
        return AutoModelForCausalLM.from_config(_config(model_type, overrides), dtype=dtype).eval()
    parts = {"text_config": _config(TEXT_PARTS[model_type], overrides), "initializer_range": 0.15}
    tower = _TOWER | {"num_key_value_heads": 2, "image_size": 32, "patch_size": 2, "position_embedding_size": 16}
    config = AutoConfig.for_model(model_type, vision_config=tower, **parts)
    return AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


def _config(model_type, overrides):
    options = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if model_type not in ("gpt_neox", "gpt2"):
        options["num_key_value_heads"] = 2
    if model_type == "granitemoehybrid":  # as granite-4.0-350m
        options["layer_types"] = ["attention"] * (options | overrides)["num_hidden_layers"]
        options |= {"position_embedding_type": "rope", "num_local_experts": 0, "shared_intermediate_size": 96}
        options["attention_multiplier"] = 0.25
    if model_type == "ministral3":  # it scales its queries from half its length on
        half = (options | overrides)["max_position_embeddings"] // 2
        options["rope_parameters"] = _YARN | {"original_max_position_embeddings": half}
    return AutoConfig.for_model(model_type, **options | _SMALL.get(model_type, {}) | overrides)


def random_ids(length, rows=1, seed=0):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits_of(model, ids, cache=None, pieces=None, **inputs):
    """The logits at every column of `ids`, fed in `pieces` (a size or a list of sizes)."""
    parts = ids.split(pieces or ids.shape[1], dim=1)
    if cache is not None:
        inputs |= cache_argument(model, cache)
    return torch.cat([model(part, **inputs).logits for part in parts], dim=1).float()


def divergence(expected, got):
    """The mean KL divergence between two sets of logits."""
    expected, got = expected.log_softmax(-1), got.log_softmax(-1)
    return (expected.exp() * (expected - got)).sum(-1).mean().item()
