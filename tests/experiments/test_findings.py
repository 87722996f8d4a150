import json

import findings
import plan
import pytest
import train_small

from tests.models import tiny_model
from tieredkv.memory.spec import parse

PLAN = {"exactness": [plan.SINK], "probe": [plan.SINK], "validation": [plan.STOCK, plan.SINK], "stream": [plan.SINK]}


@pytest.fixture
def command(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "PLAN", PLAN)
    monkeypatch.setattr(findings, "STREAM_LENGTH", 256)
    monkeypatch.setattr(findings, "PROBE_PASSAGES", 2)
    tokenizer = train_small.train_tokenizer(text_file.read_text(encoding="utf-8"))
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=256).save_pretrained(tmp_path / "model")
    return [str(tmp_path / "model"), str(text_file), str(tmp_path / "results.json"), "--seeds=2", "--passages=2"]


def test_the_plan_names_each_memory_in_one_way():
    names = {name for names in plan.PLAN.values() for name in names} - {plan.STOCK}
    assert len({str(parse(name)) for name in names}) == len(names)
    assert str(parse(plan.BEST)) == str(parse("tiered:e=16,m=64,nerode=32,tau=0.2,tv=0.05,merge=sum,g=0"))


def test_a_stopped_run_resumes_and_repeats_nothing(command, tmp_path, monkeypatch):
    measure, done = findings.measure, []

    def stop_at_the_third(kind, model, ids, spec, setting):
        done.append((kind, spec))
        if len(done) == 3:
            raise KeyboardInterrupt
        return measure(kind, model, ids, spec, setting)

    monkeypatch.setattr(findings, "measure", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        findings.main(command)
    findings.main(command)
    assert done[3:] == [("validation", None), ("validation", plan.SINK), ("stream", plan.SINK)]

    saved = (tmp_path / "results.json").read_text()
    results = json.loads(saved)
    assert {kind: list(results[kind]) for kind in PLAN} == PLAN
    assert results["exactness"][plan.SINK]["difference"] < 1e-4
    assert results["validation"][plan.SINK]["losses"] != results["validation"][plan.STOCK]["losses"]

    with pytest.raises(SystemExit, match="differs in seeds"):
        findings.main([*command, "--seeds=3"])
    assert (tmp_path / "results.json").read_text() == saved


def test_a_short_text_is_refused_before_anything_is_measured(command, tmp_path):
    with pytest.raises(SystemExit, match="too short"):
        findings.main([*command, "--passages=1000"])
    assert not (tmp_path / "results.json").exists()
