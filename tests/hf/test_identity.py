"""A state opens with the model that wrote it, and with no other."""

import copy
import dataclasses

import peft
import pytest
import torch

import tieredkv
from tests.hf.test_families import rope
from tests.models import logits_of, random_ids, tiny_model
from tests.state import edits
from tieredkv.memory import files

SPEC, MORE = "evict:budget=96", random_ids(20, seed=1)
KINDS = {
    "lora": lambda **options: peft.LoraConfig(r=4, target_modules=["k_proj"], init_lora_weights=False, **options),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
}


def adapted(name="one", kind="lora", **options):
    return peft.get_peft_model(tiny_model(), KINDS[kind](**options), adapter_name=name).eval()


def save(model, path, cache=None):
    """Returns the logits that follow."""
    cache = cache or tieredkv.attach(model, SPEC)
    logits_of(model, random_ids(200), cache)
    assert cache.counts["deaths"]
    cache.save(path)
    return logits_of(model, MORE, cache)


def resumed(model, path):
    return logits_of(model, MORE, tieredkv.load(model, path))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_needs_the_adapter_that_was_in_force(path, kind):
    model = adapted(kind=kind)
    model.add_adapter("two", KINDS[kind]())
    expected = save(model, path)
    with model.disable_adapter(), pytest.raises(tieredkv.StateError, match="under an adapter"):
        tieredkv.load(model, path)
    for others in (["two"], ["one", "two"]):
        model.base_model.set_adapter(others)
        with pytest.raises(tieredkv.StateError, match="under another adapter"):
            tieredkv.load(model, path)
    model.set_adapter("one")
    assert torch.equal(resumed(model, path), expected)


@pytest.mark.parametrize("options", [{"lora_alpha": 32}, {"use_rslora": True}])
def test_the_scale_of_an_adapter_is_part_of_it(path, options):
    save(adapted(), path)
    with pytest.raises(tieredkv.StateError, match="another adapter"):
        tieredkv.load(adapted(**options), path)


def test_the_name_of_an_adapter_and_those_not_in_force_make_no_difference(path):
    expected, model = save(adapted(modules_to_save=["norm"]), path), adapted("mine", modules_to_save=["norm"])
    model.add_adapter("idle", KINDS["lora"]())
    assert torch.equal(resumed(model, path), expected)


def test_a_state_goes_by_the_adapter_under_which_it_began_to_read(path):
    model = adapted()
    cache = tieredkv.attach(model, SPEC)
    with model.disable_adapter():
        expected = save(model, path, cache)
    with pytest.raises(tieredkv.StateError, match="with no adapter"):
        tieredkv.load(model, path)
    torch.testing.assert_close(resumed(tiny_model(), path), expected)


def test_a_state_with_only_a_fingerprint_opens_with_its_own_adapted_model(path):
    expected = save(adapted(), path)
    header, arenas = files.read(path)
    files.write(path, dataclasses.replace(header, weights=None, adapters=""), [arenas[0]])
    assert torch.equal(resumed(adapted(), path), expected)
    with pytest.raises(tieredkv.StateError, match="another model"):
        tieredkv.load(tiny_model(), path)


@pytest.mark.parametrize(
    "names",
    [("layers.0", "layers.1"), ("layers.0.mlp", "layers.1.mlp"), ("layers.0.mlp.up_proj", "layers.0.mlp.gate_proj")],
)
def test_the_same_weights_in_other_places_are_another_model(path, names):
    model = tiny_model()
    save(model, path)
    other, cache = copy.deepcopy(model), tieredkv.attach(model, SPEC)
    tieredkv.detach(other)
    for name, source in zip(names, reversed(names), strict=True):
        other.model.get_submodule(name).load_state_dict(model.model.get_submodule(source).state_dict())
    with pytest.raises(tieredkv.StateError, match="another model"):
        tieredkv.load(other, path)
    tieredkv.attach(other, SPEC)
    with pytest.raises(tieredkv.StateError, match="another model"):
        logits_of(other, MORE, cache)


@pytest.mark.parametrize("options", [{"rms_norm_eps": 0.1}, {"hidden_act": "relu"}, rope("default", rope_theta=10_050)])
def test_the_same_weights_under_another_config_are_another_model(path, options):
    save(tiny_model(), path)
    with pytest.raises(tieredkv.StateError, match="another config"):
        tieredkv.load(tiny_model(**options), path)


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [("mixtral", "num_experts_per_tok", 1), ("qwen3_moe", "norm_topk_prob", True), ("olmoe", "clip_qkv", 0.5)],
)
def test_other_routing_is_another_model_and_the_option_is_named(path, model_type, name, value):
    save(tiny_model(model_type), path)
    with pytest.raises(tieredkv.StateError, match=f"another model, whose {name} is"):
        tieredkv.load(tiny_model(model_type, **{name: value}), path)


def test_a_state_from_before_an_option_was_recorded_opens(path):
    expected = save(model := tiny_model("mixtral"), path)
    header, tensors = edits.contents(path)
    assert header.pop("options") == {"num_experts_per_tok": "2"}
    path.write_bytes(edits.forged(header, tensors))
    assert torch.equal(resumed(model, path), expected)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PREFIX_TUNING"),
        (KINDS["lora"](task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "activated LoRA"),
    ],
)
def test_an_adapter_that_does_more_than_change_weights_is_refused_by_name(config, name):
    with pytest.raises(tieredkv.UnsupportedError, match=name):
        tieredkv.attach(peft.get_peft_model(tiny_model(), config), SPEC)
