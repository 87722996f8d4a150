import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.archive.test_archive import full_disk, holding, passages
from tests.stream.vocabularies import PROSE
from tieredkv import StateError, container
from tieredkv.archive import sidecar, storage
from tieredkv.archive.passage import USER
from tieredkv.archive.ranking import search

KILLED_AT = """
import os, signal, sys
from tieredkv import container
from tieredkv.archive import storage

storage.LARGE = 1 << 15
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
def saved(tmp_path, small_segments):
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


def test_a_save_writes_only_what_is_new(saved, monkeypatch, work):
    archive, path = saved
    monkeypatch.setattr(container, "write", lambda *_: pytest.fail("it was written anew"))
    for turn in range(3):
        before, archive = archive, archive.fork()
        archive.add(f"Turn {turn}.", "b")
        with work() as done:
            storage.save(archive.fork(), path, memory := bytes([turn]) * (5000 - 2000 * turn))
        assert done.steps < 30 < archive.count / 10
        assert (passages(opened(path)[0]), opened(path)[1]) == (passages(archive), memory)
        assert path.stat().st_size == 512 + archive.nbytes + len(memory)
    storage.save(before, path, b"undone")
    assert b"Turn 2" not in path.read_bytes() and passages(opened(path)[0]) == passages(before)


def test_a_hard_link_and_another_archives_file_are_not_extended(saved):
    archive, path = saved
    path.with_name("backup").hardlink_to(path)
    storage.save(holding(PROSE * 5 + "!"), path.with_name("other"), b"")
    archive.add("New.", "b")
    for name in ("state", "other"):
        storage.save(archive, path.with_name(name), b"new")
        assert passages(opened(path.with_name(name))[0]) == passages(archive)
    assert opened(path.with_name("backup"))[1] == b"old" * 1000


@pytest.mark.parametrize(
    ("syncs", "forgets"), [(0, False), (1, False), (2, False), (3, False), (4, False), (0, True), (1, True), (2, True)]
)
def test_a_kill_leaves_a_whole_state_and_the_next_save_cleans_up(saved, syncs, forgets):
    archive, path = saved
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, path, str(syncs), str(forgets)])
    assert killed.returncode == -signal.SIGKILL
    found, memory = opened(path)
    assert (memory, found.sources) == (
        (b"new" * 900, ["first", "a", "b"][forgets:]) if syncs else (b"old" * 1000, ["first", "a"])
    )
    assert len(os.listdir(path.parent)) == 2 + (forgets and not syncs)  # noqa: PTH208
    storage.save(found, path, b"last")
    assert sorted(path.parent.iterdir()) == [path, sidecar.folder_of(path)]
    assert path.stat().st_size == 512 + found.nbytes + 4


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


def segments(path):
    """The files of the index beside a state, oldest first."""
    return [sidecar.folder_of(path) / listed.name for listed in sidecar.read_manifest(path).segments]


def test_a_large_state_opens_without_being_read_or_indexed(saved, work, monkeypatch):
    archive, path = saved
    archive.add_message("The walrus sleeps.", USER)
    storage.save(archive, path, b"new")
    read, usual = [], container.Container._read
    monkeypatch.setattr(container.Container, "_read", lambda *call: read.append(call[2]) or usual(*call))
    with work() as done:
        found = opened(path)[0]
    assert done.steps < 30 and sum(read) < storage.RECENT
    assert passages(found) == passages(archive) and search(found, "walrus assert", 9) == search(
        archive, "walrus assert", 9
    )


def test_the_index_is_private_and_only_beside_a_large_state(saved):
    path, folder = saved[1], sidecar.folder_of(saved[1])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and (folder / ".gitignore").read_text() == "*\n"
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}
    storage.save(holding("Small."), path, b"")
    assert list(path.parent.iterdir()) == [path]


def overwrite(path):
    """As a careful forger would: with the same size and the same time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"~" * 99)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: shutil.rmtree(sidecar.folder_of(path)),
        lambda path: segments(path)[1].unlink(),
        lambda path: overwrite(segments(path)[1]),
        lambda path: overwrite(sidecar.folder_of(path) / "manifest"),
        lambda path: Path(os.environ["TIEREDKV_CACHE"], "index.key").write_bytes(b""),
    ],
)
def test_an_index_that_is_missing_or_damaged_is_built_again_once(saved, damage, work):
    archive, path = saved
    damage(path)
    for is_built in (True, False):
        with work() as done:
            assert passages(opened(path)[0]) == passages(archive)
        assert (done.indexed > 100) == is_built


def test_a_state_that_was_only_touched_keeps_its_index(saved, work):
    archive, path = saved
    path.touch()
    with work() as done:
        assert passages(opened(path)[0]) == passages(archive)
    assert done.indexed == 0 and sidecar.read_manifest(path).state == container.Stamp.of(path.stat())


def test_the_index_of_an_earlier_state_is_not_used(saved):
    path, other = saved[1], holding("Other.", source="first")
    other.add(PROSE * 5, "a")
    storage.save(other, path.with_name("other"), b"old" * 1000)
    path.write_bytes(path.with_name("other").read_bytes())
    assert passages(opened(path)[0]) == passages(other)
    assert not any(b"First." in each.read_bytes() for each in sidecar.folder_of(path).iterdir())


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_index_that_came_with_the_state_never_reaches_sqlite(saved, is_copied, monkeypatch, tmp_path_factory):
    archive, path = saved
    if is_copied:
        path = shutil.copytree(path.parent, tmp_path_factory.mktemp("sent") / "copy") / path.name
    else:  # every stamp is right, but another user signed them
        monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path_factory.mktemp("cache")))
    sent, used, connect = [each.name for each in sidecar.folder_of(path).iterdir()], [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda name, **options: used.append(str(name)) or connect(name, **options))
    assert passages(opened(path)[0]) == passages(archive)
    assert used and not any(name in each for name in sent for each in used)


@pytest.mark.parametrize("obstacle", ["file", "link", "linked manifest"])
def test_what_lies_in_the_place_of_the_index_is_left_alone(saved, obstacle, tmp_path_factory):
    (archive, path), elsewhere = saved, tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "mine").write_text("Mine.")
    shutil.rmtree(folder := sidecar.folder_of(path))
    if obstacle == "file":
        folder.write_text("Mine.")
    elif obstacle == "link":
        folder.symlink_to(elsewhere)
    else:
        folder.mkdir()
        (folder / "manifest").symlink_to(elsewhere / "mine")
    archive.add("New.", "b")
    storage.save(archive, path, b"new")
    assert passages(opened(path)[0]) == passages(archive)
    assert [each.read_text() for each in elsewhere.iterdir()] == ["Mine."]


def test_two_users_of_one_index_each_save_their_own_whole_state(saved):
    path = saved[1]
    first, second = opened(path)[0], opened(path)[0]
    first.remove(first.of_source("first"))
    second.add("New.", "b")
    for archive in (first, second, first):
        storage.save(archive, path, b"new")
        assert passages(opened(path)[0]) == passages(archive)


def test_unsaved_changes_and_saves_elsewhere_leave_a_state_and_its_index_alone(saved):
    path = saved[1]
    files = [path, *sidecar.folder_of(path).iterdir()]
    before, archive = [each.stat().st_ctime_ns for each in files], opened(path)[0]
    archive.remove(archive.of_source("first"))
    archive.add(PROSE, "b")
    storage.save(archive, path.with_name("other"), b"new")
    assert [each.stat().st_ctime_ns for each in files] == before
    assert opened(path)[0].sources == ["first", "a"] and opened(path.with_name("other"))[0].sources == ["a", "b"]


def test_a_slow_reader_does_not_bring_back_the_index_of_text_that_was_forgotten(saved):
    path = saved[1]
    shutil.rmtree(sidecar.folder_of(path))
    with container.opened(path) as file:
        storage.save(holding("Small."), path, b"")
        assert storage.load(file).sources == ["first", "a"]
    assert list(path.parent.iterdir()) == [path]


def test_an_index_that_is_damaged_while_in_use_never_reaches_the_state(saved):
    archive, path = saved
    found = opened(path)[0]
    with segments(path)[1].open("r+b") as file:
        file.write(b"~" * 9000)
    with pytest.raises(StateError, match="open the state again"):
        storage.save(found, path.with_name("other"), b"")
    storage.save(found, path, b"new")
    assert passages(opened(path)[0]) == passages(archive)


def test_a_save_in_place_that_finds_the_disk_full_leaves_the_file_as_it_was(saved):
    archive, path = saved
    before = path.read_bytes()
    archive.add("New.", "b")
    with full_disk(len(before) + 10), pytest.raises(StateError, match="cannot save"):
        storage.save(archive, path, b"new" * 900)
    assert path.read_bytes() == before
    storage.save(archive, path, b"new")
    assert opened(path)[0].sources == ["first", "a", "b"]


def test_the_index_can_be_removed_without_the_state(saved):
    archive, path = saved
    storage.remove_index(path)
    assert list(path.parent.iterdir()) == [path] and passages(opened(path)[0]) == passages(archive)
