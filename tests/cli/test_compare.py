import io
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.evaluate.folders import TRAINED, save_model_and_text
from tieredkv.cli import main


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model_and_text(tmp_path_factory.mktemp("compare"))


@pytest.fixture
def compare(saved, capsys):
    def invoke(*arguments, model=saved[0], text=saved[1]):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["compare", str(text), "--model", model, *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return invoke


def test_the_defaults_give_tables_within_the_trained_length(compare):
    status, out, _ = compare()
    assert status == 0
    for words in (f"{TRAINED} tokens", "full cache", "adaptive:budget=256", "evict:", "sink:4,252", "KL", "Nerode"):
        assert words in out


def test_json_is_all_that_goes_to_standard_output(compare, tmp_path):
    plot = tmp_path / "plot.png"
    memories = ["--memory", "exact", "--memory", "Adaptive: budget = 160", "--memory", "exact"]
    status, out, _ = compare(*memories, "--length", 400, "--json", "--plot", plot)
    result = json.loads(out)
    exact, adaptive = result["memories"]
    assert (status, result["tokens"], result["dtype"]) == (0, 400, "float32")
    assert exact["kl"] < 1e-5 < adaptive["kl"]
    assert adaptive["bytes"] <= result["full"]["bytes"] * 160 / 400
    assert adaptive["counts"].keys() == {"births", "merges", "nerode_merges", "deaths", "refusals"}
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", [[], ["--no-full"]])
def test_past_the_trained_length_it_says_so(compare, flags):
    status, out, _ = compare("--memory", "sink:4,60", "--length", TRAINED + 100, *flags)
    assert status == 0 and "trained length" in out and "KL" not in out
    assert ("\nfull cache" in out) != bool(flags)


def test_a_text_shorter_than_asked_for_is_read_whole(compare, tmp_path):
    (tmp_path / "short.txt").write_text("Only a few words are here.")
    status, out, err = compare("--length", 400, text=tmp_path / "short.txt")
    assert status == 0 and "has only" in err and "folded nothing" in " ".join(out.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--memory", "adaptve"], "adaptve"),
        (["--length", "0"], "--length"),
        (["--plot", "missing/plot.png"], "cannot write the plot"),
        (["--plot", "folder.png"], "cannot write the plot"),
        (["--plot", "plot.txt"], ".png"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_loaded(compare, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("folder.png").mkdir()
    status, out, err = compare(*arguments, model="folder.png")
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert cause in err


def test_missing_matplotlib_is_reported_before_the_model_is_loaded(compare, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = compare("--plot", tmp_path / "plot.png", model=str(tmp_path))
    assert status == 1 and "needs matplotlib" in err


def test_a_failed_run_leaves_the_plot_path_as_it_was(compare, tmp_path):
    (tmp_path / "old.png").write_bytes(b"old")
    for name in ("old.png", "new.png"):
        assert compare("--plot", tmp_path / name, "--memory", "adaptve")[0] == 1
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old.png": b"old"}


def test_recall_and_the_papers_measures_get_tables_of_their_own(compare):
    status, out, _ = compare("--memory", "tiered:m=8", "--recall", "--probe", "--validation")
    assert status == 0 and max(map(len, out.splitlines()[1:])) <= 80
    assert out.count("\ntiered:e=16,m=8") == 6 and "Recall of 108 facts" in out and "Quotation: given 8" in out
    assert re.search(r"^full cache +70.0 +70.0$", out, re.MULTILINE)


def test_questions_are_asked_after_as_much_text_as_leaves_them_room(compare, tmp_path):
    (asked := tmp_path / "asked.json").write_text(json.dumps([{"question": "Why?", "answer": "Because it is."}]))
    arguments = ["--memory", "exact", "--memory", "sink:4,28", "--questions", asked]
    result = json.loads(compare(*arguments, "--json")[1])
    full, exact, window = (row["questions"]["cross_entropy"] for row in (result["full"], *result["memories"]))
    assert exact == pytest.approx(full, abs=1e-4) != window
    assert result["full"]["questions"]["without_text"] != pytest.approx(full, abs=1e-4)
    status, out, _ = compare(*arguments, "--no-full")
    assert status == 0 and "no text" in out and max(map(len, out.splitlines()[1:])) <= 80
    assert TRAINED - 60 < int(re.search(r"asked\safter\s(\d+)", out)[1]) < TRAINED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("Why?", "line 1"),
        ("[]", "empty"),
        ('{"question": "Why?", "answer": "So."}', "array"),
        ('[{"question": "Why?"}]', "`answer`"),
        ('[{"question": "Why?", "answer": " "}]', "$[0].answer"),
        ('[{"question": "Why?", "answer": "\\ud800"}]', "asked.json"),
    ],
)
def test_bad_questions_are_refused_before_the_model_is_loaded(compare, tmp_path, content, cause):
    if content:
        (tmp_path / "asked.json").write_text(content)
    status, out, err = compare("--questions", tmp_path / "asked.json", model=str(tmp_path))
    assert (status, out, len(err.splitlines())) == (1, "", 1) and cause in err and "asked.json" in err


def test_the_papers_measures_come_as_json_too(compare):
    status, out, _ = compare("--memory", "tiered:m=8", "--probe", "--health", "--validation", "--no-full", "--json")
    (row,) = json.loads(out)["memories"]
    assert status == 0 and max(row["probe"]["full"]) < 70 and row["validation"]["past_trained"] > 0
    assert row["health"]["floors"] == [min(seed) for seed in row["health"]["ratios"]] and "recall" not in row
    assert [len(seed) for seed in row["health"]["ratios"]] == [8, 8, 8]


@pytest.mark.parametrize("flag", ["--recall", "--probe", "--validation"])
def test_a_text_too_short_for_a_measure_is_refused_before_any_is_taken(compare, tmp_path, monkeypatch, flag):
    monkeypatch.delattr("tieredkv.evaluate.comparison.compare")
    (tmp_path / "short.txt").write_text("Only a few words are here.")
    status, out, err = compare(flag, text=tmp_path / "short.txt")
    assert (status, out, len(err.splitlines())) == (1, "", 1) and "tokens" in err


def test_it_reads_no_further_than_it_needs(compare, saved, monkeypatch):
    data = io.BytesIO(Path(saved[1]).read_bytes() * 50)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=data, fileno=data.fileno))
    status, out, _ = compare("--length", 300, "--memory", "sink:4,60", "--json", text="-")
    assert (status, json.loads(out)["tokens"]) == (0, 300)
    assert data.tell() < 200_000 < len(data.getvalue())


def test_a_page_in_a_named_encoding_measures_as_its_text(compare, tmp_path):
    def loss(name, data, *flags):
        (tmp_path / name).write_bytes(data)
        _, out, _ = compare("--memory", "exact", "--json", *flags, text=tmp_path / name)
        return json.loads(out)["full"]["cross_entropy"]

    text = "Привет, a few words are here.\n"
    assert loss("a.html", f"<p>{text}".encode("koi8-r"), "--encoding", "koi8-r") == loss("a.txt", text.encode())


def test_auto_is_named_by_its_number(compare):
    status, out, _ = compare("--memory", "adaptive", "--json")
    (memory,) = json.loads(out)["memories"]
    assert status == 0 and memory["memory"].removeprefix("adaptive:budget=").isdigit()
