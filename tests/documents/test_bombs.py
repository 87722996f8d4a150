import gzip
import io
import random
import zipfile

import pytest

from tests.documents.files import W, docx, epub, paragraph, pdf, read, saved, zipped
from tieredkv.documents import UnreadableError, find, formats, limits
from tieredkv.documents.limits import MIB
from tieredkv.documents.reading import Reading

LEVELS = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
ENTITIES = f'<!DOCTYPE a [<!ENTITY e0 "aaaa">{LEVELS}]>'
ZIPPED = {
    "body": lambda: docx(paragraph("a" * 20 * MIB)),
    "styles": lambda: docx(paragraph("a"), styles=" " * 20 * MIB),
    "chapters": lambda: epub(dict.fromkeys("abcde", "a" * 4 * MIB), "abcde"),
    "sheet": lambda: zipped({"xl/workbook.xml": "", "xl/worksheets/sheet1.xml": " " * 20 * MIB}),
}


def with_body(xml):
    archive = zipfile.ZipFile(io.BytesIO(docx("")))
    return zipped({name: archive.read(name) for name in archive.namelist()} | {"word/document.xml": xml})


@pytest.mark.parametrize("kind", ZIPPED)
def test_a_zipped_bomb_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, kind):
    data = ZIPPED[kind]()
    with pytest.raises(UnreadableError, match="archive bomb"):
        find(saved(tmp_path / "bomb", data))
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("a member was unpacked"))
    with pytest.raises(UnreadableError, match="archive bomb"):
        formats.look_into_zip(io.BytesIO(data), len(data), Reading("bomb", None, print))


def test_a_large_blank_picture_is_no_bomb(tmp_path):
    data = docx(paragraph("Words"), files={"word/media/a.bmp": bytes(20 * MIB)})
    assert read(saved(tmp_path / "a.docx", data))[0] == "Words\n"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: docx("<a>" * MIB), "depth"),
        (lambda: with_body(f"{ENTITIES}<w:document {W}>{paragraph('a&e10;')}</w:document>"), "entity"),
        (lambda: epub({"a": f"{ENTITIES}<a>&e10;</a>"}, "a"), "entity bomb"),
    ],
)
def test_an_xml_bomb_is_refused(tmp_path, make, cause):
    with pytest.raises(UnreadableError, match=cause):
        find(saved(tmp_path / "bomb", make()))


@pytest.mark.parametrize("name", ["a.gz", "a.html.gz"])
def test_a_gzip_bomb_is_refused_before_any_of_its_text_is_given(tmp_path, name):
    with pytest.raises(UnreadableError, match="archive bomb"):
        find(saved(tmp_path / name, gzip.compress(b"a" * MIB) * 1000))


def test_a_gzip_bomb_after_honest_text_is_refused_when_it_is_reached(tmp_path):
    honest = gzip.compress(random.Random(0).randbytes(300_000).hex().encode())
    (document,) = find(saved(tmp_path / "a.gz", honest + gzip.compress(b"a" * MIB) * 1000))
    lengths = []
    with pytest.raises(UnreadableError, match="archive bomb"):
        lengths.extend(len(part.text) for part in document.parts())
    assert 600_000 < sum(lengths) < 50 * MIB


def test_a_pdf_that_draws_without_end_is_stopped(tmp_path, monkeypatch):
    form = b"BT /F 9 Tf <0061> Tj ET" + b" " * MIB
    assert "a" in read(saved(tmp_path / "a.pdf", pdf(b"/X Do ", form=form)))[0]
    monkeypatch.setattr(limits, "time_limit", lambda size: 0.3)
    with pytest.raises(UnreadableError, match="is too complex, or a bomb"):
        find(saved(tmp_path / "a.pdf", pdf(b"/X Do " * 100_000, form=form)))
