"""A researcher's own policy: the manual's example, registered by a call and by an entry point."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import tieredkv
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.evaluate.comparison import compare
from tieredkv.memory.policies import registry
from tieredkv.memory.policies.adaptive import Adaptive
from tieredkv.memory.policies.budgeted import Evict
from tieredkv.memory.rules import ClusterRule, FoldRule, WindowRule, is_safe

MANUAL = (Path(__file__).parents[2] / "docs" / "memories.md").read_text()
EXAMPLE = next(code for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "def choose" in code)
ENTRY_POINT = re.search(r'\[project.entry-points."(.*)"\]\n(.*) = "(.*)"', MANUAL).expand(r"[\1]\n\2 = \3\n")


@pytest.fixture(autouse=True)
def forget_policies(monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", dict(registry._POLICIES))
    yield
    sys.modules.pop("my_package", None)


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "my_package.py").write_text(EXAMPLE)
    (about := tmp_path / "my_package-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-package\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(ENTRY_POINT)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_example_works_in_attach_compare_and_saved_states(package):
    model, ids = tiny_model(), random_ids(400)
    cache = tieredkv.attach(model, "nearest:budget=128,norm=1")
    got = logits_of(model, ids, cache)
    assert cache.counts["merges"] and cache.nbytes <= 128 * 512
    assert divergence(got, logits_of(model, ids, tieredkv.attach(model, "nearest:budget=128"))) > 1e-4
    assert compare(model, ids[0], ["nearest:budget=128"]).memories[0].kl[-100:].mean() > 0

    cache.save(package / "state")
    del registry._POLICIES["nearest"]
    loaded = tieredkv.load(model, package / "state")
    assert loaded.spec == "nearest:budget=128,norm=1.0"
    assert torch.equal(logits_of(model, ids, loaded), logits_of(model, ids, cache))


def test_a_package_that_fails_to_import_is_named_and_harms_no_other_memory(package):
    (package / "my_package.py").write_text("import no_such_module")
    assert tieredkv.attach(tiny_model(), "sink:4,60").spec == "sink:4,60"
    with pytest.raises(tieredkv.SpecError, match="my_package:Nearest.*no_such_module"):
        tieredkv.attach(tiny_model(), "nearest")


def test_a_subclass_runs_its_own_choice_and_a_wrong_one_is_caught():
    @tieredkv.register_policy
    @dataclass(frozen=True)
    class Twice(Adaptive):
        name = "twice"

        def choose(self, slots, surplus, probes):
            return torch.zeros(len(probes), surplus, dtype=torch.long), None

    model = tiny_model()
    with pytest.raises(ValueError, match="twice must choose .* distinct slots"):
        logits_of(model, random_ids(400), tieredkv.attach(model, "twice:budget=128,heads=uniform"))


@pytest.mark.parametrize(("name", "message"), [("adaptive", "built-in"), ("My Policy", "lower case")])
def test_a_name_that_cannot_work_is_refused(name, message):
    policy = dataclass(frozen=True)(type("Mine", (tieredkv.BudgetedPolicy,), {"name": name}))
    with pytest.raises(tieredkv.SpecError, match=message):
        tieredkv.register_policy(policy)


def coldest(self, slots, surplus, probes):
    return slots.heat.argsort(dim=1, stable=True)[:, :surplus], None


@pytest.mark.parametrize(
    "members",
    [
        {"kernel_rule": lambda self, shape, layout: FoldRule(False, 1 << 40, 1 << 40, 0)},
        {"planned": lambda self, *args: Evict.planned(self, *args)},
        {"choose": coldest, "rule": "coldest", "score_tokens": None, "score_life": 0, "register_count": 3},
    ],
)
def test_no_method_of_an_outside_policy_reaches_a_kernel(members):
    tieredkv.register_policy(dataclass(frozen=True)(type("Mine", (Evict,), {"name": "mine", **members})))
    model, ids = tiny_model(), random_ids(200)
    cache, usual = tieredkv.attach(model, "mine:budget=96"), tieredkv.attach(model, "evict:budget=96")
    usual.memory.use_kernels = False
    got = logits_of(model, ids, cache)
    assert cache.counts["deaths"] and torch.equal(got, logits_of(model, ids, usual))


@pytest.mark.parametrize("rule", [(1.0,), WindowRule(), FoldRule(True, 0, 0, 1), ClusterRule(0.0, 0.0, 1.0, 0.0)])
def test_the_kernels_decline_a_rule_that_its_layout_has_no_room_for(rule):
    (plan,) = tieredkv.attach(tiny_model(), "evict:budget=96").memory.plans[0]
    assert is_safe(plan.policy.kernel_rule(plan.shape, plan.layout), plan.layout) and not is_safe(rule, plan.layout)
