import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.archive.test_archive import full_disk, holding, passages, quick
from tests.stream.vocabularies import PROSE
from tieredkv import StateError, container
from tieredkv.archive import semantic, storage
from tieredkv.archive.archive import Archive
from tieredkv.archive.forgetting import Wanted, drop_sources, drop_text, having, redact_names
from tieredkv.archive.passage import ASSISTANT, USER
from tieredkv.archive.ranking import search

SECRET = "zyxwvuqq"  # no word shares its start, so the index holds it whole too
WRAPPED = "The lock of the shed behind the house opens with the code\nwhich is 4821, as the agent "
WRAPPED += "told us on the day that\nwe came. "


def forget(archive, text):
    gone = []
    drop_text(archive, Wanted(text), gone.append)
    return gone


def texts(archive):
    return [passage.text for passage in passages(archive)]


@pytest.mark.parametrize(
    ("before", "gone", "after"),
    [
        ("", "My lock code is 4821. ", "I am allergic to peanuts."),
        ("i like tea. ", "my code is 4821! ", "i am allergic"),
        ("I like tea. ", "Dr. J. Lee has 4821, e.g. here.", "\nI am allergic."),
        ("Take plan B. ", "It is 4821. ", "Pi is 3.14."),
        ("- milk\n", "- code 4821\n", "- eggs\n"),
        ("1. Milk\r\n", "2. Code 4821\r\n", "3. Eggs\r\n"),
        ("milk\n", "code 4821\n", "eggs and ham."),
        ("| Ann | 1 |\n", "| Bob. Sr | 4821 |\n", "| Cy | 3 |\n"),
        ("09:00 door opened\n" * 40, "09:01 code 4821 typed\n", "09:02 door shut\n" * 40),
        (f"{'user logged in from the gate ' * 2}\n" * 3, "user typed 4821\n", "user left\n"),
        ("We moved. ", WRAPPED, "It rains."),
        ("我喜欢茶。", "密码是4821。", "我对花生过敏。"),
        ("It rains. " * 30, "This " + "goes on and " * 50 + "has 4821 " + "and goes on " * 15 + "to here. ", "Dry."),
    ],
)
def test_only_the_sentence_or_the_line_goes(before, gone, after):
    archive = holding(before + gone + after)
    (reported,) = forget(archive, "4821")
    assert (reported.text, reported.start, reported.line) == (gone, len(before), 1 + before.count("\n"))
    assert "".join(texts(archive)) == before + after


def test_the_rest_of_a_chat_keeps_its_order_and_its_turns():
    archive = Archive()
    archive.add_message("My lock code is 4821. I am allergic to peanuts.", USER)
    archive.add_message("Great, 4821 it is. Your lock is safe with me. Avoid satay.", ASSISTANT)
    archive.add_message("I like tea.", USER)
    archive.add_message("Great choice.", ASSISTANT)
    gone = [each.text for each in forget(archive, "4821")]
    assert gone == ["My lock code is 4821. ", "Great, 4821 it is. ", "Your lock is safe with me. "]
    assert texts(archive) == ["I am allergic to peanuts.", "Avoid satay.", "I like tea.", "Great choice."]
    assert [each.turn for each in passages(archive)] == [1, 1, 2, 2]
    assert search(archive, "allergic", 1)[0].place == "turn 1, user" and not search(archive, "lock 4821", 1)


@quick
@given(st.integers(0, 2900), st.integers(12, 900), st.sampled_from([". ", ".\n", "\n", "!\n\n"]))
def test_a_text_goes_wherever_passages_cut_it_and_the_rest_keeps_its_places(start, length, stop):
    sentences = [" ".join(f"W{first + n}" for n in range(7)) + stop for first in range(0, 800, 7)]
    text = "".join(sentences)
    archive, wanted = holding(text), text[start : start + length].strip()
    first = text.index(wanted)
    starts = [text.index(each) for each in sentences]
    hit = [at < first + len(wanted) and first < at + len(each) for at, each in zip(starts, sentences, strict=True)]
    forget(archive, wanted)
    assert "".join(texts(archive)) == "".join(each for each, goes in zip(sentences, hit, strict=True) if not goes)
    for passage in passages(archive):
        assert text.startswith(passage.text, passage.start) and passage.line == 1 + text.count("\n", 0, passage.start)


def test_text_with_no_sentences_loses_only_the_passage():
    text = ",".join(map(str, range(10_000, 11_000)))
    archive = holding(text)
    (gone,) = forget(archive, "10500")
    assert len(gone.text) <= 360 and "".join(texts(archive)) == text.replace(gone.text, "")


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
    for answer in ("Say quillfeather. Be quick.", "On the second floor of it.", "A bank door is good."):
        archive.add_message("Well?", USER)
        archive.add_message(answer, ASSISTANT)
    gone = []
    assert drop_sources(archive, ["a"], gone.append) == 3
    assert [each.text for each in gone[1:]] == ["Say quillfeather. ", "On the second floor of it."]
    assert [each.text for each in passages(archive) if each.speaker == ASSISTANT] == [
        "Be quick.",
        "A bank door is good.",
    ]


def test_what_is_left_of_a_passage_gets_an_embedding_of_its_own(monkeypatch):
    monkeypatch.setattr(semantic, "embedded", lambda texts: [text.encode().ljust(384) for text in texts])
    archive = holding("My code is 4821. I am allergic.")
    forget(archive, "4821")
    assert archive.index.embeddings()[1].tobytes() == b"I am allergic.".ljust(384)


def test_a_renamed_source_keeps_its_place():
    archive = holding("One.", source="Hunter2.txt")
    for source in ("[forgotten] 1", "hunter2/b"):
        archive.add("More.", source)
    assert redact_names(archive, Wanted("Hunter2")) and not search(archive, "hunter2", 1)
    assert archive.sources == ["[forgotten] 2", "[forgotten] 1", "[forgotten] 3"]


def test_forgetting_that_fails_half_way_changes_nothing(small_segments):
    def interrupt(_):
        raise KeyboardInterrupt

    archive = holding(f"It is {SECRET}. ", PROSE * 3, f"Again, {SECRET}.", size="unlimited")
    before = passages(archive)
    with full_disk(), pytest.raises(StateError):
        forget(archive, SECRET)
    with pytest.raises(KeyboardInterrupt):
        drop_sources(archive, ["a"], interrupt)
    assert passages(archive) == before and len(having(archive, Wanted(SECRET))) == 2


def files_with(text, *folders):
    """Among those in `folders`, and the deleted ones that this process has open."""
    found = []
    for path in [*Path("/proc/self/fd").iterdir(), *(path for folder in folders for path in folder.rglob("*"))]:
        with suppress(OSError):
            is_ours = path.parts[1] != "proc" or os.readlink(path).startswith(tuple(map(str, folders)))  # noqa: PTH115
            if is_ours and stat.S_ISREG(path.stat().st_mode) and text.encode() in path.read_bytes():
                found.append(path)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads open files through /proc")
@pytest.mark.parametrize("by_source", [False, True])
@pytest.mark.parametrize("is_reopened", [False, True])
@pytest.mark.parametrize("after", [0, 3])
def test_what_is_forgotten_is_in_no_file(by_source, is_reopened, after, small_segments, tmp_path):
    archive, path = holding(PROSE * 3, size="unlimited"), tmp_path / "state"
    archive.add(f"The word is {SECRET}.", "secret")
    archive.add(PROSE * after, "b")
    storage.save(archive, path, b"")
    if is_reopened:
        with container.opened(path) as file:
            archive = storage.load(file)
    assert len(files_with(SECRET, tmp_path, small_segments)) >= (3 if after else 1)
    older, archive = archive, archive.fork()
    if by_source:
        drop_sources(archive, ["secret"], lambda _: None)
    else:
        forget(archive, SECRET)
    assert search(older, SECRET, 1)
    del older
    assert is_reopened or not files_with(SECRET, small_segments)
    storage.save(archive, path, b"")
    assert not files_with(SECRET, tmp_path, small_segments) and search(archive, "assert", 1)


def test_the_work_of_forgetting_grows_as_the_archive_does(work):
    def names(count):
        archive = Archive()
        for number in range(count):
            archive.add(f"File {number}.", f"payroll/{number}.txt")
        with work() as done:
            assert redact_names(archive, Wanted("payroll"))
        return done.steps

    def line(turns):
        archive = Archive()
        for turn in range(turns):
            archive.add_message(f"Tell me about the topic t{turn}.", USER)
            archive.add_message(f"The topic is wide, and t{turn} is a part of it.", ASSISTANT)
        with work() as done:
            assert len(forget(archive, "the topic t7.")) == 2
        return done.steps

    assert names(500) < 12 * names(50) and line(300) < 12 * line(30)
