"""Imports point one way."""

import ast
from pathlib import Path

import tieredkv

ROOT = Path(tieredkv.__file__).parent
# Each may import only those before it. Modules at the top level that are not listed may import none of these.
ORDER = ["documents", "archive", "state", "kernels", "policies", "spec", "engine", "runtimes", "hf", "stream"]
ORDER += ["evaluate", "train", "server", "harness", "cli", "__main__", "__init__"]


def imports():
    for path in ROOT.rglob("*.py"):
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
    assert "runtimes" in users and not users & {"state", "kernels", "policies", "spec", "engine"}
