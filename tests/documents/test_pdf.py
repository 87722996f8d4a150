import sys

import pypdf
import pytest

from tests.documents.files import pdf, read, saved
from tieredkv.documents import UnreadableError, find


def test_each_part_has_its_page_and_blank_pages_are_named(tmp_path):
    notes = []
    (document,) = find(saved(tmp_path / "a.pdf", pdf("First\nline", b"", "Привет 北京")), note=notes.append)
    seen = [(part.page, part.text, round(document.done, 2)) for part in document.parts()]
    assert seen == [(1, "First\nline\n\n", 0.33), (3, "Привет 北京\n\n", 1)]
    assert len(notes) == 1 and "no text layer on page 2 of 3" in notes[0]


@pytest.mark.parametrize(
    ("printed", "meant"),
    [
        ("the oﬃce  ﬁle", "the office file"),
        ("of inter-\nnational trade", "of international trade"),
        ("Größen-\nordnung and SE-\nQUENCE", "Größenordnung and SEQUENCE"),
        ("soft\xad\nware is soft\xader", "software is softer"),
        ("well-known or well-\nknown", "well-known or well-known"),
        ("at run time, a run-\ntime error", "at run time, a run-time error"),
        ("a check, a sum, a checksum, a check-\nsum", "a check, a sum, a checksum, a checksum"),
        ("state-of-\nthe-art Anglo-\nSaxon", "state-of-the-art Anglo-Saxon"),
        ("pages 10-\n12 -\nor so", "pages 10-\n12 -\nor so"),
        ("第二章\n北京是中华人民共和国的首\n都。\n上海", "第二章\n北京是中华人民共和国的首都。\n上海"),
    ],
)
def test_words_are_whole(tmp_path, printed, meant):
    assert read(saved(tmp_path / "a.pdf", pdf(printed))) == (meant + "\n\n", [])


def test_what_was_typed_into_a_form_is_read(tmp_path):
    fields = "/Annots[<</T(who)/TU(Your name)/V(Ana)>> <</T(ok)/FT/Btn/V/Yes>> <</T(no)/FT/Btn/V/Off>>]"
    assert read(saved(tmp_path / "a.pdf", pdf("Form", settings=fields)))[0] == "Form\nYour name: Ana\nok: Yes\n\n"


def test_a_scan_is_refused(tmp_path):
    picture = b"BI /W 1 /H 1 /BPC 8 /CS /G ID a EI"
    with pytest.raises(UnreadableError, match="scan.pdf has no text layer.*OCR"):
        find(saved(tmp_path / "scan.pdf", pdf(picture, picture)))


def test_a_broken_page_is_named_and_the_rest_is_read(tmp_path):
    text, notes = read(saved(tmp_path / "a.pdf", pdf("One", b"BT <zz> Tj (never closed", "Three")))
    assert text == "One\n\nThree\n\n" and "broken on page 2 of 3" in notes[0]


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-256"])
def test_only_a_password_for_opening_stops_the_reading(tmp_path, algorithm):
    for name, password in {"open.pdf": "", "locked.pdf": "secret"}.items():
        writer = pypdf.PdfWriter(saved(tmp_path / name, pdf("Words")))
        writer.encrypt(password, "owner", algorithm=algorithm)
        writer.write(tmp_path / name)
    assert read(tmp_path / "open.pdf")[0] == "Words\n\n"
    with pytest.raises(UnreadableError, match="locked.pdf is encrypted"):
        find(tmp_path / "locked.pdf")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(UnreadableError, match=r"a.pdf: pypdf is not installed.*\[documents\]"):
        find(saved(tmp_path / "a.pdf", pdf("Words")))


def test_a_few_pages_over_the_parsers_limits_are_skipped_but_many_are_refused(tmp_path, monkeypatch):
    def extract_text(page):
        if page.page_number:
            raise pypdf.errors.LimitReachedError("Invalid CID width range")
        return "One"

    monkeypatch.setattr(pypdf.PageObject, "extract_text", extract_text)
    text, notes = read(saved(tmp_path / "a.pdf", pdf(*"abcd")))
    assert text == "One\n\n" and "broken on pages 2, 3, 4 of 4" in notes[0]
    with pytest.raises(UnreadableError, match="is broken or an archive bomb"):
        read(saved(tmp_path / "a.pdf", pdf(*"abcde")))
