import json
import subprocess
import sys

import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv import calibrations
from tieredkv.memory.policies.head_budgets import MERGES, RETRIEVES
from tieredkv.runtimes import transformers as hf
from tieredkv.runtimes.transformers import calibration


@pytest.fixture
def folder(tmp_path, monkeypatch):
    logits_of(model := tiny_model(), random_ids(1), tieredkv.attach(model, "exact"))  # the kernels stay where they are
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def measured(monkeypatch):
    """The models that have been calibrated."""
    models, measure = [], calibration.measure
    monkeypatch.setattr(calibration, "measure", lambda model, *rest: models.append(model) or measure(model, *rest))
    return models


def heads_of(model, spec="heads=retrieval"):
    return tieredkv.attach(model, spec).memory.budgets.retrieval_heads


def test_a_model_is_calibrated_once_for_each_set_of_weights(folder, measured):
    first = heads_of(tiny_model())
    assert sum(map(len, first)) == 2
    assert heads_of(tiny_model(), "budget=200,bits=8,heads=retrieval") == first and len(measured) == 1
    heads_of(tiny_model(seed=1))
    assert len(measured) == len(list(folder.rglob("*.json"))) == 2


@pytest.mark.parametrize("spec", ["adaptive:heads=uniform", "evict", "sink:4,60", "tiered", "exact"])
def test_other_memories_need_no_calibration(folder, measured, spec):
    tieredkv.attach(tiny_model(), spec)
    assert not measured and not folder.exists()


def test_a_budget_that_is_too_small_is_refused_first(folder, measured):
    with pytest.raises(tieredkv.SpecError, match="too small"):
        tieredkv.attach(tiny_model(), "adaptive:budget=1KiB")
    assert not measured


def test_it_leaves_the_random_state_and_the_training_mode_alone(folder):
    calm = hf.calibrate(tiny_model(attention_dropout=0.5))
    model = tiny_model(attention_dropout=0.5).train()
    model.model.norm.eval()
    before = torch.get_rng_state(), [module.training for module in model.modules()]
    assert hf.calibrate(model) == calm
    assert torch.equal(torch.get_rng_state(), before[0]) and [each.training for each in model.modules()] == before[1]


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\x00", b'{"scores": [[0.1, 0.2], [0.3', b"[]", b'{"scores": [[1], [2]]}', b'{"scores": 5}']
    + [b'{"scores": [[1, NaN], [1, 2]]}', b'{"scores": [[1, "2"], [1, 2]]}'],
)
def test_a_damaged_calibration_is_made_again(folder, damage):
    heads = heads_of(tiny_model())
    (path,) = folder.rglob("*.json")
    whole = path.read_bytes()
    path.write_bytes(damage)
    assert heads_of(tiny_model()) == heads and path.read_bytes() == whole


def test_a_folder_that_cannot_be_written_costs_one_calibration_a_process(folder, measured):
    folder.write_text("a file stands in the way, even of root")
    with pytest.warns(tieredkv.CalibrationWarning, match="cannot keep the calibration"):
        assert heads_of(tiny_model()) == heads_of(tiny_model()) and len(measured) == 1
    with pytest.raises(tieredkv.StateError, match="cannot keep the calibration .* TIEREDKV_CACHE"):
        hf.calibrate(tiny_model())


def test_a_calibration_that_another_process_kept_meanwhile_stands(folder, monkeypatch):
    def measure(model, architecture):
        calibrations.keep(architecture.fingerprint, [[0, 0], [0, 9]])
        return [[9, 0], [0, 0]]

    monkeypatch.setattr(calibration, "measure", measure)
    assert heads_of(tiny_model()) == heads_of(tiny_model()) == ((), (1,))


def test_processes_that_write_at_once_always_leave_a_whole_file(folder):
    script = """
import sys
from tieredkv import calibrations
for _ in range(100):
    calibrations.keep("model", [[float(sys.argv[1])] * 5000])
    assert len(set(calibrations.find("model", [5000])[0])) == 1
"""
    processes = [subprocess.Popen([sys.executable, "-c", script, number]) for number in "12"]
    assert [process.wait() for process in processes] == [0, 0]
    assert [path.name for path in (folder / "calibrations").iterdir()] == ["model.v1.json"]


@pytest.mark.parametrize("tokens", [50, 300])
def test_a_state_opens_without_the_calibration_that_it_was_made_with(folder, measured, tokens, tmp_path):
    model = tiny_model()
    cache = tieredkv.attach(model, "adaptive:budget=128")
    logits_of(model, random_ids(tokens), cache)
    cache.save(tmp_path / "state")
    (path,) = folder.rglob("*.json")
    path.write_text(json.dumps({"scores": [[1 / x for x in row] for row in json.loads(path.read_text())["scores"]]}))
    assert tieredkv.attach(model, "budget=128").memory.budgets != cache.memory.budgets
    loaded = [tieredkv.load(model, tmp_path / "state")]
    path.unlink()
    loaded.append(tieredkv.load(model, tmp_path / "state"))
    expected = logits_of(model, random_ids(500), cache)
    assert all(torch.equal(logits_of(model, random_ids(500), each), expected) for each in loaded)
    assert len(measured) == 1


def test_pinning_and_resetting_keep_the_retrieval_heads(folder):
    cache = tieredkv.attach(tiny_model(), "budget=256,heads=retrieval")
    before = cache.memory.budgets
    cache.pin(100)
    cache.reset()
    assert cache.memory.budgets.retrieval_heads == before.retrieval_heads
    assert cache.memory.budgets.most_slots(RETRIEVES) < before.most_slots(RETRIEVES)


def test_heads_whose_window_is_too_short_to_score_are_never_chosen(folder):
    model = tiny_model("mistral", sliding_window=300)
    budgets = tieredkv.attach(model, "adaptive:budget=256").memory.budgets
    assert budgets.retrieval_heads == ((), ())
    mixed = tiny_model(
        "gemma3_text", head_dim=16, sliding_window=300, layer_types=["sliding_attention", "full_attention"]
    )
    assert heads_of(mixed, "adaptive:budget=256") == ((), (0, 1))


def test_no_bank_is_given_more_slots_than_a_window_can_fill(folder):
    model = tiny_model("mistral", sliding_window=1100, max_position_embeddings=2048)
    budgets = tieredkv.attach(model, "budget=1024,heads=retrieval").memory.budgets
    assert any(budgets.retrieval_heads) and budgets.most_slots(RETRIEVES) == budgets.most_slots(MERGES) == 1100


def test_a_calibration_that_is_not_finite_is_not_kept(folder):
    model = tiny_model()
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, out: out * torch.nan)
    with pytest.warns(tieredkv.CalibrationWarning, match="not finite"):
        assert heads_of(model) == ((), ()) and not folder.exists()
    with pytest.raises(tieredkv.StateError, match="not finite"):
        hf.calibrate(model)
