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


@pytest.mark.parametrize(
    ("chapter", "text"),
    [
        (
            "<p>Before</p><pre><![CDATA[<!DOCTYPE x [<!ELEMENT x ANY>]>]]></pre>",
            "Before\n\n```\n<!DOCTYPE x [<!ELEMENT x ANY>]>\n```",
        ),
        ('<?xml version="1.0"?><!DOCTYPE html [<!ENTITY who "Ana">]><p>&who; &amp; I</p>', "Ana & I"),
        ('<head><title/><style a="/"/></head><p>One<br/>two<textarea/></p><p>Three</p>', "One\ntwo\n\nThree"),
        (
            '<svg><text><tspan y="0">On</tspan><tspan y="0">e</tspan><tspan y="9">two</tspan></text></svg>',
            "One\ntwo",
        ),
        ("<svg:svg><desc>no</desc><svg:text>One</svg:text><svg:text>two</svg:text></svg:svg>", "One\ntwo"),
    ],
)
def test_a_chapter_is_read_as_xml(tmp_path, chapter, text):
    assert read(saved(tmp_path / "a.epub", epub({"a": chapter}, ["a"]))) == (text + "\n", [])


def test_a_binary_chapter_is_named_and_the_rest_is_read(tmp_path):
    text, notes = read(saved(tmp_path / "a.epub", epub({"a": "One", "b": bytes(range(256)) * 9, "c": "Three"}, "abc")))
    assert text == "One\n\nThree\n" and "no readable text in 1 of its chapters, such as book/b" in notes[0]


def test_an_svg_page_is_read_and_a_foreign_one_gives_way_to_its_fallback(tmp_path):
    items = '<item id="a" href="a" media-type="image/svg+xml"/><item id="c" href="c" media-type="text/html"/>'
    items += '<item id="b" href="b" media-type="image/png" fallback="c"/>'
    index = f'<opf:package>{items}<opf:itemref idref="a"/><opf:itemref idref="b"/></opf:package>'
    book = epub({"a": "<svg><text>One</text></svg>", "c": "Two"}, [], {"book/content.opf": index})
    assert read(saved(tmp_path / "a.epub", book)) == ("One\n\nTwo\n", [])
