import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.archive.test_archive import holding, passages
from tests.stream.vocabularies import PROSE
from tieredkv import StateError, container
from tieredkv.archive import storage

KILLED_AT = """
import os, signal, sys
from tieredkv import container
from tieredkv.archive import storage

path, syncs, forgets = sys.argv[1], iter(range(int(sys.argv[2]))), sys.argv[3] == "True"
with container.opened(path) as file:
    archive = storage.load(file)
archive.add("New.", "b")
if forgets:
    archive.remove(archive.of_source("first"))
os.fsync = lambda _: next(syncs, None) is not None or os.kill(os.getpid(), signal.SIGKILL)
storage.save(archive, path, b"new" * 900)
"""


def opened(path):
    with container.opened(path) as file:
        return storage.load(file), file.memory()


@pytest.fixture
def saved(tmp_path):
    archive = holding("First.", source="first")
    archive.add(PROSE * 5, "a")
    storage.save(archive, tmp_path / "state", b"old" * 1000)
    return archive, tmp_path / "state"


def test_a_file_is_safetensors_and_private(saved):
    archive, path = saved
    assert passages(opened(path)[0]) == passages(archive)
    with safe_open(path, "np") as file:
        assert file.get_tensor("memory").tobytes() == b"old" * 1000
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_save_writes_only_what_is_new(saved, monkeypatch):
    archive, path = saved
    monkeypatch.setattr(container, "write", lambda *_: pytest.fail("it was written anew"))
    for turn in range(3):
        archive = archive.fork()
        archive.add(f"Turn {turn}.", "b")
        storage.save(archive, path, memory := bytes([turn]) * (5000 - 2000 * turn))
        assert (passages(opened(path)[0]), opened(path)[1]) == (passages(archive), memory)
        assert path.stat().st_size == 512 + archive.nbytes + len(memory)


def test_a_hard_link_and_another_archives_file_are_not_extended(saved):
    archive, path = saved
    path.with_name("backup").hardlink_to(path)
    storage.save(holding(PROSE * 5 + "!"), path.with_name("other"), b"")
    archive.add("New.", "b")
    for name in ("state", "other"):
        storage.save(archive, path.with_name(name), b"new")
        assert passages(opened(path.with_name(name))[0]) == passages(archive)
    assert opened(path.with_name("backup"))[1] == b"old" * 1000


@pytest.mark.parametrize(("syncs", "forgets"), [(0, False), (1, False), (2, False), (3, False), (0, True)])
def test_a_kill_leaves_a_whole_state_and_the_next_save_cleans_up(saved, syncs, forgets):
    archive, path = saved
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, path, str(syncs), str(forgets)])
    assert killed.returncode == -signal.SIGKILL
    found, memory = opened(path)
    assert (memory, found.sources) == (
        (b"new" * 900, ["first", "a", "b"]) if syncs else (b"old" * 1000, ["first", "a"])
    )
    assert len(os.listdir(path.parent)) == 1 + forgets  # noqa: PTH208
    storage.save(found, path, b"last")
    assert list(path.parent.iterdir()) == [path] and path.stat().st_size == 512 + found.nbytes + 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:9000] + b"~" + data[9001:], "damaged"),
        (lambda data: data.replace(b'"U8"', b'"F8"', 1), "header"),
    ],
)
def test_damage_is_named(saved, damage, cause):
    path = Path(saved[1])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StateError, match=cause):
        opened(path)
