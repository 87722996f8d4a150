"""What the core and Python declare of ggml, against the headers of the pinned llama.cpp."""

import os
import subprocess
from pathlib import Path

from scripts.convert import LLAMA_CPP
from tieredkv.runtimes.gguf import library, offload

CORE = Path(__file__).parents[2] / "csrc"


def errors_with(core):
    numbers = [f"-D{name}={getattr(library, name)}" for name in ("F32", "F16", "I32")]
    numbers += [f"-D{name}={getattr(offload, name)}" for name in ("GPU", "INTEGRATED_GPU", "ACCELERATOR")]
    folders = [f"-I{folder}" for folder in (core, LLAMA_CPP / "ggml/include", LLAMA_CPP / "ggml/src")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-w", *numbers, *folders]
    return subprocess.run(
        [*command, Path(__file__).with_name("declarations.cpp")], capture_output=True, check=False
    ).stderr


def test_they_are_ggmls_own(tmp_path):
    assert f"Version: {library.BINDINGS}\n" in (LLAMA_CPP.parents[1] / "PKG-INFO").read_text("utf-8")
    assert not errors_with(CORE).decode()
    (tmp_path / "node.h").write_text((CORE / "node.h").read_text().replace("src[10]", "src[11]"))
    assert b"static assertion failed" in errors_with(tmp_path)
