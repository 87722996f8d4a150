"""Passages that name their slide or sheet."""

import pytest
from safetensors import safe_open

from tests.archive.test_archive import passages
from tests.archive.test_search import recalled
from tests.archive.test_storage import opened
from tests.hf.test_formats import FIXTURES
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, tokenizer_of
from tieredkv import InputError, Stream, container
from tieredkv.archive import storage
from tieredkv.archive.archive import Archive
from tieredkv.archive.ranking import search
from tieredkv.session.retrieval import quoted

TOKENIZER = tokenizer_of("bytes", TEMPLATE)


@pytest.fixture
def stream():
    return Stream(model_for(TOKENIZER), TOKENIZER, "sink:4,252", archive="1MiB")


def version_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()["tieredkv"]


def test_sections_are_cited_and_never_joined(stream):
    stream.feed("the walrus eats", source="deck.pptx", section="slide 3")
    stream.feed("the walrus sleeps", source="deck.pptx", section="slide 4", skim=True)
    stream.feed("the walrus swims", source="deck.pptx", section="slide 5", skim=True)
    shown = quoted(recalled(stream.archive, "Tell me about the walrus"))
    assert sorted(shown.strip().split("\n\n")) == [
        "[From deck.pptx, slide 3]\nthe walrus eats",
        "[From deck.pptx, slide 4]\nthe walrus sleeps",
        "[From deck.pptx, slide 5]\nthe walrus swims",
    ]
    assert stream.search("sleeps")[0].place == "deck.pptx, slide 4"


@pytest.mark.parametrize("section", ["", 3, "\ud800", "x" * 5000], ids=range(4))
def test_a_section_that_cannot_be_stored_is_refused(stream, section):
    with pytest.raises(InputError, match="a section"):
        stream.feed("Text.", section=section)


def test_forgetting_renames_a_sheet_and_keeps_the_place_of_the_rest(stream, tmp_path):
    stream.feed("Rent is 900.\n", source="a.xlsx", section="sheet Odalys 1", skim=True)
    stream.feed("Fuel is 70.\n", source="a.xlsx", section="sheet Odalys 2", skim=True)
    stream.feed("Odalys pays. Food is 300.\n", source="a.xlsx", section="sheet Q3", skim=True)
    stream.save(tmp_path / "state")
    stream = Stream.load(stream.model, TOKENIZER, tmp_path / "state")
    stream.forget(text="Odalys")
    stream.save(tmp_path / "state")
    assert b"Odalys" not in (tmp_path / "state").read_bytes()
    places = [stream.search(word)[0].place for word in ("rent", "fuel", "food")]
    assert places == ["a.xlsx, [forgotten] 1", "a.xlsx, [forgotten] 2", "a.xlsx, sheet Q3"]


def test_a_file_takes_the_fifth_format_with_its_first_section_also_in_place(small_segments, tmp_path, monkeypatch):
    archive, path = Archive(), tmp_path / "state"
    archive.add("Plain prose has no headings. " * 10_000, "old", skimmed=True)
    storage.save(archive, path, b"memory")
    assert version_of(path) == "3"
    monkeypatch.setattr(container, "write", lambda *_: pytest.fail("it was written anew"))
    for text, section in [(PROSE, "sheet 東京"), (PROSE, None)]:  # the second finds the sections in the index alone
        archive = opened(path)[0]
        archive.add(text, "new", skimmed=True, section=section)
        storage.save(archive, path, b"memory")
        assert version_of(path) == "5" and passages(opened(path)[0]) == passages(archive)
    storage.remove_index(path)
    assert passages(opened(path)[0]) == passages(archive)
    assert {passage.section for passage in archive.newest()} == {None, "sheet 東京"}


def test_the_fifth_format_opens_whole():
    archive = opened(FIXTURES / "format-5-sections.tkv")[0]
    places = [search(archive, word, 1)[0].place for word in ("Odalys", "walrus", "rent 900")]
    assert places == ["lease.pdf, page 2", "deck.pptx, slide 3", "budget.xlsx, sheet Zürich"]
    archive = opened(FIXTURES / "format-5-headings.passages")[0]  # which has no memory
    row, method = (search(archive, word, 1)[0] for word in ("K-1", "start"))
    assert row.headings == ("# Pumps", "## Héron", "| part | weight |")
    assert (method.headings, method.section) == (("class Pump", "    def start"), "cell 2")
