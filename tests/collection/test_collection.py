"""Served documents follow their files, and are not read twice."""

import errno
import gzip
import os
import random
import shutil
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.documents.files import pdf
from tests.server.harness import until
from tieredkv.archive import ranking, storage
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import INSTRUCTIONS, USER
from tieredkv.collection import collection, mirror
from tieredkv.collection.collection import Collection
from tieredkv.collection.mirror import Options
from tieredkv.documents import Folder, UnreadableError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """Time passes only when a test says so. `read` lists the files that were opened."""
    here, usual = SimpleNamespace(read=[], notes=[], now=1000.0), mirror.Document
    clock = SimpleNamespace(monotonic=lambda: here.now, thread_time=lambda: 0.0, time=time.time, sleep=time.sleep)
    monkeypatch.setattr(mirror, "time", clock)
    monkeypatch.setattr(
        mirror, "Document", lambda path, **rest: here.read.append(Path(path).name) or usual(path, **rest)
    )
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def start(*paths, keep_in=tmp_path / "kept", **options):
        here.read.clear()
        here.notes.clear()
        started = Collection(paths or ["docs"], Options(keep_in, here.notes.append, **options))
        started.refresh()
        return started

    here.start = start
    write("docs/ferry.md", "The ferry leaves at noon.")
    write("docs/old/cat.txt", "The cat is called Ptolemy.")
    return here


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """A large archive has its index in files."""
    if request.param == "large":
        monkeypatch.setattr(storage, "LARGE", 1)
        monkeypatch.setattr(storage, "RECENT", 1)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def texts(served):
    served.refresh()
    assert not [note for note in served._note.__self__ if note.startswith("cannot update")]
    return texts_of(served.current())


def texts_of(archive):
    found = {}
    for name in archive.sources:
        positions = archive.of_source(name)
        assert positions == list(range(positions[0], positions[-1] + 1)) and archive.passage(positions[0]).start == 0
        found[name] = "".join(archive.passage(at).text for at in positions)
    return found


def kept_bytes():
    return b"".join(path.read_bytes() for path in Path("kept").rglob("*") if path.is_file())


def save_state(path, **documents):
    archive = Archive()
    archive.add("Always answer in Klingon.", INSTRUCTIONS)
    archive.add_message("My password is swordfish. " * 200, USER)
    for name, text in documents.items():
        archive.add(text, name, skimmed=True)
    storage.save(archive, path, b"")


BOTH = {"docs/ferry.md": "The ferry leaves at noon.", "docs/old/cat.txt": "The cat is called Ptolemy."}


def test_a_folder_is_walked_as_for_run(here):
    write("docs/.gitignore", "*.log")
    for name in (".env", "a.log", "secret/key.txt", "../outside.txt"):
        write(f"docs/{name}", "Left out.")
    Path("docs/link.txt").symlink_to("../outside.txt")
    save_state("docs/chat.tkv", notes="Left out.")
    write("docs/ru.txt", "Привет".encode("cp1251"))
    write("docs/report.pdf", pdf("First things.", "The budget is zloty."))
    served = here.start(exclude=["docs/secret"], encoding="cp1251")
    assert (
        texts(served).keys() == {*BOTH, "docs/ru.txt", "docs/report.pdf"} and texts(served)["docs/ru.txt"] == "Привет"
    )
    best = ranking.search(served.current(), "zloty", 1)[0]
    assert best.place == "docs/report.pdf, page 2" and best.skimmed


def test_names_are_short_and_differ(here):
    for path in ("api/docs/a.md", "web/docs/a.md", "web/a.md", "conversation"):
        write(path, path)
    served = here.start("api/docs", "web/docs/", "web/a.md", "./api/docs", "conversation")
    own = f"{Path.cwd().name}/conversation"
    assert texts(served) == {"api/docs/a.md": "api/docs/a.md", "web/docs/a.md": "web/docs/a.md"} | {
        "a.md": "web/a.md",
        own: "conversation",
    }


def test_a_file_that_two_paths_reach_is_served_once(here):
    assert texts(here.start("docs", "docs/old")).keys() == {"docs/ferry.md", "old/cat.txt"}


def test_a_second_start_reads_only_what_changed(here, monkeypatch, either_size):
    write("docs/broken.pdf", "no PDF")
    write("docs/picture.png", bytes(100))
    write("docs/gone.md", "Swordfish.")
    here.start()
    assert len(here.read) == 5 and "docs: reading 5 files" in here.notes
    Path("docs/gone.md").unlink()
    write("docs/new.md", "New.")
    assert texts(here.start()) == BOTH | {"docs/new.md": "New."} and here.read == ["new.md"]
    monkeypatch.chdir("docs")
    assert texts(here.start(".")) == BOTH | {"docs/new.md": "New."} and not here.read
    assert [note.partition(":")[0] for note in here.notes] == ["skipped docs/broken.pdf", "docs"]


def test_other_options_count_at_the_next_start(here):
    write("docs/ru.txt", "Привет".encode("koi8-r"))
    here.start(encoding="cp1251")
    assert texts(here.start(encoding="koi8-r"))["docs/ru.txt"] == "Привет"
    assert texts(here.start(encoding="koi8-r", exclude=["ru.txt"])) == BOTH and not here.read


def test_an_index_that_other_code_has_made_is_rebuilt(here, monkeypatch):
    def start_with(code):
        write("package/archive/cutting.py", code)
        return here.start()

    monkeypatch.setattr(mirror, "__file__", "package/collection/mirror.py")
    monkeypatch.setattr(mirror, "_code_digest", mirror._code_digest.__wrapped__)
    for code, reads in [("LONGEST = 360", 2), ("LONGEST = 360", 0), ("LONGEST = 720", 2)]:
        assert texts(start_with(code)) == BOTH and len(here.read) == reads


def test_the_index_is_private_and_loses_deleted_text(here, either_size):
    served = here.start()
    assert b"Ptolemy" in kept_bytes()
    assert not [path for path in (Path("kept"), *Path("kept").rglob("*")) if path.stat().st_mode & 0o077]
    shutil.rmtree("docs/old")
    assert texts(served).keys() == {"docs/ferry.md"}
    assert b"ptolem" not in kept_bytes().lower() and b"cat.txt" not in kept_bytes()
    assert [path.name for path in Path("docs").iterdir()] == ["ferry.md"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data.replace(b"Ptolemy", b"Ptolemi"),
        lambda data: data.replace(b'cat.txt"', b'cot.txt"'),
        lambda data: data[:-1] + b"}",
        lambda data: (Path(__file__).parents[1] / "fixtures/format-3-archive.tkv").read_bytes(),
    ],
)
def test_a_damaged_or_foreign_index_is_rebuilt(here, damage, either_size):
    here.start()
    (path,) = Path("kept").glob("*.index")
    path.write_bytes(damage(path.read_bytes()))
    assert texts(here.start()) == BOTH and len(here.read) == 2
    assert texts(here.start()) == BOTH and not here.read


def test_an_index_that_cannot_be_kept_costs_a_note(here):
    write("file", "")
    assert texts(here.start(keep_in=Path("file/kept"))) == BOTH
    assert sum("cannot keep the index" in note for note in here.notes) == 1


def test_an_index_inside_the_folder_is_not_served(here):
    served = here.start(keep_in=Path("docs/kept"))
    assert texts(served) == texts(served) == BOTH and len(here.read) == 2


def test_every_kind_of_change_is_picked_up(here):
    served = here.start()
    before = served.current()
    was = Path("docs/ferry.md").stat()
    write("docs/ferry.md", "The ferry leaves at dusk.")
    os.utime("docs/ferry.md", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert texts(served)["docs/ferry.md"] == "The ferry leaves at dusk."
    write("docs/.ferry.swp", "The ferry leaves at dawn.")
    Path("docs/.ferry.swp").replace("docs/ferry.md")
    assert texts(served)["docs/ferry.md"] == "The ferry leaves at dawn."
    write("docs/.gitignore", "old/")
    assert texts(served).keys() == texts(served).keys() == {"docs/ferry.md"}
    write("docs/.gitignore", "*.md*")
    assert texts(served).keys() == {"docs/old/cat.txt"}
    write("docs/a/b/c.txt", "Deep.")
    Path("docs/old").rename("docs/older")
    assert texts(served).keys() == {"docs/older/cat.txt", "docs/a/b/c.txt"}
    assert texts_of(before) == BOTH


def test_a_file_that_is_written_while_it_is_read_is_read_again(here, monkeypatch):
    usual = Archive.add

    def add(*arguments, **options):
        monkeypatch.setattr(Archive, "add", usual)
        write("docs/ferry.md", "The ferry leaves at noon. Or later.")
        usual(*arguments, **options)

    monkeypatch.setattr(Archive, "add", add)
    assert texts(here.start("docs/ferry.md")) == {"ferry.md": "The ferry leaves at noon. Or later."}


def test_an_empty_folder_and_a_single_file_come_and_go(here):
    Path("empty").mkdir()
    served = here.start("empty", "docs/ferry.md")
    Path("docs/ferry.md").rename("empty/ferry.md")
    assert texts(served).keys() == {"empty/ferry.md"}
    Path("empty/ferry.md").rename("docs/ferry.md")
    assert texts(served).keys() == {"ferry.md"}


def test_nothing_is_walked_read_or_saved_while_nothing_changes(here, monkeypatch):
    served = here.start()
    served.refresh()
    before, saved = served.current(), [path.stat().st_mtime_ns for path in Path("kept").iterdir()]
    with monkeypatch.context() as patch:
        patch.delattr(Folder, "files")
        assert texts(served) == BOTH
    here.now += mirror.WALK
    assert texts(served) == BOTH and served.current() is before and len(here.read) == 2
    assert saved == [path.stat().st_mtime_ns for path in Path("kept").iterdir()]


def test_a_folder_that_is_out_of_reach_keeps_its_text_for_a_while(here):
    served = here.start()
    Path("docs").rename("away")
    assert texts(served) == texts(served) == BOTH and sum("is kept for" in note for note in here.notes) == 1
    Path("away").rename("docs")
    assert texts(served) == BOTH and len(here.read) == 2
    shutil.rmtree("docs")
    assert texts(served) == BOTH
    here.now += mirror.GRACE
    assert texts(served) == {} and b"Ptolemy" not in kept_bytes()


def test_a_folder_that_is_out_of_reach_at_the_first_look_is_served_when_it_returns(here):
    here.start()
    served = Collection(["docs"], Options(Path("kept"), here.notes.append))
    Path("docs").rename("away")
    assert texts(served) == {}
    Path("away").rename("docs")
    assert texts(served) == BOTH and len(here.read) == 2


def test_a_subfolder_on_a_failing_disk_keeps_its_text(here, monkeypatch):
    served, usual = here.start(), os.scandir

    def scandir(path):
        if Path(path).name == "old":
            raise OSError(errno.EIO, "Input/output error")
        return usual(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert texts(served) == BOTH and "skipped docs/old: Input/output error" in here.notes
    assert texts(served) == BOTH and len(here.read) == 2


def test_a_failure_that_may_pass_keeps_the_old_text_and_is_tried_ever_more_seldom(here, monkeypatch):
    served, tries = here.start(), []

    def failing(path, **_):
        tries.append(path)
        raise UnreadableError.failed(path, OSError(errno.EIO, "Input/output error"))

    write("docs/ferry.md", "No ferry today.")
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "Document", failing)
        for _ in range(64):
            assert texts(served) == BOTH
            here.now += mirror.WALK
    assert 2 < len(tries) <= 8 and sum("for now" in note for note in here.notes) == 1
    assert texts(served)["docs/ferry.md"] == "No ferry today."


def test_a_file_that_breaks_off_gives_its_beginning(here):
    write("docs/cut.gz", gzip.compress(random.Random(0).randbytes(300_000).hex(" ").encode())[:-1000])
    assert texts(here.start()).keys() == {*BOTH, "docs/cut.gz"}
    assert any(note.startswith("skipped the rest of docs/cut.gz") for note in here.notes)


def test_a_long_first_indexing_tells_and_keeps_its_progress(here, monkeypatch):
    monkeypatch.setattr(mirror, "STEP", 0)
    write("docs/z.md", "Last.")
    stopped = threading.Event()
    steps = mirror.Mirror("docs", "docs", Options(Path("kept"), here.notes.append), [], stopped).refresh()
    next(steps), next(steps)
    stopped.set()
    with pytest.raises(CancelledError):
        next(steps)
    assert here.notes[-2:] == ["docs: read 1 of 3 files", "docs: read 2 of 3 files"]
    assert len(texts(here.start())) == 3 and here.read == ["z.md"]


def test_the_first_indexing_is_saved_whole_however_long_saving_takes(here, monkeypatch):
    usual = storage.save

    def save(*arguments):
        here.now += 100
        usual(*arguments)

    monkeypatch.setattr(mirror, "STEP", 0)
    monkeypatch.setattr(storage, "save", save)
    here.start()
    assert texts(here.start()) == BOTH and not here.read


def test_many_updates_by_two_readers_leave_a_small_and_right_index(here, either_size, monkeypatch):
    monkeypatch.setattr(mirror, "_outlast_tick", lambda stamps: None)  # each version has another size
    chance, wanted, readers = random.Random(0), dict(BOTH), [here.start(), here.start()]
    for number in range(60):
        name = f"docs/{chance.randrange(8)}.txt"
        wanted[name] = f"Version {number} of the text. " * 20 + "x" * number
        write(name, wanted[name])
        here.now += mirror.WALK
        assert texts(chance.choice(readers)) == wanted
    assert texts(readers[0]) == texts(readers[1]) == texts(here.start()) == wanted and not here.read
    assert max(len(each.current().index.parts) for each in readers) <= len(wanted)
    assert next(Path("kept").glob("*.index")).stat().st_size < 2 * sum(map(len, wanted.values()))
    assert len(list(Path("kept").rglob("*"))) <= len(wanted) + 4


def test_the_documents_can_be_searched_while_a_change_is_read(here, monkeypatch):
    served, usual = here.start(), mirror.Document
    reading, finish = threading.Event(), threading.Event()
    monkeypatch.setattr(mirror, "Document", lambda *a, **k: (reading.set(), finish.wait(120), usual(*a, **k))[-1])
    monkeypatch.setattr(collection, "PAUSE", 0.01)
    with served.following():
        write("docs/.draft", "No ferry today.")
        Path("docs/.draft").replace("docs/ferry.md")
        assert reading.wait(120)
        assert "noon" in ranking.search(served.current(), "ferry", 1)[0].text
        finish.set()
        until(lambda: ranking.search(served.current(), "today", 1))


def test_a_state_gives_only_its_documents_and_is_left_alone(here):
    save_state("work.tkv", **{"docs/ferry.md": "No ferry today."})
    before = Path("work.tkv").read_bytes()
    served = here.start("work.tkv")
    assert texts(served) == {"docs/ferry.md": "No ferry today."}
    assert not ranking.search(served.current(), "swordfish Klingon", 5)
    assert texts(here.start("work.tkv", "docs")) == BOTH | {"work.tkv/docs/ferry.md": "No ferry today."}
    assert Path("work.tkv").read_bytes() == before and b"today" not in kept_bytes()
    save_state("work.tkv", other="Another text.")
    assert texts(served) == {"other": "Another text."}


@pytest.mark.parametrize("program", [["mcp"], ["serve", "--model", "not a model", "--documents"]])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "cannot read missing: No such file"),
        ([""], "No such file"),
        (["pipe"], "pipe, socket or device"),
        (["docs", "--encoding", "klingon"], "klingon"),
        (["docs", "--exclude", "#"], "cannot exclude"),
        ([Path(__file__).parents[1] / "fixtures/format-3-plain.tkv"], "has no archive"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(command, program, arguments, message):
    os.mkfifo("pipe")
    done = command(*program, *arguments)
    assert done.code == 1 and message in done.err and done.err.count("\n") == 1 and not done.out
