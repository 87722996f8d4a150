"""Running the command in this process."""

import io
from types import SimpleNamespace

import pytest

from tieredkv.cli import main


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs in an empty folder, and gives the exit `code`, `out` and `err`."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    return call
