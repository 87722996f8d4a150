"""Fitting a scorer, and what a model does with one."""

import json
import re
from pathlib import Path

import pytest
import torch

import tieredkv
from tests.evaluate.folders import save_model_and_text
from tests.models import divergence, logits_of, random_ids
from tests.state.edits import contents, forged
from tests.stream.vocabularies import PROSE, model_for, tokenizer_of
from tieredkv import calibrations, tuned
from tieredkv.cli.loading import load_model
from tieredkv.fit import corpus, regression, teacher
from tieredkv.fit.scorers import fit_scorer
from tieredkv.memory.layout import Layout
from tieredkv.memory.policies.head_budgets import LEARNED, HeadBudgets
from tieredkv.progress import progress_bar
from tieredkv.runtimes.base import runtime_of
from tieredkv.runtimes.sizing import scorer_of
from tieredkv.runtimes.transformers import calibration
from tieredkv.runtimes.transformers.runtime import TransformersRuntime
from tieredkv.torch import reference, scores
from tieredkv.torch.slots import Tokens

SPEC = "adaptive:budget=100"


def new_runtime(**options):
    tokenizer = tokenizer_of()
    return runtime_of(model_for(tokenizer, **{"max_position_embeddings": 512} | options), tokenizer)


@pytest.fixture
def fitted(monkeypatch):
    fit_scorer(runtime := new_runtime())
    monkeypatch.delattr(calibration, "measure")  # a model with a scorer needs nothing else
    return runtime.model


def test_the_teacher_gives_the_stock_models_greatest_attention():
    runtime = new_runtime(attn_implementation="eager")
    ids, values = random_ids(400)[0].tolist(), []
    model, passage = runtime.new_cache("exact").architecture, corpus.Passage(ids[:120], ids[120:])
    (lesson,) = teacher.teach(runtime.calibrator(model).read, model, [passage], progress_bar(False))
    runtime.model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *given: values.append(given[2]))
    with torch.no_grad():
        attention = runtime.model(torch.tensor([ids]), output_attentions=True).attentions[1][0]
    sizes = values[0][0, 4:120].unflatten(1, (2, -1)).norm(dim=-1).T
    expected = attention[:, 120:, 4:120].unflatten(0, (2, -1)).amax((1, 2)) * sizes / sizes.mean(1, True)
    torch.testing.assert_close(torch.from_numpy(lesson.targets[2:]), expected.log(), atol=0.02, rtol=0)


def test_the_regression_learns_what_is_not_linear_through_large_constant_dimensions():
    vectors = torch.randn(2, 6000, 16, generator=torch.Generator().manual_seed(0))
    targets = vectors[..., 1] - 2 * vectors[..., 2].abs() - torch.tensor([[3], [6]])
    vectors[..., 0] += 300
    scorer = regression.regress(
        [teacher.Lesson(vectors[:, :5000].numpy(), targets[:, :5000].numpy(), torch.ones(len(vectors), 1).numpy())],
        0,
        progress_bar(False),
    )
    budgets, heads = HeadBudgets((((LEARNED, 1),) * 2,), scorer.serialised()), torch.arange(2)
    tokens = Tokens(*vectors[:, 5000:].chunk(2, -1), range(1000), 0 * heads, heads, None, None)
    assert (scores.predicted(budgets, tokens) - targets[:, 5000:]).square().mean() < 0.1 * targets[0].var()
    assert (scorer.shares[0] >= scorer.shares[1]).all() and (scorer.shares[0] - scorer.shares[1]).max() > 0.5


@pytest.mark.parametrize("texts", [[], ["Zebra quartz. " * 20], ["Zebra quartz. " * 9000, "Yak onyx. " * 9000]])
def test_the_passages_are_the_users_text_as_far_as_it_goes(texts):
    runtime = new_runtime()
    drawn = corpus.passages(runtime, runtime.new_cache("exact").architecture, texts, 0, progress_bar(False))
    shown = [runtime.tokenizer.decode(each.text) for each in drawn]
    assert len(drawn) == 3 and all(len(text) > 150 and len(text) + len(again) <= 512 for text, again in drawn)
    assert any("quartz" in each for each in shown) == bool(texts)
    assert any("onyx" in each for each in shown) == (len(texts) > 1)


def test_every_budget_is_filled_with_sizes_of_many_kinds(fitted):
    for budget in (100, 137, 300):
        cache = tieredkv.attach(fitted, f"budget={budget}")
        logits_of(fitted, random_ids(400), cache)
        assert 0.97 < cache.nbytes / (budget * 512) <= 1
        assert (
            cache.memory.budgets.learned and len({each for layer in cache.memory.budgets.layers for each in layer}) > 2
        )
    cache = cache.emptied()
    cache.pin(150)
    logits_of(fitted, random_ids(400), cache)
    assert cache.memory.budgets.learned and 0.97 < cache.nbytes / (300 * 512) <= 1


@pytest.mark.parametrize("heads", ["calibrated", "retrieval", "uniform"])
def test_pinning_in_steps_gives_the_sizes_of_pinning_at_once(fitted, tmp_path, heads):
    runtime = TransformersRuntime(fitted, tokenizer_of(), [[1, 0], [0, 2]])
    once, stepwise = (runtime.new_cache(f"budget=300,heads={heads}") for _ in range(2))
    once.pin(150)
    for tokens in range(10, 151, 10):
        stepwise.save(tmp_path / "state")
        stepwise = tieredkv.load(fitted, tmp_path / "state")
        stepwise.pin(tokens)
    assert stepwise.memory.budgets == once.memory.budgets


def test_the_kernels_and_the_reference_keep_the_same_tokens(fitted, monkeypatch):
    fast, plain, ids = *(tieredkv.attach(fitted, SPEC + ",bits=16") for _ in range(2)), random_ids(700)
    plain.memory.use_kernels = False
    expected = logits_of(fitted, ids, plain)
    monkeypatch.delattr(reference, "step")
    assert divergence(expected, logits_of(fitted, ids, fast, [500] + [1] * 200)) < 1e-5
    assert fast.counts == plain.counts and fast.counts["deaths"] + fast.counts["merges"] > 1000


def test_one_scorer_serves_every_dtype_and_no_other_weights(fitted, monkeypatch):
    for dtype in (torch.float16, torch.bfloat16):
        assert tieredkv.attach(new_runtime().model.to(dtype), "budget=200").memory.budgets.scorer
    monkeypatch.setattr(calibration, "measure", lambda *_: [[1, 0], [0, 2]], raising=False)
    assert not tieredkv.attach(new_runtime(seed=1).model, SPEC).memory.budgets.scorer


def test_a_state_continues_bit_for_bit_without_the_scorers_file(fitted, tmp_path):
    cache = tieredkv.attach(fitted, SPEC)
    logits_of(fitted, random_ids(30), cache)
    cache.save(path := tmp_path / "state")
    calibrations.scorer_path(cache.architecture.checkpoint).unlink()
    loaded = tieredkv.load(fitted, path)
    assert torch.equal(logits_of(fitted, random_ids(600), loaded), logits_of(fitted, random_ids(600), cache))

    header, tensors = contents(path)
    for scorer in ({}, {"scorer": tensors["scorer"][:-1]}, {"scorer": tensors["scorer"].bfloat16()}):
        path.write_bytes(forged(header, {"arena.0": tensors["arena.0"]} | scorer))
        with pytest.raises(tieredkv.StateError, match="damaged"):
            tieredkv.load(fitted, path)


def test_a_damaged_scorer_is_passed_over(fitted, monkeypatch):
    path = calibrations.scorer_path(tieredkv.attach(fitted).architecture.checkpoint)
    path.write_bytes(path.read_bytes()[:-9])
    monkeypatch.setattr(calibration, "measure", lambda *_: [[1, 0], [0, 2]], raising=False)
    with pytest.warns(UserWarning, match=f"{path.name} is not used"):
        assert tieredkv.attach(fitted, SPEC).memory.budgets.retrieval_heads == ((0,), (1,))


def test_a_folder_that_cannot_be_written_is_refused_before_the_fit(tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("")
    monkeypatch.delattr(corpus, "_stretches")
    with pytest.raises(tieredkv.StateError, match="Not a directory"):
        fit_scorer(new_runtime())


def test_scores_in_the_place_of_the_kept_ones_do_not_displace_the_scorer(fitted):
    runtime = TransformersRuntime(fitted, tokenizer_of(), [[1, 0], [0, 2]])
    assert runtime.new_cache(SPEC).memory.budgets.scorer
    assert runtime.new_cache(SPEC + ",heads=retrieval").memory.budgets.retrieval_heads == ((0,), (1,))


def test_the_manual_names_the_scorers_that_ship():
    manual = (Path(__file__).parents[2] / "docs" / "command.md").read_text("utf-8")
    named = re.split(", | and ", re.search(r"Scorers ship for (.*?)\. ", " ".join(manual.split()))[1])
    assert sorted(named) == sorted(path.name.rsplit(".", 3)[0] for path in calibrations.SHIPPED.iterdir())


def test_the_command_fits_on_files_and_says_how_until_then(command, tmp_path):
    folder, text = save_model_and_text(tmp_path)
    assert "calibrate --fit" in command("calibrate", "--model", folder).err
    assert "takes one file" in command("calibrate", text, text, "--model", folder).err
    done = command("calibrate", "--fit", text, text, "--model", folder, "--memory", SPEC, "--plot", "map.png")
    assert done.code == 0 and Path(re.search(r"kept in (.*)", done.err)[1]).stat().st_size and Path("map.png").exists()
    budgets = tieredkv.attach(load_model(folder)[0], SPEC).memory.budgets
    assert (
        re.findall(r"\[(\d+)\]", done.out) == [str(budgets.layers[at][head][1]) for at, head in budgets.learned] != []
    )
    again = command("calibrate", "--model", folder, "--memory", SPEC)
    assert "--fit" not in again.err and again.out == done.out


def test_a_tuned_model_takes_its_scorer_along(tmp_path):
    folder, out = save_model_and_text(tmp_path)[0], tmp_path / "tuned"
    fit_scorer(runtime_of(*(loaded := load_model(folder))))
    before = tieredkv.attach(loaded[0], SPEC)
    tieredkv.tune(
        *loaded, PROSE[:6000], out, SPEC, steps=1, length=128, chunk=128, all_weights=True, learning_rate=0.01
    )
    calibrations.scorer_path(before.architecture.checkpoint).unlink()
    calibrations._inheritances.clear()
    after = tieredkv.attach(load_model(str(out))[0], SPEC)
    assert (
        after.architecture.checkpoint != before.architecture.checkpoint
        and after.memory.budgets == before.memory.budgets
    )
    assert json.loads((out / tuned.FILE).read_text())["format"] == 2


@pytest.mark.parametrize("has_scorer", [False, True])
def test_an_adapter_is_held_to_what_it_was_tuned_with_when_its_base_is_fitted(command, tmp_path, has_scorer):
    folder, out = save_model_and_text(tmp_path)[0], tmp_path / "tuned"
    base = runtime_of(*load_model(folder))
    if has_scorer:
        fit_scorer(base)
    before = base.new_cache(SPEC).memory.budgets
    tieredkv.tune(*load_model(folder), PROSE[:6000], out, SPEC, steps=1, length=128, chunk=128, learning_rate=0.01)
    refitted = fit_scorer(base, seed=1)
    calibrations._inheritances.clear()
    assert tieredkv.attach(load_model(str(out))[0], SPEC).memory.budgets == before

    refused = command("calibrate", "--fit", "--model", out, "--dtype", "bfloat16")
    assert refused.code == 1 and "the model that it was made from" in refused.err
    (out / tuned.FILE).unlink()  # any other adapter takes its base's
    for dtype in ("float32", "bfloat16"):
        assert scorer_of(tieredkv.attach(load_model(str(out), None, dtype)[0], "exact").architecture) == refitted


def test_the_novelty_that_a_fit_goes_by_is_that_of_the_reference():
    keys, values = torch.randn(2, 3, 40 * 16, 8, generator=torch.Generator().manual_seed(0)) + 1
    heads, layout = torch.arange(3), Layout(pins=0, ring=16, block=16)
    expected = scores.novelty(Tokens(keys, values, range(40 * 16), heads, heads, torch.zeros(3, 8 + 4), layout))
    got = torch.from_numpy(regression.novelty(keys.numpy(), values.numpy())).float()
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)
