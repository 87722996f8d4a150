import tracemalloc
import zipfile

import pypdf
import pytest

from tests.documents.files import docx, epub, paragraph, pdf, read, saved, zipped
from tieredkv.documents import UnreadableError, find
from tieredkv.documents.limits import MIB

ENTITIES = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><a>&b;</a>'
ZIPPED = {
    "body": (lambda: docx(paragraph("a" * 20 * MIB)), "archive bomb"),
    "styles": (lambda: docx(paragraph("a"), styles=" " * 9 * MIB), "archive bomb"),
    "chapters": (lambda: epub(dict.fromkeys("abcde", "a" * 4 * MIB), "abcde"), "archive bomb"),
    "nesting": (lambda: docx("<a>" * MIB), "nests deeper"),
    "entities in Word": (lambda: zipped({"word/document.xml": ENTITIES}), "entity bomb"),
    "entities in a book": (lambda: epub({"a": ENTITIES}, "a"), "entity bomb"),
    "bzip2": (lambda: zipped({"word/document.xml": "<a/>"}, zipfile.ZIP_BZIP2), "other than deflate"),
}


@pytest.mark.parametrize("kind", ZIPPED)
def test_a_zipped_bomb_is_refused_before_it_is_unpacked(tmp_path, kind):
    make, cause = ZIPPED[kind]
    path = saved(tmp_path / "bomb", make())
    read(saved(tmp_path / "imports", "text"))
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError, match=cause):
            find(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("pages", "size"), [(1, 20 * MIB), (20, MIB)])
def test_a_pdf_bomb_is_refused_before_a_page_is_parsed(tmp_path, monkeypatch, pages, size):
    monkeypatch.setattr(pypdf.PageObject, "extract_text", lambda page: pytest.fail("a page was parsed"))
    with pytest.raises(UnreadableError, match="archive bomb"):
        find(saved(tmp_path / "a.pdf", pdf(*[b" " * size] * pages)))


def test_a_form_counts_each_time_that_it_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr("tieredkv.documents.pdf.unpacking_limit", lambda size: 50_000)
    form = b"BT /F 9 Tf <0061> Tj ET" + b" " * 10_000
    assert "a" in read(saved(tmp_path / "a.pdf", pdf(b"/X Do ", form=form)))[0]
    with pytest.raises(UnreadableError, match="archive bomb"):
        find(saved(tmp_path / "a.pdf", pdf(b"/X Do " * 20, form=form)))
