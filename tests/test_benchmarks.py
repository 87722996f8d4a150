"""The scripts run, and can tell a miss. Their targets are for real models, so none is tested here."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import answers
import documents
import evidence
import exactness
import fidelity
import locomo
import long_stream
import per_byte
import publish
import pytest
import questions
import records
import ruler
import ruler_samples
import ruler_scores
import search
import skimming
import tables
import torch
from common import verdict

from tests.documents.files import read
from tests.evaluate.folders import save_model_and_text
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, save_model, tokenizer_of


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model_and_text(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FOLDER", tmp_path / "results")
    return records.FOLDER


def table(results, benchmark):
    assert str(results.parents[1]) not in (results / f"{benchmark}.json").read_text()
    return tables.render(benchmark, records.load(results, benchmark))


def test_the_page_and_its_plots_agree_with_the_figures():
    assert publish.main(["--check"])


def test_a_changed_figure_is_noticed_and_published(tmp_path):
    results = shutil.copytree(records.FOLDER, tmp_path / "results")
    docs = shutil.copytree(publish.DOCS, tmp_path / "docs")
    kept, picture = records.load(results, "per_byte"), docs / "images" / "per-byte.png"
    kept[f"{publish.PLOTS['per_byte']} | full cache"]["figures"]["MiB"] = 123.4
    records.write(results, "per_byte", kept)
    arguments, before = ["--results", str(results), "--docs", str(docs)], picture.read_bytes()
    assert not publish.main([*arguments, "--check"]) and picture.read_bytes() == before
    assert publish.main(arguments) and publish.main([*arguments, "--check"])
    assert "| full cache | 123.4 |" in (docs / "benchmarks.md").read_text("utf-8") and picture.read_bytes() != before


def test_a_rounded_figure_gains_no_digits():
    assert [tables.digits(each) for each in (7.8, 0.00009, 2.3456, 1718)] == ["7.8", "0.00009", "2.35", "1,718"]


def test_a_verdict():
    assert verdict("", 2, at_least=1) and verdict("", 1, at_most=2)
    assert not any([verdict("", 1, at_least=2), verdict("", 2, at_most=1), verdict("", float("nan"), at_most=1)])


@pytest.mark.parametrize(("memory", "met"), [("adaptive:budget=512", True), ("sink:4,60", False)])
def test_exactness(saved, results, memory, met):
    model, text = saved
    assert exactness.main([text, "--models", model, "--memory", memory]) == met
    assert "| model | ours in pieces" in table(results, "exactness")


def test_the_window_does_not_beat_itself(saved, results, capsys):
    model, text = saved
    arguments = [text, "--model", model, "--memory", "sink:4,252"]
    assert not fidelity.main([*arguments, "--length", "500"])
    assert "sink:4,252: 1 (target: at most 0.5) MISSED" in capsys.readouterr().out
    assert not long_stream.main([*arguments, "--length", "1200", "--stretch", "600"])
    assert capsys.readouterr().out.count("by: 0 (target: at least 0.02) MISSED") == 2
    assert "| text.txt |" in table(results, "fidelity") and "| 600 to 1,200 |" in table(results, "long_stream")


def test_per_byte_replaces_its_own_rows_and_can_tell_a_miss(saved, results, capsys, monkeypatch):
    monkeypatch.setattr("tieredkv.evaluate.recall.FACTS", 4)
    model, text = saved
    arguments = [text, "--model", model, "--length", "500", "--memory", "sink:4,28", "--window", "none"]
    assert not per_byte.main([*arguments, "--beside", "sink:4,60"])
    assert "recalled / full cache: 0 (target: at least 0.7) MISSED" in capsys.readouterr().out
    assert "| sink:4,60 |" in table(results, "per_byte") and "| quoted, of 480 |" in table(results, "per_byte")
    per_byte.main([*arguments, "--reuse"])
    assert "tokens | " not in capsys.readouterr().out
    per_byte.main([*arguments, "--reuse", "--skip", "5"])
    skips = [record["run"]["arguments"]["skip"] for record in records.load(results, "per_byte").values()]
    assert skips == [5, 5, 30_000]
    with pytest.raises(SystemExit, match="different texts"):
        table(results, "per_byte")


@pytest.mark.parametrize("worse", [{}, {"recalled": 69}, {"quoted": 94}, {"kl": {"text": 0.02}}])
def test_at_an_eighth_a_memory_is_held_to_the_released_rule(worse):
    row = {"MiB": 1, "kl": {"text": 0.01}, "recalled": 70, "quoted": 95}
    rows = {tables.FULL: row | {"MiB": 8, "quoted": 100}, "adaptive:heads=retrieval": row, "adaptive": row | worse}
    assert per_byte.judge(rows, "adaptive", None) == (not worse)


@pytest.fixture
def few_words(monkeypatch):
    """On import the harness pairs every adjective with every noun, which takes long and a gigabyte."""
    words = {"nouns": PROSE.split()[:40], "adjectives": PROSE.split()[40:80], "verbs": []}
    monkeypatch.setattr("wonderwords.RandomWord", lambda: SimpleNamespace(_categories=words))


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("task", ruler.TASKS)
def test_a_ruler_sample_has_its_answers_in_the_text_and_its_question_after(few_words, task, chat):
    tokenizer = tokenizer_of("bytes", TEMPLATE)
    first, second = ruler_samples.make(task, tokenizer, 4096, 2, chat)
    assert [first] == ruler_samples.make(task, tokenizer, 4096, 1, chat) and first["digest"] != second["digest"]
    assert all(answer in tokenizer.decode(first["text"]) for answer in first["answers"])
    assert tokenizer.decode(first["question"]).lstrip().startswith(("What", "Question"))


def test_the_harness_runs_ruler_through_a_memory_with_no_network(few_words, tmp_path, monkeypatch):
    monkeypatch.setattr("nltk.download", lambda *_: False)  # as it answers offline
    tokenizer, model = tokenizer_of(), tmp_path / "model"
    words = f"{ruler_samples.NOISE} {import_module('lm_eval.tasks.ruler.vt_utils').TEMPLATE} VAR".split()
    tokenizer.add_tokens([f" {word}" for word in words])  # or vt would search for ever for an example of 500 tokens
    tokenizer.save_pretrained(model)
    model_for(tokenizer).save_pretrained(model)
    import_module("tieredkv.harness")

    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = ["niah_single_1", "niah_multikey_2", "ruler_vt", "ruler_fwe"]
    metadata = {"pretrained": str(model), "max_seq_lengths": [1200]}
    manager = TaskManager(
        include_path=Path(lm_eval.__file__).parent / "tasks/ruler", include_defaults=False, metadata=metadata
    )
    arguments = {"pretrained": str(model), "memory": "sink:4,60"}
    out = lm_eval.simple_evaluate(
        "tieredkv", arguments, tasks, device="cpu", limit=1, task_manager=manager, bootstrap_iters=0
    )
    assert [out["results"][task]["1200,none"] for task in tasks] == [0] * 4


def test_a_ruler_score_is_the_share_of_answers_written():
    tokenizer = tokenizer_of()
    sample = {"question": [1], "answers": ["ABC", "xyz"], "new tokens": 50}
    for text, expected in [("abc, XYZ", 1), ("abc</s>xyz", 0.5), ("ab</s>", 0)]:
        logits = iter(torch.eye(len(tokenizer))[tokenizer.encode(text)])
        assert ruler_scores.score(lambda _, logits=logits: next(logits), tokenizer, sample) == expected


def test_ruler_goes_on_where_it_stopped(tmp_path, results, capsys):
    model = save_model(tmp_path / "model", max_position_embeddings=2048)
    arguments = ["--model", str(model), "--length", "1024", "--tasks", "fwe", "--memory", "sink:4,60"]

    def run(*more):
        assert not ruler.main([*arguments, *more])
        return re.findall(r"^fwe (\d, [^ ]+)", capsys.readouterr().out, re.MULTILINE)

    assert run("--samples", "1") == ["1, full", "1, sink:4,60:"]
    assert run("--samples", "2") == ["2, full", "2, sink:4,60:"]
    assert run("--samples", "1", "--again") == ["1, sink:4,60:"]
    assert re.search(r"full cache .* 0.00 \(2\).*\n.*sink:4,60 .* 0.00 \(1\)", table(results, "ruler"))


def test_an_answer_scores_its_share_of_the_content_words():
    assert locomo.score("It was in Leeds, of course.", "the nurse in leeds") == 0.5


def test_a_random_model_is_shown_the_evidence_and_still_misses(tmp_path, results, capsys):
    model = ["--model", str(save_model(tmp_path, TEMPLATE)), "--memory", "adaptive:budget=256"]
    turns = [{"id": "1", "speaker": "Ann", "text": "I sold my kayak to Odalys."}]
    turns += [{"id": "2", "speaker": "Bo", "text": PROSE[:1500]}]
    asked = [{"question": "Who bought the kayak of Ann?", "answer": "Odalys", "evidence": ["1"], "category": 4}]
    (tmp_path / "data").write_text(json.dumps([{"sessions": [{"date": "May", "turns": turns}], "questions": asked}]))
    assert not questions.main([str(tmp_path / "data"), *model, "--window", "sink:4,252", "--conversations", "0"])
    assert f"| {questions.EVIDENCE} |  | 1.00 |" in table(results, "questions")
    assert tables.rows_of(records.load(results, "questions"))[questions.BOTH]["scores"]["single-hop"] == [0]
    assert "MISSED" in capsys.readouterr().out

    (tmp_path / "text").write_text(PROSE)
    assert not skimming.main([str(tmp_path / "text"), *model, "--tokens", "30000", "--facts", "9", "--turns", "3"])
    figures = tables.rows_of(records.load(results, "skimming"))
    assert figures["facts"]["named"] == {"asked": 8, "found": 8, "right": 0}
    assert figures["turns"]["original first"] == 3
    assert "| 0 of 9 |" in table(results, "skimming")


def test_evidence_counts_from_a_hundred_characters_on_end_and_a_method_only_whole():
    text = " ".join(PROSE.split())[:300]
    assert evidence.Question("", (text, "absent")).score([text[50:160]]) == 0.5
    assert evidence.Question("", (text,)).score([text[:90], text[90:180]]) == 0
    assert evidence.Question("", (text,), must_be_whole=True).score([text[:-5]]) == 0


def test_the_search_is_measured_beside_bm25(tmp_path, results):
    (docs := tmp_path / "docs").mkdir()
    rows = "| part | weight |\n| - | - |\n| K-1077 | 4 |\n"
    (docs / "a.md").write_text(
        f"# Pumps\n\n## Warranty\n\nIt lasts for two whole years from the day of sale.\n\n{rows}"
    )
    (docs / "a.py").write_text("class Pump:\n    def start(self):\n        self.on = True\n        return self\n")
    tokenizer = str(save_model(tmp_path / "model"))
    assert search.main(["--docs", str(docs), "--code", str(docs), "--tokenizer", tokenizer])
    figures = tables.rows_of(records.load(results, "search"))
    assert [(row["questions"], row["ours"]) for row in figures.values()] == [(1, 1)] * 3
    assert "| methods (1) |" in table(results, "search")


def test_a_random_model_is_marked_and_gives_no_new_value(tmp_path, results, monkeypatch):
    model = ["--model", str(save_model(tmp_path, TEMPLATE)), "--memory", "sink:4,252"]
    asked = [{"question": "What does assert raise?", "answer": answer} for answer in (["AssertionError"], None)]
    (tmp_path / "asked").write_text(json.dumps(asked))
    monkeypatch.setattr(answers, "FACTS", answers.FACTS[:2])
    assert not answers.main(["honesty", *model, "--questions", str(tmp_path / "asked")])
    assert not answers.main(["corrections", *model])
    shown = table(results, "answers")
    assert "| marked, of 1 that they do | 1 |" in shown and "| answers with the new value, of 2 | 0 |" in shown


def test_a_generated_folder_is_skimmed_into_a_chat_and_searched(tmp_path, results, command, monkeypatch):
    def in_this_process(*arguments):
        return {"out": command(*arguments).out, "cpu": 1.0, "peak": 100.0}

    monkeypatch.setattr(skimming, "_command", in_this_process)
    model = ["--model", str(save_model(tmp_path, TEMPLATE)), "--memory", "adaptive:budget=256"]
    assert skimming.main([*model, "--parts", "folder", "--megabytes", "0.2"])
    assert "| 4 of 4, and the chat |" in table(results, "skimming")


def test_the_documents_benchmark_writes_files_that_are_read_and_can_tell_a_miss(tmp_path, monkeypatch):
    word = documents.pages_of(2)[-1][-1].split()[-1]
    paths = [documents.write(tmp_path, suffix, 2) for suffix in documents.MAKERS]
    assert all(word in read(path)[0] for path in paths)
    seconds, peak, characters = documents.measure(paths[0], paths[0], 0)
    assert seconds >= 0 and peak > 1 and characters == paths[0].stat().st_size
    for growth in (1, 2):
        figures = iter([(1, 1, 1), (10**growth, 1, 10)])
        monkeypatch.setattr(documents, "measure", lambda *_, figures=figures: next(figures))
        assert documents.main(["--formats", "txt", "--pages", "1"]) == (growth == 1)
