"""The scripts run, and can tell a miss. Their targets are for real models, so none is tested here."""

import json

import exactness
import fidelity
import locomo
import long_stream
import per_byte
import per_byte_report
import pytest
import questions
import skimming
from common import verdict

from tests.evaluate.folders import save_model_and_text
from tests.stream.vocabularies import PROSE, TEMPLATE, save_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model_and_text(tmp_path_factory.mktemp("benchmarks"))


def test_a_verdict():
    assert verdict("", 2, at_least=1) and verdict("", 1, at_most=2)
    assert not any([verdict("", 1, at_least=2), verdict("", 2, at_most=1), verdict("", float("nan"), at_most=1)])


@pytest.mark.parametrize(("memory", "met"), [("adaptive:budget=512", True), ("sink:4,60", False)])
def test_exactness(saved, memory, met):
    model, text = saved
    assert exactness.main([text, "--models", model, "--memory", memory]) == met


def test_the_window_does_not_beat_itself(saved, capsys):
    model, text = saved
    arguments = [text, "--model", model, "--memory", "sink:4,252"]
    assert not fidelity.main([*arguments, "--length", "500"])
    assert "sink:4,252: 1 (target: at most 0.5) MISSED" in capsys.readouterr().out
    assert not long_stream.main([*arguments, "--length", "1200", "--stretch", "600"])
    assert capsys.readouterr().out.count("by: 0 (target: at least 0.02) MISSED") == 2


def test_per_byte_resumes_and_its_report_can_tell_a_miss(saved, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tieredkv.evaluate.recall.FACTS", 4)
    model, text = saved
    results, plot = str(tmp_path / "results.json"), tmp_path / "plot.png"
    arguments = [results, text, "--model", model, "--length", "500"]
    per_byte.main(arguments)
    assert capsys.readouterr().out.count("recalled") == 3
    per_byte.main([*arguments, "--beside", "evict:budget=256"])
    assert capsys.readouterr().out.count("recalled") == 1
    with pytest.raises(SystemExit, match="other texts or settings"):
        per_byte.main([*arguments, "--skip", "5"])
    assert not per_byte_report.main([results, "--memory", "sink:4,252", "--plot", str(plot)])
    assert "KL / sink:4,252: 1 (target: at most 0.25) MISSED" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_an_answer_scores_its_share_of_the_content_words():
    assert locomo.score("It was in Leeds, of course.", "the nurse in leeds") == 0.5


def test_a_random_model_is_shown_the_evidence_and_still_misses(tmp_path, capsys):
    model = ["--model", str(save_model(tmp_path, TEMPLATE)), "--memory", "adaptive:budget=256"]
    turns = [{"id": "1", "speaker": "Ann", "text": "I sold my kayak to Odalys."}]
    turns += [{"id": "2", "speaker": "Bo", "text": PROSE[:1500]}]
    asked = [{"question": "Who bought the kayak of Ann?", "answer": "Odalys", "evidence": ["1"], "category": 4}]
    (tmp_path / "data").write_text(json.dumps([{"sessions": [{"date": "May", "turns": turns}], "questions": asked}]))
    out = ["--out", str(tmp_path / "out")]
    assert not questions.main([str(tmp_path / "data"), *model, *out, "--window", "sink:4,252", "--conversations", "0"])
    means = json.loads((tmp_path / "out").read_text())["means"]
    assert (means["single-hop"]["evidence found"], means["single-hop"][questions.BOTH]) == (1, 0)
    assert "MISSED" in capsys.readouterr().out

    (tmp_path / "text").write_text(PROSE)
    assert not skimming.main(
        [str(tmp_path / "text"), *model, *out, "--tokens", "30000", "--facts", "9", "--turns", "3"]
    )
    figures = json.loads((tmp_path / "out").read_text())
    assert figures["facts"]["named"] == {"asked": 8, "found": 8, "right": 0}
    assert figures["turns"]["original first"] == 3
