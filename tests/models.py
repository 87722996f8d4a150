"""Tiny random models, and ways to feed them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tieredkv.runtimes.hf import cache_argument

VOCABULARY = 211


def tiny_model(model_type="llama", dtype=torch.float32, seed=0, **overrides):
    """Weights are large enough that attention is sharp, so a wrong key or position shows in the logits."""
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
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **options | overrides)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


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
