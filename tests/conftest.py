import io
import os
import signal
from types import SimpleNamespace

import pytest
import torch

from tieredkv import calibrations
from tieredkv.cli import main

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have a core each
    torch.set_num_threads(1)
os.environ["TIEREDKV_SEARCH"] = "words"  # the tests of the extra's models turn them on
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore Ctrl-C


@pytest.fixture(autouse=True, scope="session")
def _calibrations_apart(tmp_path_factory):
    """The user's cache folder should not fill with calibrations of tiny models."""
    folder, usual = tmp_path_factory.mktemp("cache"), calibrations.cache_folder
    default = usual()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrations, "cache_folder", lambda: folder if usual() == default else usual())
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """A sampler with no seed draws from torch's generator, whose state would depend on the tests that ran before."""
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """The slowest tests go first, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_pretrained.py")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that a compiled step gives to inductor. They are run as they are, which is far quicker."""
    given = []
    monkeypatch.setattr("torch._inductor.compile", lambda module, *options: given.append(module) or module)
    return given


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command in this process and an empty folder, and gives the exit `code`, `out` and `err`."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        torch.manual_seed(0)  # chat samples, and a test must not vary
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    return call
