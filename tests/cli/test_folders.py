"""The archive follows the folders that were read into it, and a chat can forget them."""

import errno
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.test_archive import call, found  # noqa: F401 (fixtures)
from tests.cli.test_run import folders, loads  # noqa: F401 (fixtures)
from tests.documents.files import saved
from tieredkv import Stream
from tieredkv.archive.archive import Archive
from tieredkv.documents import Document
from tieredkv.errors import StateError
from tieredkv.memory.files import read_header

# ruff: noqa: F811


def digest(text):
    return hashlib.sha256(str(text).encode()).hexdigest()[:16]


def write(*names):
    for name in names:
        saved(Path(name), f"A walrus in {Path(name).stem}.")


@pytest.fixture
def state(tmp_path):
    return tmp_path / "s"


@pytest.fixture
def skim(call, state):
    return lambda *arguments, **options: call("run", *arguments, "--skim", "--state", state, **options)


@pytest.fixture
def held(call, state):
    return lambda: {each["source"] for each in json.loads(call("search", state, "walrus", "--json", "--limit", 99).out)}


@pytest.fixture
def make_early(folders, state):
    """Leaves the state only the note that the first release wrote: each name's digest, with its real path's."""

    def rewrite():
        stream = Stream.load(folders["chat"], None, state)
        stream.save(state, {"files": read_header(state).notes["files"], "memory": "adaptive:budget=256"})

    return rewrite


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("first_from", [".", "shop", "shop/deep", "other"])
def test_the_archive_matches_a_folder_that_is_skimmed_again(skim, held, make_early, monkeypatch, early, first_from):
    changed = ["deleted.txt", "deep/renamed.txt", "emptied.txt", "binary.txt", "ignored.txt", "excluded.txt"]
    write(*(f"shop/{name}" for name in ["kept.txt", ".named", "gone/a.txt", *changed]), "other/shop/b.txt", "shop2/c")
    top = Path.cwd()
    with monkeypatch.context() as patch:
        patch.chdir(first_from)
        skim(
            *(os.path.relpath(top / name) for name in ("shop", "shop/.named", "other", "shop2")), "-", lines=["walrus"]
        )
    if early:
        make_early()
    shutil.rmtree("shop/gone")
    Path("shop/deleted.txt").unlink()
    Path("shop/deep/renamed.txt").rename("shop/deep/new.txt")
    Path("shop/emptied.txt").write_text("")
    Path("shop/binary.txt").write_bytes(bytes(100))
    Path("shop/.gitignore").write_text("ignored.txt")
    monkeypatch.chdir("shop2")
    assert "dropped the text of 7 files" in skim("../shop/", "--exclude", "excl*").err
    assert {Path(name).name for name in held()} == {"kept.txt", ".named", "new.txt", "b.txt", "c", "standard input"}


def test_a_folder_with_no_file_left_drops_them_all_once(call, skim, held, state):
    write("shop/a.txt", "b.txt")
    call("run", "shop", "b.txt", "--state", state)
    Path("shop/a.txt").unlink()
    call("run", "shop", "--state", state)
    assert held() == {"b.txt"} and "holds no file" in skim("shop", code=1).err


def test_secrets_stay_out_unless_they_are_named(call, skim, held, state):
    write("shop/a.txt", "shop/secrets.json", "shop/build/b.txt", "shop/c.log", "outside.txt")
    Path("shop/.gitignore").write_text("secrets.json\nbuild/")
    Path("shop/link.txt").symlink_to("../outside.txt")
    assert (
        "left out 2 files and 1 folder"
        in call("chat", "--state", state, "--exclude", "*.log", lines=["/skim shop"]).err
    )
    assert held() == {"shop/a.txt"} and b"outside" not in state.read_bytes()
    skim("shop/secrets.json", "shop/build", "shop/link.txt")
    skim("shop")
    assert held() == {"shop/a.txt", "shop/c.log", "shop/secrets.json", "shop/build/b.txt", "shop/link.txt"}


def test_a_link_that_an_early_version_followed_out_of_the_folder_is_dropped(skim, held, make_early):
    write("shop/a.txt", "outside.txt")
    Path("shop/link.txt").symlink_to("../outside.txt")
    skim("shop", "shop/link.txt")
    make_early()
    skim("shop")
    assert held() == {"shop/a.txt"}


def test_what_a_program_fed_is_no_file_of_the_working_directory(skim, held, folders, state, monkeypatch):
    write("shop/a.txt")
    stream = Stream.from_pretrained(folders["chat"], "adaptive:budget=256", "1MiB")
    stream.feed("A walrus.", source="wiki", skim=True)
    stream.save(state)
    monkeypatch.chdir("shop")
    skim(".")
    skim(".")
    assert held() == {"wiki", "a.txt"}


def test_a_fault_that_may_pass_drops_nothing(skim, held, monkeypatch):
    write("shop/a.txt", "shop/failing.txt", "shop/denied.txt")
    skim("shop")
    usual, faults = Path.open, {"failing.txt": errno.EIO, "denied.txt": errno.EACCES}

    def failing(path, *arguments, **options):
        if path.name in faults:
            raise OSError(faults[path.name], "Failed")
        return usual(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing)
    skim("shop")
    assert held() == {"shop/a.txt", "shop/failing.txt"}


@pytest.mark.parametrize(
    ("what", "directory", "is_deleted", "early"),
    [
        ("payroll", ".", False, False),
        ("payroll/", ".", True, False),
        ("./payroll", ".", False, True),
        ("~/payroll", "other", True, True),
        ("'{top}/payroll'", "other", False, False),
        ("../payroll", "other", True, False),
        ("payroll", "payroll2", False, False),
        (".", "payroll", False, False),
    ],
)
def test_forgetting_a_folder_drops_its_sources(
    call, held, make_early, state, tmp_path, monkeypatch, what, directory, is_deleted, early
):
    write("payroll/Ingrid.txt", "payroll/may/Osei.txt", "payroll2/a.txt", "other/b.txt")
    call("chat", "--state", state, lines=["/skim ./payroll/", "/skim payroll2"])
    if early:
        make_early()
    if is_deleted:
        shutil.rmtree("payroll")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(directory)
    done = call("chat", "--state", state, lines=[f"/forget {what.format(top=tmp_path)}"])
    assert held() == {"payroll2/a.txt"} and "payroll/may/Osei.txt: 1 passage" in done.err
    traces = ["Ingrid", "payroll/", digest("payroll/Ingrid.txt"), digest(tmp_path / "payroll/Ingrid.txt")]
    assert not [trace for trace in [*traces, digest(tmp_path / "payroll")] if trace.encode() in state.read_bytes()]


def test_a_subfolder_is_forgotten_alone_and_many_sources_are_counted(call, held, state):
    write("payroll/a.txt", *(f"payroll/may/{number}.txt" for number in range(30)))
    done = call("chat", "--state", state, lines=["/skim payroll", "/forget payroll/may"])
    assert held() == {"payroll/a.txt"} and "forgot 30 passages" in done.err and "and 20 more sources" in done.err


def test_a_source_whose_name_was_forgotten_still_goes_with_its_folder(call, skim, held, state, tmp_path):
    write("payroll/Ingrid/a.txt", "payroll/Ingrid.txt", "payroll/b.txt")
    assert "the names of" in call("chat", "--state", state, lines=["/skim payroll", "/forget Ingrid"]).err
    assert "[forgotten] 1" in held() and digest(tmp_path / "payroll/Ingrid").encode() not in state.read_bytes()
    shutil.rmtree("payroll/Ingrid")
    Path("payroll/Ingrid.txt").unlink()
    skim("payroll")
    assert held() == {"payroll/b.txt"}


def test_undo_brings_back_a_dropped_file_with_its_folder(call, skim, held, state):
    write("shop/a.txt", "shop/b.txt")
    skim("shop")
    Path("shop/b.txt").unlink()
    call("chat", "--state", state, lines=["/skim shop", "/undo"])
    assert held() == {"shop/a.txt", "shop/b.txt"}
    skim("shop")
    assert held() == {"shop/a.txt"}


@pytest.mark.parametrize(
    ("owner", "method", "failure"),
    [
        (Document, "parts", KeyboardInterrupt()),
        (Archive, "add", StateError("the temporary folder is full")),
        (Stream, "save", StateError("the disk is full")),
    ],
)
def test_a_skim_that_fails_changes_nothing(call, skim, state, monkeypatch, owner, method, failure):
    write("c.txt")
    skim("c.txt")
    Path("c.txt").write_text("A heron.")
    usual = getattr(owner, method)

    def fail_once(*_, **__):
        monkeypatch.setattr(owner, method, usual)
        raise failure

    monkeypatch.setattr(owner, method, fail_once)
    done = call("chat", "--state", state, lines=["/skim c.txt", "/undo", "/pin Save now."])
    assert found(call, "walrus heron") == [("c.txt", "A walrus in c.")] and "nothing to undo" in done.err


def test_old_text_is_removed_in_one_step_however_many_files_come_again(skim, monkeypatch):
    names, usual, removals = [f"shop/{number}.txt" for number in range(20)], Archive.remove, []
    write(*names)
    skim("shop")
    monkeypatch.setattr(Archive, "remove", lambda *arguments: removals.append(usual(*arguments)))
    assert "replaced the earlier text of 10 files" in skim(*names[::2]).err and len(removals) == 1


def test_the_work_on_a_folder_grows_with_its_files_and_no_faster(call, tmp_path):
    def calls_for(count):
        names, calls = [f"f{count}/{number}/a.txt" for number in range(count)], 0
        write(*names)
        call("run", f"f{count}", "--skim", "--state", f"s{count}")

        def note(frame, event, argument):
            nonlocal calls
            calls += "tieredkv" in frame.f_code.co_filename

        sys.setprofile(note)
        try:
            call("run", *names[::2], "--skim", "--state", f"s{count}")
            call("chat", "--state", f"s{count}", lines=[f"/forget f{count}"])
        finally:
            sys.setprofile(None)
        return calls

    assert calls_for(400) < 11 * calls_for(40)
