import gc
import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tieredkv
from tests.hf.test_formats import FIXTURES, IDS, fixed_model
from tests.models import divergence, logits_of, random_ids, tiny_model
from tests.stream.vocabularies import PROSE, tokenizer_of
from tieredkv import calibrations, tuned
from tieredkv.cli.loading import chosen_memory, load_model
from tieredkv.train import folder, learner, objective, tuning
from tieredkv.train.corpus import Corpus
from tieredkv.train.optimiser import DampedAdam

SPEC = "tiered:e=4,m=12"
SMALL = {"steps": 4, "length": 64, "chunk": 32}


def tune(saved, out, memory=SPEC, text=PROSE[:6000], **options):
    return tieredkv.tune(*load_model(saved[0]), text, out, memory, **SMALL | options)


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


@pytest.mark.parametrize(
    ("memory", "options"),
    [
        (SPEC, {}),
        (SPEC, {"loss": "next-token", "length": 600, "chunk": 300, "steps": 3}),  # past the trained length
        (
            "adaptive:budget=80",
            {"all_weights": True, "length": 160, "loss": "next-token", "learning_rate": 1e-3, "steps": 4},
        ),
    ],
)
def test_tuning_helps_and_the_stock_loaders_open_its_folder(saved, tmp_path, memory, options):
    result = tune(saved, tmp_path, memory, **{"steps": 12} | options)
    record, measure = tuned.read(tmp_path), "cross_entropy" if "loss" in options else "kl"
    assert record == result.record and record.after[measure] < record.before[measure]
    assert not (tmp_path / folder.CHECKPOINT).exists() and (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")

    ids = random_ids(40)
    expected = logits_of(result.model, ids)
    assert divergence(logits_of(load_model(saved[0])[0], ids), expected) > 1e-6
    opened = [AutoModelForCausalLM.from_pretrained(tmp_path), load_model(str(tmp_path))[0]]
    if not options.get("all_weights"):
        opened.append(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path))
    for model in opened:
        torch.testing.assert_close(logits_of(model, ids), expected, atol=1e-4, rtol=0)


def test_distillation_of_all_weights_keeps_an_untuned_teacher(saved, tmp_path):
    record = tune(saved, tmp_path, all_weights=True, learning_rate=1e-3).record
    assert record.after["full"] == record.before["full"] and record.after["short"] != record.before["short"]


def test_a_tuned_model_keeps_the_retrieval_heads_that_it_was_tuned_with(saved, tmp_path):
    tune(saved, tmp_path, "adaptive:budget=80,heads=retrieval", length=128, chunk=128, steps=1)
    record = json.loads((tmp_path / tuned.FILE).read_text())
    assert record["calibration"]
    (tmp_path / tuned.FILE).write_text(json.dumps(record | {"calibration": [[0, 1], [0, 0]]}))
    assert tieredkv.attach(load_model(str(tmp_path))[0], "budget=80").memory.budgets.retrieval_heads == ((1,), ())


def test_checkpointing_changes_nothing_and_the_chunk_does(saved, tmp_path):
    plain, checkpointed, cut = (
        tune(saved, tmp_path / str(index), **options).record.losses
        for index, options in enumerate(({}, {"gradient_checkpointing": True}, {"chunk": 4}))
    )
    assert checkpointed == pytest.approx(plain, abs=1e-6)
    assert cut[0] == pytest.approx(plain[0], abs=1e-5) and cut[-1] != pytest.approx(plain[-1], abs=1e-5)


@pytest.mark.parametrize("stopped_in", ["step", "publish"])
def test_a_stopped_run_resumes_to_the_same_result(saved, tmp_path, monkeypatch, stopped_in):
    monkeypatch.setattr(tuning, "SAVING_SHARE", 1)
    tune(saved, tmp_path / "whole")
    step, taken = learner.Learner.step, []

    def stop_at_the_third(self, number, *arguments):
        taken.append(number)
        if taken == [0, 1, 2] and stopped_in == "step":
            raise KeyboardInterrupt
        return step(self, number, *arguments)

    def stop_half_way(out, write):
        (out / "adapter_config.json").write_text("{}")
        raise KeyboardInterrupt

    monkeypatch.setattr(learner.Learner, "step", stop_at_the_third)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "publish", stop_half_way)
        tieredkv.tune(*(loaded := load_model(saved[0])), PROSE[:6000], tmp_path / "cut", SPEC, **SMALL)
    (tmp_path / "cut" / ".0.tieredkv-draft").write_text("half a checkpoint")
    left = contents(tmp_path / "cut")
    with pytest.raises(tieredkv.StateError, match="differs in its seed and text"):
        tune(saved, tmp_path / "cut", text=PROSE[:7000], seed=1)
    assert contents(tmp_path / "cut") == left

    loaded = loaded if stopped_in == "step" else load_model(saved[0])  # as in a notebook, or in a new process
    tieredkv.tune(*loaded, PROSE[:6000], tmp_path / "cut", SPEC, **SMALL)
    assert taken == ([0, 1, 2, 2, 3] if stopped_in == "step" else [0, 1, 2, 3])
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


@pytest.mark.parametrize(("memory", "lengths"), [(SPEC, [400, 200, 100, 200]), ("sink:4,44", [400, 200, 160, 200])])
def test_steps_take_turns_at_lengths_that_all_overfill_the_memory(saved, tmp_path, monkeypatch, memory, lengths):
    read = []
    monkeypatch.setattr(learner.Learner, "step", lambda self, number, rows, rate: read.append(rows.shape[1] - 1) or 1.0)
    tune(saved, tmp_path, memory, length=400, chunk=400, steps=8)
    assert read == 2 * lengths


def test_a_longer_sequence_holds_no_more_tensors(saved, tmp_path, monkeypatch):
    """They are weighed at the last chunk, which has one token."""
    cross_entropy, held = objective._cross_entropy, []

    def weigh(logits, following):
        if logits.requires_grad and following.shape[1] == 1:
            gc.collect()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_floating_point()]
            held.append(sum(each.nbytes for each in tensors))
        return cross_entropy(logits, following)

    def keep(tensor):
        return tensor.detach()  # the collector sees what autograd saves only if it is a Python object

    monkeypatch.setattr(objective, "_cross_entropy", weigh)
    for length in (65, 65 + 32, 641):  # the first run fills the library's caches
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
            tune(saved, tmp_path / str(length), loss="next-token", length=length, steps=1)
    assert 0 < held[2] <= held[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_the_divergence_and_its_gradient_are_those_of_torch(dtype, tolerance):
    taught, logits = (3 * torch.randn(2, 2, 19, 50)).to(dtype)
    ours, theirs = (logits.clone().requires_grad_() for _ in range(2))
    predicted, expected = (each.log_softmax(-1, dtype=torch.float32) for each in (theirs, taught))
    losses = objective.Divergence.apply(taught, ours), F.kl_div(predicted, expected, reduction="sum", log_target=True)
    (0.3 * sum(losses)).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(ours.grad, theirs.grad, atol=tolerance, rtol=0)


def test_a_feature_with_a_large_gradient_takes_a_short_step():
    sizes = torch.tensor([0.0, 0.0, 0.0, 0.5, 1.0, 100.0])  # the median leaves out those with no gradient
    a, b, unused = (torch.zeros(shape, requires_grad=True) for shape in ((2, 6), (6, 2), (6, 2)))
    a.grad, b.grad = sizes.repeat(2, 1), 7 * sizes.repeat(2, 1).T.contiguous()
    DampedAdam({"x.lora_A": a, "x.lora_B": b, "y.lora_B": unused}, lr=1.0).step()
    for moved in (*a, *b.T):
        assert moved.tolist() == pytest.approx([0, 0, 0, -1, -1, -0.01], abs=1e-6)


def test_held_out_text_is_never_learnt_from():
    corpus = Corpus(tokenizer_of("marker-first"), torch.arange(5, 1000), 20)
    drawn = torch.cat([corpus.batch(0, step, 50) for step in range(50)])
    assert corpus.held_out.shape == (4, 21) and drawn[:, 1:].max() == corpus.held_out[:, 1:].min() - 1
    assert (drawn[:, 0] == 1).all() and (corpus.held_out[:, 0] == 1).all()  # the BOS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "A few words.", "length": None}, "too short to fill tiered:e=4,m=12: it has"),
        ({"text": PROSE[:500], "length": 400}, "too short for a length of 400"),
        ({"length": 20}, "does not fill"),
        ({"length": 600}, "only the next-token loss"),
        ({"memory": "sink:4,600", "length": None}, "that fill sink:4,600 are more than"),
        ({"memory": "exact"}, "nothing to distil"),
        ({"steps": 0}, "steps must be"),
        ({"learning_rate": float("nan")}, "learning rate"),
        ({"loss": "mse"}, "distill or next-token"),
        ({"epochs": 2}, "no option epochs"),
        ({"text": [b"bytes"]}, "as strings"),
        ({"text": None}, "as strings"),
    ],
)
def test_bad_input_is_named_and_makes_no_folder(saved, tmp_path, options, message):
    with pytest.raises(tieredkv.InputError, match=message):
        tune(saved, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_loss_that_is_not_finite_writes_no_result(saved, tmp_path):
    with pytest.raises(tieredkv.StateError, match="not finite at step 2"):
        tune(saved, tmp_path, learning_rate=1e30)
    assert list(contents(tmp_path)) == [folder.CHECKPOINT]
    assert all(each.isfinite().all() for each in load_file(tmp_path / folder.CHECKPOINT).values())


@pytest.mark.parametrize(
    ("name", "message"),
    [("notes.txt", "holds notes.txt"), (tuned.FILE, "finished run"), (folder.CHECKPOINT, "damaged")],
)
def test_a_folder_that_holds_something_else_is_left_alone(saved, tmp_path, name, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(tieredkv.StateError, match=message):
        tune(saved, tmp_path)
    with pytest.raises(tieredkv.StateError, match="Not a directory"):
        tune(saved, tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize(("version", "budget"), [(1, 80), (2, 130)])
def test_an_adapter_of_each_format_opens(tmp_path, monkeypatch, version, budget):
    monkeypatch.setattr(calibrations, "_inheritances", {})
    fixed_model().save_pretrained(tmp_path / "base")
    tokenizer_of().save_pretrained(tmp_path / "base")
    adapter = shutil.copytree(FIXTURES / f"tuned-{version}", tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": str(tmp_path / "base")})
    )
    assert chosen_memory(None, str(adapter)) == f"adaptive:budget={budget},bits=8/4"
    model = load_model(str(adapter))[0]
    assert bool(tieredkv.attach(model, "budget=130").memory.budgets.scorer) == (version > 1)
    logits = logits_of(model, IDS[:, :50])
    assert logits[0, -1, :8].tolist() == pytest.approx(json.loads((adapter / "logits.json").read_text()), abs=1e-4)


@pytest.mark.parametrize("all_weights", [False, True])
def test_a_tower_for_images_is_not_tuned(tmp_path, all_weights):
    """Several processes would wait for its gradients."""
    model = tiny_model("gemma3", head_dim=16, vocab_size=len(tokenizer := tokenizer_of()))
    result = tieredkv.tune(model, tokenizer, PROSE[:3000], tmp_path, SPEC, all_weights=all_weights, steps=1, length=64)
    learning = [name for name, weight in result.model.named_parameters() if weight.requires_grad]
    assert learning and all("language_model" in name or "lm_head" in name for name in learning)


def test_auto_tunes_with_a_budget_that_a_sequence_can_fill(tmp_path):
    model = tiny_model(vocab_size=len(tokenizer := tokenizer_of("bytes")), max_position_embeddings=2048)
    record = tieredkv.tune(model, tokenizer, PROSE * (1 + 9000 // len(PROSE)), tmp_path, steps=1, length=1000).record
    assert record.memory == "adaptive:budget=1024,pins=4,bits=auto,heads=calibrated"
