import io
import sys

import pypdf
import pytest

from tests.documents.files import pdf, read, saved
from tieredkv.documents import UnreadableError, find
from tieredkv.documents import pdf as reader
from tieredkv.documents.reading import Reading


def test_each_part_has_its_page_and_blank_pages_are_named(tmp_path):
    notes = []
    (document,) = find(saved(tmp_path / "a.pdf", pdf("First\nline", b"", "Привет 北京")), note=notes.append)
    seen = [(part.page, part.text) for part in document.parts()]
    assert seen == [(1, "First\nline\n\n"), (3, "Привет 北京\n\n")]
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


def test_what_was_typed_onto_a_page_is_read(tmp_path):
    typed = "/Annots[<</Subtype/FreeText/T(Ana)/Contents(Paid)>>]"
    assert read(saved(tmp_path / "a.pdf", pdf("Bill", settings=typed)))[0] == "Bill\nadded text: Paid\n\n"


def test_a_scan_is_refused(tmp_path):
    picture = b"BI /W 1 /H 1 /BPC 8 /CS /G ID a EI"
    with pytest.raises(UnreadableError, match="scan.pdf has no text layer.*OCR"):
        find(saved(tmp_path / "scan.pdf", pdf(picture, picture)))


def test_a_broken_page_is_named_and_the_rest_is_read(tmp_path):
    text, notes = read(saved(tmp_path / "a.pdf", pdf("One", b"BT <zz> Tj (never closed", "Three")))
    assert text == "One\n\nThree\n\n" and "on page 2 of 3: scanned, blank or broken" in notes[0]


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-256"])
def test_only_a_password_for_opening_stops_the_reading(tmp_path, algorithm):
    for name, password in {"open.pdf": "", "locked.pdf": "secret"}.items():
        writer = pypdf.PdfWriter(saved(tmp_path / name, pdf("Words")))
        writer.encrypt(password, "owner", algorithm=algorithm)
        writer.write(tmp_path / name)
    assert read(tmp_path / "open.pdf")[0] == "Words\n\n"
    with pytest.raises(UnreadableError, match="locked.pdf is encrypted"):
        find(tmp_path / "locked.pdf")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(UnreadableError, match=r"a.pdf: pypdfium2 is not installed.*\[documents\]"):
        next(reader.read(io.BytesIO(pdf("Words")), Reading("a.pdf", None, print)))


def drawn(*pieces):
    """Each piece is x, y, a size and a string in Helvetica."""
    return "".join(f"BT /H {size} Tf {x} {y} Td ({text}) Tj ET " for x, y, size, text in pieces).encode()


@pytest.mark.parametrize(
    ("commands", "text"),
    [
        (rb"BT /H 12 Tf 50 700 Td [(Pr) -111 (\310) 444 (ufung, na) 27 (\310) 305 (\365ve)] TJ ET", "Prüfung, naïve"),
        (rb"BT /H 12 Tf 50 700 Td [(gar) -83 (\313) 416 (con, cafe) 444 (\302)] TJ ET", "garçon, café"),
        (drawn((50, 700, 12, r"it\302s \301a\301")), "it´s `a`"),
        (
            drawn(*[(50 + shift, 700 - 14 * n, 12, "Bold") for shift in (0, 0.4) for n in range(8)]),
            "\n".join(["Bold"] * 8),
        ),
        (
            drawn(*[(50 + 7 * n + shift, 700, 12, c) for n, c in enumerate("Testing it") for shift in (0, 0.3)]),
            "Testing it",
        ),
        (drawn((50, 700, 12, "10"), (63.4, 705, 8, "6"), (72, 700, 12, "cells")), "10^6 cells"),
        (drawn((50, 700, 20, "Title"), (50, 670, 12, "Ordinary text")), "# Title\n\nOrdinary text"),
    ],
    ids=["accent first", "accent last", "no accent", "lines twice", "letters twice", "exponent", "heading"],
)
def test_the_text_is_what_the_page_shows(tmp_path, commands, text):
    assert read(saved(tmp_path / "a.pdf", pdf(commands))) == (text + "\n\n", [])


def test_a_font_with_no_unicode_map_is_named_like_a_scan(tmp_path):
    glyphs = b"BT /G 12 Tf 50 600 Td <0037004b0048> Tj ET"
    text, notes = read(saved(tmp_path / "a.pdf", pdf("One", drawn((50, 700, 12, "Two")) + glyphs, glyphs)))
    assert text == "One\n\nTwo\n\ufffd\ufffd\ufffd\n\n"
    assert len(notes) == 1 and "no Unicode map on pages 2, 3 of 3" in notes[0]
    with pytest.raises(UnreadableError, match="no text layer.*no Unicode map.*OCR"):
        find(saved(tmp_path / "a.pdf", pdf(glyphs)))


def test_the_codes_of_a_bitmap_font_of_tex_are_kept(tmp_path):
    codes = "the quick brown fox \x1cnds it".encode("utf-16-be").hex()
    text, notes = read(saved(tmp_path / "a.pdf", pdf(f"BT /G 12 Tf 50 600 Td <{codes}> Tj ET".encode())))
    assert text == "the quick brown fox finds it\n\n" and "no Unicode map" in notes[0]


def test_a_field_inherits_its_name_and_value(tmp_path):
    writer = pypdf.PdfWriter(
        saved(
            tmp_path / "a.pdf", pdf("Form", settings="/Annots[<</Subtype/Widget>>]", catalog="/AcroForm<</Fields[]>>")
        )
    )
    names, text = pypdf.generic.NameObject, pypdf.generic.TextStringObject
    field = {names("/FT"): names("/Tx"), names("/T"): text("who"), names("/V"): text("Ana")}
    widget = writer.pages[0]["/Annots"][0]
    widget[names("/Parent")] = writer._add_object(pypdf.generic.DictionaryObject(field))
    writer.write(tmp_path / "b.pdf")
    assert read(tmp_path / "b.pdf")[0] == "Form\nwho: Ana\n\n"
