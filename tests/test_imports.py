"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tieredkv
from tests.gguf import files
from tests.models import tiny_model
from tests.stream.vocabularies import letters

ROOT = Path(tieredkv.__file__).parent
# Each may import only those before it. Modules at the top level that are not listed may import none of these.
ORDER = ["documents", "archive", "collection", "native", "memory", "torch", "fit", "runtimes", "session"]
ORDER += ["stream", "evaluate", "train", "server", "harness", "cli", "__main__", "__init__"]
OPEN = ("runtimes.base", "runtimes.loading")  # the interface, and what picks a runtime


def imports(pattern="**/*.py"):
    for path in ROOT.glob(pattern):
        importer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((importer, (prefix + alias.name).split(".")) for alias in node.names)


def test_a_package_imports_only_those_below_it():
    rank = {name: place for place, name in enumerate(ORDER)}
    ours = {(importer, name[1]) for importer, name in imports() if name[0] == "tieredkv" and len(name) > 1}
    assert ("cli", "stream") in ours
    assert {pair for pair in ours if rank.get(pair[1], -1) > rank.get(pair[0], -1)} == set()


def test_the_memory_knows_nothing_of_transformers():
    users = {importer for importer, name in imports() if name[0] == "transformers"}
    assert "runtimes" in users and not users & {"native", "memory", "torch"}


def test_the_memory_and_calibration_know_nothing_of_torch():
    users = {importer for importer, name in imports() if name[0] == "torch"}
    assert "torch" in users and not users & {"native", "memory", "session", "stream", "fit", "server"}


def test_the_stream_the_server_and_the_command_know_only_the_runtime_interface():
    knowing = set()
    for path in (path for package in ("session", "stream", "server", "cli") for path in (ROOT / package).rglob("*.py")):
        for _, name in imports(file := path.relative_to(ROOT).as_posix()):
            assert name[0] not in ("transformers", "huggingface_hub", "peft") and name[:2] != ["llguidance", "hf"], file
            if name[:2] == ["tieredkv", "runtimes"] and ".".join(name[1:3]) not in OPEN:
                knowing.add(file)
    assert knowing == {"cli/loading.py"}  # which also loads a transformers model for `tune`


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["-c", "import tieredkv.server.app, tieredkv.cli.terminal, tieredkv.cli.job"], {"torch", "transformers"}),
        (["-m", "tieredkv", "--help"], {"torch", "transformers"}),
        (["-m", "tieredkv", "search", "fixtures/format-3-archive.tkv", "the"], {"torch", "transformers"}),
    ],
)
def test_what_needs_no_model_loads_no_library_for_one(arguments, unwanted):
    assert not imported_by(*arguments) & unwanted


def test_a_gguf_model_needs_no_torch(tmp_path, monkeypatch):
    """Its first use calibrates it, and the text is long enough for a repack."""
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path))
    model = ["--model", files.build("llama", tmp_path).path, "--memory", "adaptive:budget=96"]
    state, text, short = tmp_path / "state", tmp_path / "text.txt", ["--max-new-tokens", "2"]
    text.write_text("The keeper of the lighthouse went down to the sea. " * 100)
    (questions := tmp_path / "questions.json").write_text('[{"question": "Who?", "answer": "The keeper."}]')
    for command in (
        ["run", text, *model, "--state", state, "--archive", "1MiB", "--prompt", "Who went down?", *short],
        ["chat", "--state", state, *short],
        ["inspect", state],
        ["search", state, "lighthouse"],
        ["calibrate", text, *model],
        ["calibrate", "--fit", text, *model],
        ["compare", text, "--length", "150", "--probe", "--questions", questions, *model],
    ):
        imported = imported_by("-m", "tieredkv", *command)
        assert not imported & {"torch", "transformers", "huggingface_hub", "ml_dtypes"}, command


def test_one_answer_loads_nothing_that_it_does_not_use(tmp_path, monkeypatch):
    monkeypatch.delenv("TIEREDKV_SEARCH")
    model = ["--model", files.build("llama", tmp_path).path, "--memory", "sink:4,60"]
    imported = modules_of(run("-m", "tieredkv", "run", *model, "--prompt", "Hello", "--max-new-tokens", "2", stdin=""))
    assert not imported & {"rich", "filelock", "gguf", "huggingface_hub", "tieredkv.archive.bert"}


def test_a_state_of_transformers_is_searched_and_inspected_without_torch(tmp_path):
    tokenizer = letters()
    stream = tieredkv.Stream(tiny_model(dtype=torch.bfloat16, vocab_size=len(tokenizer)), tokenizer, archive="1MiB")
    stream.feed("The keeper's key is under the third stone.", source="notes.txt")
    stream.save(state := tmp_path / "state")
    for command, expected in ((["search", state, "key"], "third stone"), (["inspect", state], "bfloat16")):
        done = run("-m", "tieredkv", *command)
        assert expected in done.stdout and "torch" not in modules_of(done)


def imported_by(*arguments):
    return modules_of(run(*arguments))


def run(*arguments, stdin="Hello\n"):
    line = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(line, input=stdin, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def modules_of(done):
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "tieredkv" in imported
    return imported
