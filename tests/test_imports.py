"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tieredkv
from tests.gguf import files

ROOT = Path(tieredkv.__file__).parent
# Each may import only those before it. Modules at the top level that are not listed may import none of these.
ORDER = ["documents", "archive", "collection", "native", "memory", "torch", "runtimes", "session"]
ORDER += ["stream", "fit", "evaluate", "train", "server", "harness", "cli", "__main__", "__init__"]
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
        (["-c", "import tieredkv.server.app, tieredkv.cli.terminal, tieredkv.cli.job"], {"transformers"}),
        (["-m", "tieredkv", "--help"], {"torch", "transformers"}),
        (["-m", "tieredkv", "search", "fixtures/format-3-archive.tkv", "the"], {"torch", "transformers"}),
    ],
)
def test_what_needs_no_model_loads_no_library_for_one(arguments, unwanted):
    assert not imported_by(*arguments) & unwanted


def test_a_gguf_model_needs_no_transformers(tmp_path):
    model = ["--model", files.build("llama", tmp_path).path, "--memory", "sink:4,60"]
    for command in (
        ["run", "--prompt", "Hello", "--max-new-tokens", "2"],
        ["compare", __file__, "--length", "16"],
    ):
        imported = imported_by("-m", "tieredkv", *command, *model)
        assert "tieredkv.runtimes.gguf.runtime" in imported and not imported & {"transformers", "huggingface_hub"}


def imported_by(*arguments):
    line = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, check=True, cwd=Path(__file__).parent)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "tieredkv" in imported
    return imported
