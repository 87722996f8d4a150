import json
import re
import signal
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.gguf import files
from tests.stream.vocabularies import PROSE
from tieredkv import InputError, UnsupportedError, calibrations
from tieredkv.cli.loading import load_model
from tieredkv.evaluate import asking, papers, recall
from tieredkv.evaluate.facts import Quotation
from tieredkv.evaluate.reader import Reader
from tieredkv.evaluate.tokens import first_tokens
from tieredkv.memory.files import read_header
from tieredkv.runtimes.gguf.model import Context
from tieredkv.runtimes.loading import load_runtime
from tieredkv.stream.answer import Answer

SPEC = "adaptive:budget=128"
MEMORY = ["--memory", SPEC]
FEW = ["--temperature", 0, "--max-new-tokens", 8]


@pytest.fixture
def llama(tiny, command):
    Path("text.txt").write_text(PROSE[:9000], encoding="utf-8")
    Path("short.txt").write_text(PROSE[:1500], encoding="utf-8")
    return tiny("llama")


def refusal(done):
    assert (done.code, done.out, len(done.err.splitlines())) == (1, "", 1), done.err
    return done.err


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_compare_gives_the_figures_of_the_model_that_the_file_was_made_from(command, llama, tiny, name):
    def figures(model, *more):
        memories = ["--memory", "exact", "--memory", "sink:4,60"]
        return json.loads(
            command("compare", "text.txt", "--model", model, *memories, "--length", 600, "--json", *more).out
        )

    ours, theirs = figures(tiny(name).path), figures(tiny(name).folder, "--dtype", "float32")
    assert (ours["dtype"], ours["device"], ours["tokens"]) == ("float16", "cpu", 600)
    assert 2 * ours["full"]["bytes"] == theirs["full"]["bytes"]
    assert ours["full"]["cross_entropy"] == pytest.approx(theirs["full"]["cross_entropy"], abs=0.005)
    exact, window = ours["memories"]
    assert exact["kl"] < 1e-4 and window["kl"] == pytest.approx(theirs["memories"][1]["kl"], rel=0.02)


def test_compare_takes_every_further_measure(command, llama, monkeypatch):
    monkeypatch.setattr(recall, "FACTS", 8)
    measures = ["--recall", "--probe", "--validation", "--plot", "plot.png", "--trained-length", 512]
    done = command("compare", "text.txt", "--model", llama.path, *MEMORY, *measures)
    assert done.code == 0 and Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert len(re.findall(r"^full cache ", done.out, re.MULTILINE)) == 5
    assert re.search(r"^full cache +70\.0 +70\.0$", done.out, re.MULTILINE)
    alone = command("compare", "text.txt", "--model", llama.path, *MEMORY, "--no-full", "--length", 1100, "--json")
    assert json.loads(alone.out)["full"] is None and "past the trained length" in alone.out


@pytest.mark.parametrize("spec", [None, "sink:4,60"])
def test_the_rows_of_a_measure_are_read_as_transformers_reads_them(tiny, spec):
    runtime = load_runtime(str(tiny("llama").path), trained_length=256)
    model = load_model(str(tiny("llama").folder), trained_length=256)[0]
    ids = first_tokens(runtime.tokenizer, PROSE, 1600)
    ours, theirs = (papers.validation_loss(each, ids, spec, passages=3) for each in (runtime, model))
    assert ours.by_position == pytest.approx(theirs.by_position, abs=0.03)
    assert ours.losses == pytest.approx(theirs.losses, abs=0.002)
    together = papers.stream_health(runtime, ids, spec, seeds=(0, 1), length=24, window=8).tokens
    assert (
        together[1:] == papers.stream_health(runtime, ids, spec, seeds=(1,), length=24, window=8).tokens != together[:1]
    )


def test_facts_are_planted_as_with_the_tokenizer_of_transformers(tiny):
    tokenizers = load_runtime(str(tiny("gemma3").path)).tokenizer, load_model(str(tiny("gemma3").folder))[1]
    ours, theirs = (recall.make_passages(each, first_tokens(each, PROSE, 4000), 512, 512) for each in tokenizers)
    assert ours == theirs and {passage.ids[0] for passage in ours} == {tokenizers[1].bos_token_id}


@pytest.mark.parametrize(("name", "spec"), [("llama", None), ("gemma3", None), ("llama", SPEC)])
def test_questions_asked_together_are_answered_as_if_alone(tiny, name, spec):
    runtime, questions = load_runtime(str(tiny(name).path)), []
    ids = first_tokens(runtime.tokenizer, PROSE, 470)

    def having_read():
        reader = Reader(runtime, spec, 512)
        reader.read(ids, last_only=True)
        return reader

    for length in (3, files.WINDOW + 9, 1, 12):
        alone, question, answer = having_read(), ids[length : 2 * length].tolist(), []
        for _ in range(3):
            answer.append(int(alone.read(torch.tensor(answer[-1:] or question))[-1].argmax()))
        questions.append(Quotation(0, question, answer))
    questions.append(Quotation(0, question, [*answer[:2], answer[2] ^ 1]))
    reader = having_read()
    for _ in range(2):
        assert asking.ask(reader, questions) == [[True] * 3] * 4 + [[True, True, False]]


def test_the_full_cache_refuses_what_llama_cpp_cannot_take(tiny):
    reader = Reader(load_runtime(str(tiny("llama").path)), None, 8)
    for ids, cause in ((torch.arange(9), "room for 8 tokens"), (torch.tensor([files.VOCABULARY]), "ids from 0")):
        with pytest.raises(InputError, match=cause):
            reader.read(ids)


@pytest.mark.parametrize("dtype", [None, "float32", "bfloat16"])
def test_a_state_is_resumed_from_another_folder_with_no_model_named(command, llama, monkeypatch, dtype):
    Path("near.gguf").symlink_to(llama.path)
    options = ["short.txt", "--model", "near.gguf", *MEMORY, *(["--dtype", dtype] if dtype else [])]
    whole = command("run", *options, "--prompt", "Why?", *FEW)
    assert command("run", *options, "--state", "s.tkv").code == 0
    assert read_header(Path("s.tkv")).dtype == (dtype or "float16")
    Path("far").mkdir()
    monkeypatch.chdir("far")
    resumed = command("run", "--from", "../s.tkv", "--prompt", "Why?", *FEW, "--compile")
    assert resumed.out == whole.out != "" and "compiling the step" not in resumed.err
    assert command("chat", "--from", "../s.tkv", *FEW, stdin=b"Why?\n").out == whole.out


def test_skimmed_text_is_found_and_a_state_is_inspected(command, llama, monkeypatch):
    Path("note.txt").write_text("The lighthouse keeper is called Okafor.")
    assert command("run", "short.txt", "--model", llama.path, *MEMORY, "--state", "s").code == 0
    assert command("run", "note.txt", "--skim", "--state", "s").code == 0
    monkeypatch.setattr(Answer, "cited", property(lambda answer: answer.passages))  # a random model quotes nothing
    assert "sources: note.txt" in command("run", "--from", "s", "--prompt", "Who is the lighthouse keeper?", *FEW).err
    assert "Okafor" in command("search", "s", "lighthouse").out
    assert command("inspect", "s").out.startswith(f"{llama.path}, float16, {SPEC}\n")


def test_a_state_serves_only_the_weights_that_made_it(command, llama):
    for model, other in ((llama.folder, llama.path), (llama.path, llama.folder), (llama.path, "Q8_0")):
        Path("s").unlink(missing_ok=True)
        assert command("run", "short.txt", "--model", model, "--memory", "sink:4,60", "--state", "s").code == 0
        other = files.quantised(model, other) if isinstance(other, str) else other
        assert f"another model, {model}" in refusal(command("run", "--from", "s", "--model", other, "--prompt", "Why?"))


def test_what_needs_transformers_or_a_gpu_is_refused(command, llama):
    assert "is a GGUF model" in refusal(command("tune", "text.txt", "--out", "out", "--model", llama.path))
    assert "takes --gpu-layers" in refusal(command("run", "--prompt", "Hi", "--model", llama.path, "--device", "cuda"))
    assert not Path("out").exists()


@pytest.fixture
def interrupt_long_steps(monkeypatch):
    """Ctrl-C as it comes during llama.cpp's work: Python raises it once that returns. Gives the steps' lengths."""
    usual, lengths = Context.decode, []

    def decode(context, ids, places):
        logits = usual(context, ids, places)
        if len(ids) > 200:
            lengths.append(len(ids))
            signal.default_int_handler(signal.SIGINT, None)
        return logits

    def start():
        monkeypatch.setattr(Context, "decode", decode)
        return lengths

    return start


def test_ctrl_c_in_a_long_prompt_stops_it_and_costs_nothing_earlier(command, llama, interrupt_long_steps):
    options = ["--model", llama.path, "--memory", "sink:4,60", *FEW]
    unbroken = command("chat", *options, stdin=b"Why?\nHow?\n")
    lengths, message = interrupt_long_steps(), " ".join(PROSE[:5000].split()).encode()
    broken = command("chat", *options, "--state", "s", stdin=b"Why?\n/read text.txt\n" + message + b"\nHow?\n")
    assert (broken.out, broken.err.count("stopped"), len(lengths)) == (unbroken.out, 2, 2)
    before = Path("s").read_bytes()
    assert command("run", "text.txt", "--state", "s").code == 130
    assert (Path("s").read_bytes(), len(lengths)) == (before, 3)


def test_calibrate_keeps_scores_and_a_scorer_that_serves_every_quantisation(command, llama, monkeypatch):
    monkeypatch.setattr(calibrations, "cache_folder", lambda: Path("cache").resolve())  # other tests expect no scorer

    def calibrate(*options, model=llama.path):
        done = command("calibrate", "--model", model, *options)
        assert done.code == 0, done.err
        return " ".join(done.out.split()), calibrations.HINT in done.err

    random, text = calibrate(*MEMORY), calibrate("text.txt", *MEMORY)
    assert random[0] != text[0] and random[1] and text[1]
    assert "number of slots" in calibrate("--fit", "text.txt", *MEMORY)[0]
    shown, is_hinted = calibrate(*MEMORY, model=files.quantised(llama.path, "Q8_0"))
    assert "number of slots" in shown and not is_hinted


@pytest.mark.parametrize("memory", ["sink:4,60", "adaptive:budget=128,heads=retrieval", "exact"])
def test_calibrate_suggests_no_scorer_to_a_memory_that_would_not_use_it(command, llama, memory):
    done = command("calibrate", "--model", llama.path, "--memory", memory)
    assert done.code == 0 and "--fit" not in done.err


def test_the_harness_refuses_it(tiny):
    harness = import_module("tieredkv.harness")  # it is slow to import
    with pytest.raises(UnsupportedError, match="is a GGUF model"):
        harness.TieredLM(str(tiny("llama").path))
