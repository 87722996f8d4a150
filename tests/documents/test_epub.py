import pytest

from tests.documents.files import epub, read, saved
from tieredkv.documents import UnreadableError, find


def test_chapters_come_in_the_order_of_the_spine(tmp_path):
    head = '<!DOCTYPE html [<!ENTITY nbsp "&#160;">]><head><title>Book</title><script src="a.js"/></head>'
    chapters = {"a.xhtml": f"{head}<p>Sec&shy;ond", "b.xhtml": "Not in the spine", "z é.xhtml": f"{head}<h1>Früh</h1>"}
    book = saved(tmp_path / "a.epub", epub(chapters, ["z é.xhtml", "a.xhtml"]))
    assert read(book, encoding="cp1251") == ("# Früh\n\nSecond\n", [])


def test_a_missing_chapter_is_named(tmp_path):
    text, notes = read(saved(tmp_path / "a.epub", epub({"a": "One"}, ["a", "b"])))
    assert text == "One\n" and "lacks 1 of its 2 chapters, such as book/b" in notes[0]


def test_encrypted_chapters_are_refused_but_encrypted_fonts_are_not(tmp_path):
    def book(member):
        listing = {"META-INF/encryption.xml": f'<encryption><CipherReference URI="{member}"/></encryption>'}
        return saved(tmp_path / "a.epub", epub({"a": "One"}, ["a"], listing))

    assert read(book("book/font.otf"))[0] == "One\n"
    with pytest.raises(UnreadableError, match="a.epub is encrypted with DRM"):
        find(book("book/a"))
