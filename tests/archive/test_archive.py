import resource
import warnings
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.state.fuzzing import fuzzed
from tests.stream.vocabularies import PROSE
from tieredkv import ArchiveFullWarning, InputError, StateError, container
from tieredkv.archive import index, records, semantic, storage
from tieredkv.archive.archive import UNLIMITED, Archive
from tieredkv.archive.cutting import LONGEST
from tieredkv.archive.passage import ASSISTANT, USER
from tieredkv.archive.ranking import search

quick = fuzzed(60)


def holding(*pieces, source="a", size="1MiB"):
    archive = Archive(size)
    for piece in pieces:
        archive.add(piece, source)
    return archive


def passages(archive):
    return list(archive.newest())[::-1]


@contextmanager
def full_disk(room=4096):
    """No file can grow past `room` bytes."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@quick
@given(st.lists(st.text() | st.sampled_from([PROSE[:900], "日本語。" * 150, "x" * 700, "\n" * 400]), max_size=6))
def test_passages_tile_a_text_however_it_came(pieces):
    text, found = "".join(pieces), passages(holding(*pieces))
    assert found == passages(holding(text))
    assert "".join(passage.text for passage in found) == text
    for passage in found:
        assert text.startswith(passage.text, passage.start)
        assert passage.line == 1 + text.count("\n", 0, passage.start)
        assert len(passage.text.encode()) <= LONGEST + 8


@quick
@given(st.lists(st.tuples(st.sampled_from("aaarrfps"), st.integers(0, 99), st.sampled_from("uvw")), max_size=60))
def test_forks_behave_as_lists_of_their_own_whatever_segments_they_share(steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "SMALL_SEGMENT", 300)
        patch.setattr(index, "_FEW_PARTS", 3)
        forks = [(Archive(), [])]
        for number, (step, which, source) in enumerate(steps):
            archive, expected = forks[which % len(forks)]
            if step == "a":
                archive.add(f"w{number} both.", source)
                archive.close()
                expected.append((source, f"w{number} both."))
            elif step == "r":
                archive.remove(archive.of_source(source))
                expected[:] = [each for each in expected if each[0] != source]
            elif step == "p":
                archive.purge()
            else:
                forks.append((archive.fork(), list(expected)))
        for archive, expected in forks:
            assert [(each.source, each.text) for each in passages(archive)] == expected
            assert archive.sources == list(dict.fromkeys(source for source, _ in expected))
            assert archive.index.having(["both"], "told").tolist() == list(range(len(expected)))
            assert archive.nbytes == sum(map(records.size, archive.index.entries()))
            for position, (_, text) in enumerate(expected):
                assert archive.index.having([text], "told").tolist() == [position]


def test_a_source_goes_on_where_it_stopped_and_names_its_places():
    archive = holding("one\ntwo\n")
    archive.add("Page three.", "b.pdf", page=3)
    archive.add("\nthree\nfour", "a")
    archive.add_message("Hello", USER)
    archive.add_message("Hi", ASSISTANT)
    archive.add_message("Again", USER)
    places = ["a, lines 1-2", "b.pdf, page 3", "a, lines 4-5", "turn 1, user", "turn 1, assistant", "turn 2, user"]
    assert [passage.place for passage in passages(archive)] == places
    assert archive.sources == ["a", "b.pdf", "conversation"]


def test_forks_share_their_passages_and_see_only_their_own():
    archive = holding("The walrus sleeps.")
    twin = archive.fork()
    assert twin.index is archive.index
    twin.add("The heron fishes.", "b")
    twin.remove(twin.of_source("a"))
    archive.add("The otter dives.", "c")
    for view, seen in ((archive, ["a", "c"]), (twin, ["b"])):
        assert sorted(passage.source for passage in search(view, "walrus heron otter", 5)) == seen == view.sources


def test_a_full_archive_drops_its_oldest_and_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        archive = holding("The walrus sleeps.\n\n", PROSE, PROSE, "The heron fishes.", size="16KiB")
        archive.close()
    assert [each.category for each in caught] == [ArchiveFullWarning]
    assert 14_000 < archive.nbytes == sum(records.size((each, b"")) for each in passages(archive)) <= 16_384
    assert archive.count < archive.dropped
    assert not search(archive, "walrus", 1) and search(archive, "heron", 1)
    assert f"dropped its oldest {archive.dropped}" in archive.summary


@pytest.mark.parametrize("size", ["", "lots", "0MiB", "-1MiB", "12", "1TiB", 5, 1.5, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InputError, match="an archive's size"):
        Archive(size)


def test_an_archive_has_no_limit_unless_it_is_given_one():
    assert Archive().limit == Archive(" Unlimited").limit == Archive(Archive().limit).limit == UNLIMITED < 2**53
    assert holding("One.", size="unlimited").summary == "an archive of 1 passage in 37 bytes"


def test_the_text_in_memory_and_the_number_of_files_stay_small(small_segments):
    archive = Archive()
    for number in range(300):
        archive.fork().add_message("A turn that was taken back.", USER)
        archive.add(PROSE[:2000], f"file {number}")
        archive.close()
        segments = [part.segment for part in archive.index.parts]
        assert sum(each.nbytes for each in segments if each.is_in_memory) < index.LARGE_SEGMENT
    assert len(segments) < 8 + 4 * archive.nbytes / index.LARGE_SEGMENT


def test_a_replacement_that_finds_the_disk_full_keeps_the_old_text(small_segments):
    archive = holding("The old text.", size="unlimited")
    with full_disk(), pytest.raises(StateError, match="cannot write the archive's index"), archive.transaction():
        archive.remove(archive.of_source("a"))
        archive.add(PROSE * 8, "a")
        archive.close()
    assert [each.text for each in passages(archive)] == ["The old text."] and search(archive, "old", 1)


def test_a_save_that_fails_loses_nothing_for_the_next(small_segments, tmp_path):
    archive = holding(PROSE, size="unlimited")
    with full_disk(), pytest.raises(StateError):
        storage.save(archive, tmp_path / "state", b"")
    storage.save(archive, tmp_path / "state", b"")
    with container.opened(tmp_path / "state") as file:
        assert passages(storage.load(file)) == passages(holding(PROSE))


@pytest.mark.parametrize("call", [lambda a: a.add(PROSE * 9, "b"), lambda a: a.add_message("Hi", USER), Archive.close])
@pytest.mark.parametrize("where", [(semantic, "embedded"), (records, "encode"), (Archive, "fit")])
def test_ctrl_c_in_the_middle_changes_nothing(call, where, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    archive = holding(PROSE[:900], size="unlimited")
    archive.store()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*where, interrupt)
        call(archive)
    archive.add(PROSE[900:2000], "a")
    assert passages(archive) == passages(holding(PROSE[:2000]))


def test_replacing_every_other_file_reads_and_indexes_only_those(work):
    def cost(files):
        archive = Archive()
        for number in range(files):
            archive.add(f"File {number}.", f"{number}.txt")
        archive.close()
        with work() as done:
            for number in range(0, files, 2):
                before = archive.fork()
                archive.remove(archive.of_source(f"{number}.txt"))
                archive.add(f"New {number}.", f"{number}.txt")
            archive.remove(archive.of_sources(f"{number}.txt" for number in range(1, files, 2)))
        assert f"{files - 1}.txt" in before.sources and len(archive.sources) == files // 2
        return done.steps

    assert cost(600) < 12 * cost(60)
