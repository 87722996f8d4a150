"""Each architecture equals the stock model while nothing is folded, or is refused by name."""

import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.hf.families import FAMILIES

MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


MODELS = [(model_type, {"head_dim": 16} if "gemma" in model_type else {}) for model_type in FAMILIES] + [
    ("llama", {"num_key_value_heads": 1}),
    ("llama", {"num_key_value_heads": 4}),
    ("llama", {"head_dim": 24}),
    ("llama", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}),
    ("llama", rope("llama3", **LLAMA3)),
    ("llama", rope("yarn", **YARN)),
    ("llama", rope("linear", factor=2.0)),
    ("llama", rope("dynamic", factor=2.0)),
    ("mistral", {"sliding_window": 24}),
    ("mistral", {"sliding_window": 400}),
    ("qwen2", {"use_sliding_window": True, **MIXED}),
    ("qwen3", {"use_sliding_window": True, **MIXED}),
    ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8, **MIXED}),
    ("gemma3_text", {"head_dim": 16, **MIXED}),
    ("smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, **MIXED}),
    ("cohere", {"use_qk_norm": True}),
    ("granite", {"attention_multiplier": 0.3}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
]


@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_exact_before_folding_and_flat_after(model_type, options):
    model, ids = tiny_model(model_type, **options), random_ids(150, rows=2)
    if model_type == "gemma2":  # in 5.17 the default is sdpa, which leaves out the soft cap
        model.set_attn_implementation("eager")
    mask = (torch.arange(150) >= torch.tensor([[0], [30]])).long()
    stock = logits_of(model, ids)
    stock_text = model.generate(ids, attention_mask=mask, max_new_tokens=8)

    cache = tieredkv.attach(model, "adaptive:budget=256")
    torch.testing.assert_close(logits_of(model, ids, cache, [1, 60, 89]), stock, atol=2e-4, rtol=0)
    options = tieredkv.hf.cache_argument(model, tieredkv.attach(model, "adaptive:budget=256"))
    assert torch.equal(model.generate(ids, attention_mask=mask, max_new_tokens=8, **options), stock_text)
    opening = cache.nbytes
    logits_of(model, random_ids(150, rows=2), cache)
    early = cache.nbytes
    assert logits_of(model, random_ids(600, rows=2), cache).isfinite().all()
    assert cache.nbytes == early <= 1.02 * opening


def test_a_size_in_bytes_goes_to_the_layers_that_can_use_it():
    model = tiny_model("gemma3_text", head_dim=16, **MIXED)
    cache = tieredkv.attach(model, "adaptive:budget=100KiB")
    logits_of(model, random_ids(5), cache)
    assert 0.98 * 102_400 < cache.nbytes <= 102_400


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("phi3", {}, "architecture phi3"),
        ("diffllama", {}, "architecture diffllama"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, "architecture gpt_oss"),
        ("opt", {"ffn_dim": 64}, "architecture opt"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(model_type, options, message):
    with pytest.raises(tieredkv.UnsupportedError, match=message):
        tieredkv.attach(tiny_model(model_type, **options))


LONG = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 200, "factor": 2.0}


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gpt2", {"max_position_embeddings": 200}, "learned positions"),
        ("llama", {"max_position_embeddings": 200, **rope("dynamic", factor=2.0)}, "dynamic"),
        ("llama", {"max_position_embeddings": 400, **rope("longrope", **LONG)}, "longrope"),
    ],
)
def test_a_model_that_cannot_go_on_stops_with_a_message(model_type, options, message):
    model, ids = tiny_model(model_type, **options), random_ids(200)
    cache = tieredkv.attach(model, "exact")
    got = logits_of(model, ids[:, :190], cache)
    with pytest.raises(tieredkv.UnsupportedError, match=f"{message}.* stops at 200 tokens"):
        logits_of(model, ids[:, :11], cache)
    got = torch.cat([got, logits_of(model, ids[:, 190:], cache)], 1)
    torch.testing.assert_close(got, logits_of(model, ids), atol=2e-4, rtol=0)
