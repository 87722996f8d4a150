"""What the probe reads from a model, what it refuses and why, and what it leaves undisturbed."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mixtral import modeling_mixtral

import tieredkv
from tests.hf.test_families import MIXED, SHARED, rope
from tests.models import logits_of, random_ids, tiny_model
from tests.stream.vocabularies import PROSE, tokenizer_of
from tieredkv.cli.loading import load_model
from tieredkv.memory.layout import UNLIMITED
from tieredkv.runtimes.transformers import CompiledStep, TieredCache, cache_argument, predict
from tieredkv.runtimes.transformers.families import describe

WIDE = MIXED | {"sliding_window": 30_000, "max_position_embeddings": 1 << 20}
SMALL = {"moe_intermediate_size": 16}
LLAMA4 = {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "options", "layers"),  # of each: KV heads, width, rotated pairs, whether neighbours, and window
    [
        ("gpt_neox", {}, [(4, 16, 2, False, UNLIMITED)] * 2),
        ("glm4", {}, [(2, 16, 4, True, UNLIMITED)] * 2),
        ("cohere2", WIDE, [(2, 16, 8, True, 30_000), (2, 16, 0, False, UNLIMITED)]),
        ("gemma4", MIXED, [(2, 16, 8, False, 24), (2, 32, 16, False, UNLIMITED)]),
        ("llama", {"sliding_window": 8}, [(2, 16, 8, False, UNLIMITED)] * 2),  # which its attention ignores
    ],
)
def test_it_reads_each_layer(model_type, options, layers, dtype):
    shapes = describe(tiny_model(model_type, dtype, **options)).shapes
    assert [(s.heads, s.width, len(s.rotary.frequencies), s.rotary.interleaved, s.window) for s in shapes] == layers


def test_frequencies_are_the_models_own_also_after_they_are_rounded():
    model = tiny_model(**rope("default", rope_theta=123_456.0))
    exact = describe(model).shapes[0].rotary.frequencies
    assert list(exact) == model.model.rotary_emb.inv_freq.tolist()
    rounded = describe(model.bfloat16().float()).shapes[0].rotary.frequencies
    assert list(rounded) == model.model.rotary_emb.inv_freq.tolist() and rounded != exact


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("bloom", {}, "no layer calls an attention function"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama4_text", LLAMA4, "scales its queries by the length"),
        ("llama4_text", LLAMA4 | {"attn_temperature_tuning": False, "attention_chunk_size": 500}, "in chunks"),
        ("diffllama", {}, "more than once"),
        ("nanochat", {}, "not by a rotation that the memory knows"),
        ("minicpm3", {"num_key_value_heads": 4}, "latent attention"),
        ("mimo_v2_flash", {"head_dim": 24, "v_head_dim": 16, "n_routed_experts": 8, **SMALL}, "values differ in size"),
        ("minimax", {"num_local_experts": 2, "head_dim": 16}, "linear_attention layers are not attention"),
        ("marian", {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_vocab_size": 211}, "counts positions"),
        ("roberta", {"is_decoder": True}, "differs from the stock model"),  # its positions begin after the padding's
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason_and_left_as_it_was(model_type, options, reason):
    model = tiny_model(model_type, **options)
    before = [(set(vars(each)), type(vars(each).get("config")), len(each._forward_hooks)) for each in model.modules()]
    with pytest.raises(tieredkv.UnsupportedError, match=f"architecture {model_type} is not supported: .*{reason}"):
        tieredkv.attach(model, "exact")
    assert before == [(set(vars(m)), type(vars(m).get("config")), len(m._forward_hooks)) for m in model.modules()]


def test_faint_positions_of_its_own_are_refused_in_bfloat16_too():
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    model = tiny_model("blenderbot-small", torch.bfloat16, **sizes)
    model.model.decoder.embed_positions.weight.data /= 20
    with pytest.raises(tieredkv.UnsupportedError, match="counts positions"):
        tieredkv.attach(model, "exact")


class TF32(TorchDispatchMode):
    """Rounds the factors of a batched product to 10 bits, as a GPU may."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bmm.default:
            args = [(each.contiguous().view(torch.int32) + 4096 & -8192).view(torch.float32) for each in args]
        return func(*args, **kwargs or {})


def test_angles_that_tf32_would_round_are_no_cause_to_refuse(monkeypatch):
    def by_matmul(self, states, position_ids):  # as in transformers 5.17
        angles = (self.inv_freq[None, :, None] @ position_ids[:, None].float()).mT.repeat(1, 1, 2)
        return angles.cos(), angles.sin()

    monkeypatch.setattr(modeling_mixtral.MixtralRotaryEmbedding, "forward", by_matmul)
    with TF32():
        assert len(describe(tiny_model("mixtral", max_position_embeddings=100_000)).shapes[0].rotary.frequencies) == 8


def test_an_argument_of_attention_that_is_unknown_is_named():
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, named: (args, named | {"slopes": 1}), with_kwargs=True)
    with pytest.raises(tieredkv.UnsupportedError, match="takes slopes"):
        tieredkv.attach(model, "exact")


def test_a_rotation_that_changes_only_far_out_is_refused(monkeypatch):
    model, stock = tiny_model("mixtral"), modeling_mixtral.MixtralRotaryEmbedding.forward

    def capped(self, states, position_ids):
        return stock(self, states, position_ids.clamp(max=900))

    monkeypatch.setattr(modeling_mixtral.MixtralRotaryEmbedding, "forward", capped)
    with pytest.raises(tieredkv.UnsupportedError, match="not by a rotation"):
        tieredkv.attach(model, "exact")


@pytest.mark.parametrize("seed", range(3))
def test_experts_at_a_near_tie_in_bfloat16_are_no_cause_to_refuse(seed):
    """The router is shaken by about one rounding, so no two passes choose all the same experts."""
    model = tiny_model("mixtral", torch.bfloat16, seed, num_hidden_layers=12)
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_pre_hook(lambda _, args: args[0] * (1 + torch.randn_like(args[0]) / 100))
    ids = random_ids(100)
    assert (logits_of(model, ids) - logits_of(model, ids)).abs().max() > 0.5
    tieredkv.attach(model, "exact")


def test_a_model_is_examined_once_and_keeps_its_mode_and_the_random_state():
    model, passes = tiny_model("olmoe", seed=7, attention_dropout=0.5).train(), []
    model.model.layers[0].eval()
    model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    modes, random_state = [each.training for each in model.modules()], torch.get_rng_state()
    assert not tieredkv.attach(model, "exact").tokens_seen
    first = len(passes)
    tieredkv.attach(model, "sink:4,20")
    assert len(passes) == first > 0 and torch.equal(torch.get_rng_state(), random_state)
    assert [each.training for each in model.modules()] == modes


@pytest.mark.parametrize("model_type", ["gpt_neox", "gemma", "phi3"])
def test_a_common_family_may_have_a_hook_that_depends_on_how_the_input_is_cut(model_type):
    model, ids = tiny_model(model_type, seed=11), random_ids(20)
    model.base_model.layers[0].mlp.register_forward_hook(lambda _, args, out: out / out.abs().max())
    got = logits_of(model, ids, tieredkv.attach(model, "exact"))
    torch.testing.assert_close(got, logits_of(model, ids), atol=2e-4, rtol=0)


def test_a_fault_of_the_machine_is_no_verdict_on_the_model(tmp_path):
    model = tiny_model()
    hook = model.model.norm.register_forward_hook(lambda *_: (tmp_path / "offloaded").read_bytes())
    with hook, pytest.raises(FileNotFoundError):
        tieredkv.attach(model, "exact")
    tieredkv.attach(model, "exact")


def test_a_changed_config_is_probed_again():
    model = tiny_model("mistral", sliding_window=24)
    assert describe(model).shapes[0].window == 24
    model.config.sliding_window = 48
    assert describe(model).shapes[0].window == 48


def ministral3():
    return tiny_model(
        "ministral3", **rope("yarn", factor=64.0, original_max_position_embeddings=16, llama_4_scaling_beta=1)
    )


def test_rows_of_a_batch_scale_their_queries_each_by_its_own_position():
    model, ids = ministral3(), random_ids(70)
    caches = [tieredkv.attach(model, "exact") for _ in range(2)]
    for cache, count in zip(caches, (5, 66), strict=True):
        logits_of(model, ids[:, :count], cache)
    with torch.no_grad():
        got = predict(model, torch.cat([ids[:, 5:7], ids[:, 66:]], 1), TieredCache.joined(caches), [2, 4])
    torch.testing.assert_close(got, logits_of(model, ids)[0, [6, 69]], atol=2e-4, rtol=0)
    with pytest.raises(tieredkv.UnsupportedError, match="scales its queries"):
        CompiledStep(model)(ids[:, :1], caches[0])


def test_scaled_queries_have_the_stock_gradients_under_checkpointing():
    model, ids = ministral3().train(), random_ids(40)
    weight = model.model.layers[0].self_attn.q_proj.weight
    (expected,) = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    model.gradient_checkpointing_enable()
    model(ids, labels=ids, **cache_argument(model, tieredkv.attach(model, "exact"))).loss.backward()
    torch.testing.assert_close(weight.grad, expected, atol=1e-5, rtol=1e-3)


def test_the_text_part_alone_opens_a_state_of_the_whole_model_and_images_are_refused(tmp_path):
    whole, ids = tiny_model("gemma3", head_dim=16, **MIXED), random_ids(60)
    text = AutoModelForCausalLM.from_config(copy.deepcopy(whole.config.text_config)).eval()
    text.model.load_state_dict(whole.model.language_model.state_dict())
    cache = tieredkv.attach(whole, "sink:4,30")
    logits_of(whole, ids, cache)
    with pytest.raises(tieredkv.UnsupportedError, match="pixel_values"):
        logits_of(whole, ids, cache, pixel_values=torch.zeros(1, 3, 32, 32))
    cache.save(tmp_path / "state")
    assert torch.equal(logits_of(text, ids, tieredkv.load(text, tmp_path / "state")), logits_of(whole, ids, cache))


@pytest.mark.parametrize(
    ("model_type", "options"), [("gemma3", {"head_dim": 16}), ("gemma4", SHARED), ("mistral3", {})]
)
def test_the_command_runs_a_checkpoint_that_also_reads_images(model_type, options, command, tmp_path):
    tokenizer, folder = tokenizer_of(), tmp_path / "model"
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    tokenizer.save_pretrained(folder)
    tiny_model(model_type, **sizes, **options, tie_word_embeddings=False).save_pretrained(folder)
    assert AutoConfig.from_pretrained(folder).vision_config

    model, tokenizer = load_model(str(folder))
    ids = tokenizer(PROSE[:100], return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :])
    done = command("run", "--model", folder, "--prompt", PROSE[:100], "--max-new-tokens", 6, "--temperature", 0)
    assert done.code == 0, done.err
    assert done.out.strip("\ufffd \n") == expected.strip("\ufffd \n") != ""  # it holds back half a character
