"""The scripts run, and can tell a miss. Their targets are for real models, so none is tested here."""

import json
import os
import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import answers
import documents
import evidence
import locomo
import numpy as np
import per_byte
import publish
import pytest
import questions
import records
import search
import skimming
import tables
import tuning
import whole_story
from common import verdict
from four_bits import KEPT, FourBits

from tests.documents.files import read
from tests.evaluate.folders import save_model_and_text
from tests.gguf import files
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, save_model, tokenizer_of
from tieredkv import calibrations
from tieredkv.evaluate.reader import Reader
from tieredkv.runtimes.loading import load_runtime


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


def test_tuning_measures_both_halves_of_each_passage(saved, results):
    model, text = saved
    sizes = ["--memory", "tiered:e=16,m=64", "--steps", "1", "--length", "128"]
    assert not tuning.main([text, text, "--model", model, *sizes])
    ((_, record),) = records.load(results, "tuning").items()
    early, late = (record["figures"][half]["before"] for half in ("early", "late"))
    assert len(early) == len(late) == 4 and max(early) < min(late)  # the memory is not yet full in the first half
    assert "KL, first 64 tokens" in table(results, "tuning")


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


def test_a_figure_has_three_digits():
    assert [tables.digits(each) for each in (7.8, 0.00009, 2.3456, 1718)] == ["7.8", "0.00009", "2.35", "1,718"]


def test_a_verdict():
    assert verdict("", 2, at_least=1) and verdict("", 1, at_most=2)
    assert not any([verdict("", 1, at_least=2), verdict("", 2, at_most=1), verdict("", float("nan"), at_most=1)])


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return str(files.build("llama", tmp_path_factory.mktemp("gguf")).path)


def test_per_byte_replaces_its_own_rows(saved, results, capsys, monkeypatch):
    monkeypatch.setattr("tieredkv.evaluate.recall.FACTS", 4)
    model, text = saved
    arguments = [text, "--model", model, "--length", "500", "--memories", "sink:4,28"]
    per_byte.main([*arguments, "sink:4,60"])
    assert "| sink:4,60 |" in table(results, "per_byte") and "| quoted, of 480 |" in table(results, "per_byte")
    assert "| full cache" in capsys.readouterr().out
    per_byte.main([*arguments, "--reuse"])
    assert "| full cache" not in capsys.readouterr().out
    per_byte.main([*arguments, "--reuse", "--skip", "5"])
    skips = [record["run"]["arguments"]["skip"] for record in records.load(results, "per_byte").values()]
    assert skips == [5, 5, 30_000]
    with pytest.raises(SystemExit, match="different texts"):
        table(results, "per_byte")
    with pytest.raises(SystemExit, match="needs a GGUF file"):
        per_byte.main([*arguments, "--four-bits", "64"])


def test_per_byte_takes_a_gguf_file_at_its_first_use_beside_four_bits(saved, gguf, results, monkeypatch):
    monkeypatch.setattr(calibrations, "SHIPPED", calibrations.SHIPPED)  # so that they are put back
    monkeypatch.setenv("TIEREDKV_CACHE", usual := str(results / "cache"))
    rows = ["--memories", "adaptive:budget=128", "--no-scorer", "--four-bits", "128"]
    per_byte.main([saved[1], "--model", gguf, "--length", "600", "--passages", "2", "--skip", "0", *rows])
    full, ours, peer = (rows := tables.rows_of(records.load(results, "per_byte"))).values()
    assert list(rows) == [tables.FULL, "adaptive:budget=128, first use", "llama.cpp q4_0:128"]
    assert not list(calibrations.SHIPPED.glob("*.safetensors")) and os.environ["TIEREDKV_CACHE"] != usual
    assert peer["MiB"] == pytest.approx(full["MiB"] * 128 / 600, rel=0.01) and peer["MiB"] > 0.99 * ours["MiB"]
    assert peer["facts"] == 10 and peer["kl"]["text.txt"] > 0


def test_four_bits_hold_only_the_start_and_the_latest_tokens(gguf):
    peer, ids = FourBits(gguf, load_runtime(gguf), 32), [10 + index % 200 for index in range(300)]

    def after(text):
        (reader := Reader(peer, None, 512)).prefill(text)
        return reader.read(np.array([5]))

    oldest = len(ids) - (peer.tokens - KEPT)
    for place, is_held in [(KEPT - 1, True), (KEPT, False), (oldest - 1, False), (oldest, True)]:
        assert np.array_equal(after(ids), after([*ids[:place], 7, *ids[place + 1 :]])) != is_held
    (reader := Reader(peer, None, 512)).read(np.array(ids))
    assert len(reader.cache.save()) < 1.5 * reader.nbytes < 300 * peer.token_bytes


def test_rows_of_the_whole_story_are_added_one_at_a_time(gguf, tmp_path, results):
    asked = [{"question": "What is assert?", "answers": [PROSE[100:200], "unused"]}] * 3
    data = [{"story": story, "questions": asked} for story in (PROSE, PROSE[:900], PROSE[900:1800])]
    (tmp_path / "data").write_text(json.dumps(data))
    arguments = [str(tmp_path / "data"), "--model", gguf, "--length", "800", "--stories", "2", "--answers", "2"]
    whole_story.main([*arguments, "--references", "--passages", "--four-bits", "32", "--memories"])
    whole_story.main([*arguments, "--memories", "sink:4,1020"])
    rows = tables.rows_of(records.load(results, "whole_story"))
    assert [len(row["losses"]) for row in rows.values()] == [4] * 5
    assert rows["sink:4,1020"]["losses"] == pytest.approx(rows[tables.FULL]["losses"], abs=1e-3)
    assert rows[tables.NO_STORY]["losses"] != pytest.approx(rows[tables.FULL]["losses"], abs=1e-3)
    with pytest.raises(SystemExit, match="has 2 stories of at most 800 tokens"):
        whole_story.main([*arguments, "--stories", "3"])


def test_a_peer_in_another_runtime_has_a_share_of_its_own_full_cache():
    rows = {tables.NO_STORY: {"losses": [4]}, tables.FULL: {"losses": [2]}, "ours": {"losses": [2.5]}}
    rows["peer"] = {"losses": [2.5], tables.NO_STORY: [3], tables.FULL: [2]}
    kept = {f"model | {name}": {"figures": row | {"MiB": 1, "tokens": 0}} for name, row in rows.items()}
    assert [row["share"] for row in tables.whole_story(kept)] == ["", "", "75%", "50%"]


@pytest.fixture
def few_words(monkeypatch):
    """On import the harness pairs every adjective with every noun, which takes long and a gigabyte."""
    words = {"nouns": PROSE.split()[:40], "adjectives": PROSE.split()[40:80], "verbs": []}
    monkeypatch.setattr("wonderwords.RandomWord", lambda: SimpleNamespace(_categories=words))


def test_the_harness_runs_ruler_through_a_memory_with_no_network(few_words, tmp_path, monkeypatch):
    monkeypatch.setattr("nltk.download", lambda *_: False)  # as it answers offline
    tokenizer, model = tokenizer_of(), tmp_path / "model"
    noise = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
    words = f"{noise} {import_module('lm_eval.tasks.ruler.vt_utils').TEMPLATE} VAR".split()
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
