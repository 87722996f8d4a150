"""Each architecture equals the stock model while nothing is folded, and goes on in flat bytes."""

from functools import partial

import pytest
import torch
from transformers import pipeline

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tests.stream.vocabularies import PROSE, model_for, tokenizer_of

FAMILIES = """
    apertus cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm glm4 glm4_moe gpt2
    gpt_neox granite granitemoe granitemoehybrid llama ministral ministral3 mistral mistral3 mixtral olmo2 olmo3 olmoe
    phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 starcoder2
""".split()  # noqa: SIM905
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
SHARED = MIXED | {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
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
    ("phi3", {"sliding_window": 24, **rope("default", partial_rotary_factor=0.75)}),
    ("cohere", {"use_qk_norm": True}),
    ("granite", {"attention_multiplier": 0.3}),
    ("granitemoehybrid", {"attention_multiplier": 0.1, "embedding_multiplier": 12, "residual_multiplier": 0.3}),
    ("granitemoehybrid", {"position_embedding_type": "nope"}),
    ("granitemoehybrid", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    ("cohere2", MIXED),
    ("exaone4", MIXED),
    ("olmo3", MIXED),
    ("ministral", MIXED),
    ("starcoder2", {"sliding_window": 24}),
    ("ministral3", rope("yarn", factor=32.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.5)),
    ("gemma3", {"head_dim": 16, **MIXED}),
    ("gemma4", {"use_bidirectional_attention": "vision", **MIXED}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, **MIXED}),
    ("gemma4_text", SHARED),
    ("gemma4", SHARED),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
]


@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_exact_before_folding_and_flat_after_and_the_same_once_saved(model_type, options, tmp_path):
    model, ids = tiny_model(model_type, **options), random_ids(150, rows=2)
    if model_type == "gemma2":  # in 5.17 the default is sdpa, which leaves out the soft cap
        model.set_attn_implementation("eager")
    mask = (torch.arange(150) >= torch.tensor([[0], [30]])).long()
    stock = logits_of(model, ids)
    stock_text = model.generate(ids, attention_mask=mask, max_new_tokens=8)

    cache = tieredkv.attach(model, "adaptive:budget=256")
    torch.testing.assert_close(logits_of(model, ids, cache, [1, 60, 89]), stock, atol=2e-4, rtol=0)
    options = tieredkv.runtimes.transformers.cache_argument(model, tieredkv.attach(model, "adaptive:budget=256"))
    assert torch.equal(model.generate(ids, attention_mask=mask, max_new_tokens=8, **options), stock_text)
    opening = cache.nbytes
    logits_of(model, random_ids(150, rows=2), cache)
    early = cache.nbytes
    assert logits_of(model, random_ids(600, rows=2), cache).isfinite().all()
    # The first layout has as many slots as a merging head can pay for, and those of a pooling head take 3% less.
    # Gemma 4's heads have two widths, and the first layout leaves more of their budget unused.
    budget = 2 * 256 * sum(shape.token_bytes for shape in cache.architecture.shapes)
    assert cache.nbytes == early <= (budget if model_type.startswith("gemma4") else min(budget, 1.04 * opening))
    cache.save(tmp_path / "state")
    loaded = tieredkv.load(model, tmp_path / "state")
    assert torch.equal(logits_of(model, ids[:, :20], loaded), logits_of(model, ids[:, :20], cache))


# The pinned tokens are held just before evict's 64 recent ones, and at the cap as of the end of adaptive's block of 16.
@pytest.mark.parametrize(("spec", "pins_at"), [("evict:budget=256", 68), ("adaptive:budget=256,heads=uniform", 49)])
@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name != "gpt2"])
def test_past_the_age_cap_a_token_is_read_as_the_stock_model_reads_one_at_the_cap(model_type, spec, pins_at):
    """With one layer a key depends on its token alone, so the stock model can be given the positions and the leak."""
    options = {"head_dim": 16, "layer_types": ["full_attention"]} if model_type.startswith("gemma") else {}
    if model_type in ("cohere2", "exaone4"):  # only their sliding layers rotate
        options = {"sliding_window": 4096, "layer_types": ["sliding_attention"]}
    model = tiny_model(model_type, num_hidden_layers=1, max_position_embeddings=128, **options)
    model.set_attn_implementation("eager")
    ids, age = random_ids(129), torch.arange(128.0, -1, -1)
    held, leak = age.clamp(max=64), (age - 64).clamp(min=0) / 64
    held[:4], leak[:4] = pins_at - torch.arange(4), 0
    inputs = {"position_ids": (127 - held).long()[None], "attention_mask": -leak.expand(1, 1, 129, 129)}
    expected, got = logits_of(model, ids, **inputs)[0, -1], logits_of(model, ids, tieredkv.attach(model, spec))[0, -1]
    assert (got - expected).abs().max() < 2e-4 < (logits_of(model, ids)[0, -1] - expected).abs().max() / 20


def test_phi3_keeps_its_cache_past_its_short_length():
    model, ids = tiny_model("phi3", original_max_position_embeddings=40), random_ids(35)
    cache = tieredkv.attach(model, "sink:2,10")
    written = model.generate(ids, max_new_tokens=12, **tieredkv.runtimes.transformers.cache_argument(model, cache))
    expected = logits_of(model, written, tieredkv.attach(model, "sink:2,10"))[:, 34:-1].argmax(-1)
    assert cache.tokens_seen == 46 and torch.equal(written[:, 35:], expected)
    tieredkv.detach(model)
    assert "prepare_inputs_for_generation" not in vars(model)


def test_the_text_generation_pipeline_takes_a_cache():
    tokenizer = tokenizer_of()
    model = model_for(tokenizer)
    write = partial(
        pipeline("text-generation", model, tokenizer=tokenizer), PROSE[:600], max_new_tokens=9, do_sample=False
    )
    exact, small = tieredkv.attach(model, "exact"), tieredkv.attach(model, "sink:4,20")
    assert write() == write(past_key_values=exact) != write(past_key_values=small)
    assert small.tokens_seen == len(tokenizer.encode(PROSE[:600])) + 8


def test_a_size_in_bytes_goes_to_the_layers_that_can_use_it():
    model = tiny_model("gemma3_text", head_dim=16, **MIXED)
    cache = tieredkv.attach(model, "adaptive:budget=100KiB")
    logits_of(model, random_ids(700), cache)
    assert 0.98 * 102_400 < cache.nbytes <= 102_400


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gpt2", {"max_position_embeddings": 200}, "learned positions"),
        ("llama", {"max_position_embeddings": 200, **rope("dynamic", factor=2.0)}, "dynamic"),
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
