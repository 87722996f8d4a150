import subprocess
import sys
from importlib.metadata import version

import pytest

from tieredkv.memory import spec


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["run", "absent.txt"]])
def test_help_and_early_refusals_import_nothing_heavy(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "tieredkv", *arguments]
    done = subprocess.run(line, capture_output=True, text=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}
    assert done.returncode == (0 if "--help" in arguments else 1)


def test_the_version(command):
    assert command("--version").out == f"tieredkv {version('tieredkv')}\n"


def test_help_names_the_real_default_memory(command):
    assert spec.DEFAULT in command("run", "--help").out


def test_a_name_in_an_error_stays_one_line_of_text(command):
    done = command("run", "[red]a\x1b[2J\nb.txt")
    assert done.err == "tieredkv: error: cannot read [red]a\\x1b[2J b.txt: No such file or directory\n"
