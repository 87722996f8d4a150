import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stream.vocabularies import PROSE
from tieredkv import ArchiveFullWarning, InputError
from tieredkv.archive import records
from tieredkv.archive.archive import UNLIMITED, Archive
from tieredkv.archive.cutting import LONGEST
from tieredkv.archive.forgetting import Wanted, drawn_from, having
from tieredkv.archive.passage import ASSISTANT, USER
from tieredkv.archive.ranking import search
from tieredkv.archive.spans import Spans

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def holding(*pieces, source="a", size="1MiB"):
    archive = Archive(size)
    for piece in pieces:
        archive.add(piece, source)
    return archive


def passages(archive):
    return list(archive.newest())[::-1]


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
@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_spans_are_sets(first, second):
    for spans, expected in (
        (Spans.of(first) | Spans.of(second), first | second),
        (Spans.of(first) - Spans.of(second), first - second),
    ):
        assert [spans.at(position) for position in range(len(spans))] == sorted(expected)
        assert spans.positions(np.arange(41)).tolist() == list(range(len(expected)))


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


def test_forks_share_an_index_and_see_only_their_own():
    archive = holding("The walrus sleeps.")
    twin = archive.fork()
    twin.add("The heron fishes.", "b")
    twin.remove(twin.of_source("a"))
    archive.add("The otter dives.", "c")
    assert twin.index is archive.index
    for view, seen in ((archive, ["a", "c"]), (twin, ["b"])):
        assert sorted(passage.source for passage in search(view, "walrus heron otter", 5)) == seen == view.sources


def test_a_full_archive_drops_its_oldest_and_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        archive = holding("The walrus sleeps.\n\n", PROSE, PROSE, "The heron fishes.", size="16KiB")
        archive.close()
    assert [each.category for each in caught] == [ArchiveFullWarning]
    assert 14_000 < archive.nbytes == sum(records.size((each, b"")) for each in passages(archive)) <= 16_384
    assert len(archive.index.held) == len(archive.ids) < archive.dropped
    assert not search(archive, "walrus", 1) and search(archive, "heron", 1)
    assert f"dropped its oldest {archive.dropped}" in archive.summary


@pytest.mark.parametrize("size", ["", "lots", "0MiB", "-1MiB", "12", "1TiB", 5, 1.5, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InputError, match="an archive's size"):
        Archive(size)


@quick
@given(st.integers(0, 2900), st.integers(12, 900))
def test_a_text_is_found_to_be_forgotten_wherever_passages_cut_it(start, length):
    text = " ".join(f"w{number}" for number in range(800))
    archive, wanted = holding(text), text[start : start + length].strip()
    archive.remove(having(archive, Wanted(wanted)))
    start, kept = text.index(wanted), passages(archive)
    untouched = [p for p in passages(holding(text)) if p.start + len(p.text) <= start or p.start >= start + len(wanted)]
    assert kept == untouched


@pytest.mark.parametrize(
    ("text", "is_in"),
    [("my Tom Lee", True), ("TOM\n  LEE.", True), ("xTom Leex", True), ("Ｔom Lee", True), ("atom leeway", False)],
)
def test_case_and_spacing_hide_nothing_that_is_to_be_forgotten(text, is_in):
    assert Wanted("Tom Lee").is_in(text) == is_in


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ("紫色长颈鹿七号", "口令是紫色\n长颈鹿七号"),
        ("hunter2", "密码是Hunter2请记住"),
        ("Odalys", "Odal\xadys"),
        ("4111111111111111", "4111 1111 1111 1111"),
        ("4111 1111", "41111111"),
    ],
)
def test_a_text_to_forget_is_found_as_it_is_really_written(wanted, text):
    assert Wanted(wanted).is_in(text)


def test_answers_that_give_a_source_away_go_with_it():
    archive = holding("The vault opens with the word quillfeather. It is on the second floor of the bank.")
    archive.add("The bank has a second door, a floor, and a good word for it.", "b")
    answers = {"Say quillfeather.": True, "On the second floor of it.": True, "A bank door is good.": False}
    for answer in answers:
        archive.add_message("Well?", USER)
        archive.add_message(answer, ASSISTANT)
    drawn = [passage.text for _, (passage, _) in archive.index.entries(drawn_from(archive, archive.of_source("a")))]
    assert drawn == [answer for answer, is_drawn in answers.items() if is_drawn]


def test_an_archive_has_no_limit_unless_it_is_given_one():
    assert Archive().limit == Archive(" Unlimited").limit == Archive(Archive().limit).limit == UNLIMITED < 2**53
    assert holding("One.", size="unlimited").summary == "an archive of 1 passage in 37 bytes"
