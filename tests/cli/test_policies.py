"""A researcher's policy in a loose file."""

import json
from pathlib import Path

import pytest

import tieredkv
from tests.evaluate.folders import save_model_and_text
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.cli import policies
from tieredkv.memory.policies import registry

EXAMPLE = """
from dataclasses import dataclass

import tieredkv


@dataclass(frozen=True)
class Heavy(tieredkv.BudgetedPolicy):
    name = "heavy"
    merges = False
    attention_decay = 1.0

    def score(self, slots, layer):
        return slots.attention if layer else -slots.age
"""


@pytest.fixture(autouse=True)
def _policies(monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", dict(registry._POLICIES))
    monkeypatch.setattr(policies, "_files", {})


def test_it_is_compared_run_and_resumed_from_its_file(command, tmp_path):
    folder, text = save_model_and_text(tmp_path)
    Path("My Rule.py").write_text(EXAMPLE)
    done = command("compare", text, "--model", folder, "--length", 300, "--memory", "My Rule.py:budget=90", "--json")
    (row,) = json.loads(done.out)["memories"]
    assert row["memory"] == "heavy:budget=90" and row["counts"]["deaths"] and row["kl"] > 0

    options = "--model", folder, "--memory", "My Rule.py:budget=90", "--state", "state.tkv", "--archive", "off"
    assert command("run", "-", *options, stdin=b"The value of the object. " * 60).code == 0
    del registry._POLICIES["heavy"]
    refused = command("run", "-", "--state", "state.tkv", stdin=b"More.")
    assert refused.code == 1 and "no memory 'heavy'" in refused.err and "--memory FILE.py" in refused.err
    assert "heavy:budget=90" in command("inspect", "state.tkv", "--memory", "My Rule.py").out
    assert command("run", "-", *options, stdin=b"More.").code == 0


def test_two_files_cannot_give_one_name(command, tmp_path):
    folder, text = save_model_and_text(tmp_path)
    for name in ("a.py", "b.py"):
        Path(name).write_text(EXAMPLE)
    done = command("compare", text, "--model", folder, "--memory", "a.py:budget=90", "--memory", "b.py:budget=100")
    assert done.code == 1 and "a.py both name their policy 'heavy'" in done.err


@pytest.mark.parametrize(
    ("source", "cause"),
    [(None, "No such file"), ("x = 1", "defines 0"), ("def", "SyntaxError"), ("import nothing_here", "nothing_here")],
)
def test_a_file_that_gives_no_policy_is_named_in_one_line(command, source, cause):
    if source:
        Path("rule.py").write_text(source)
    done = command("run", "--prompt", "Hello", "--memory", "rule.py")
    assert done.code == 1 and cause in done.err and "rule.py" in done.err and done.err.count("\n") == 1


def test_the_library_and_so_a_state_cannot_name_a_file(tmp_path):
    (tmp_path / "rule.py").write_text("raise SystemExit")
    with pytest.raises(tieredkv.SpecError, match="no memory"):
        tieredkv.attach(tiny_model(), str(tmp_path / "rule.py"))


def test_score_sees_its_layer_and_all_the_attention_that_a_slot_has_had(monkeypatch):
    exec(EXAMPLE, names := {"__name__": __name__})
    heavy, seen = tieredkv.register_policy(names["Heavy"]), {}
    monkeypatch.setattr(
        heavy, "score", lambda self, slots, layer: seen.setdefault(layer, []).append(slots) or slots.attention
    )
    model = tiny_model()
    logits_of(model, random_ids(320), tieredkv.attach(model, "heavy:budget=90"))
    assert seen.keys() == {0, 1}
    for first, *_, last in seen.values():
        assert (last.attention.amax(1) > first.attention.amax(1)).all()
