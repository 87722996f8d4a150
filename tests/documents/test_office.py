"""The office formats other than .docx."""

import io
import re
from struct import pack, pack_into

import anydoc
import pytest

from tests.documents.files import OOXML, W, docx, links, paragraph, saved, zipped
from tieredkv.documents import UnreadableError, find, office
from tieredkv.documents.reading import Reading


@pytest.fixture
def notes():
    return []


@pytest.fixture
def parts_of(tmp_path, notes):
    def parts(name, data):
        (document,) = find(saved(tmp_path / name, data), note=notes.append)
        return [(part.section, part.text.strip()) for part in document.parts()]

    return parts


SLIDES = f'{W} xmlns="{OOXML}/presentationml/2006/main"'
SHEETS = f'{W} xmlns="{OOXML}/spreadsheetml/2006/main"'


def shape(*runs):
    return f"<sp><txBody><a:p>{''.join(f'<a:r>{run}</a:r>' for run in runs)}</a:p></txBody></sp>"


def test_slides_have_their_true_numbers_with_notes_and_groups(parts_of):
    power = shape("<a:t>10</a:t>", '<a:rPr baseline="30000"/><a:t>6</a:t>')
    grouped = shape('<a:rPr><a:sym typeface="Symbol"/></a:rPr><a:t>5 \uf06dg</a:t>')
    footer = shape("<a:t>Draft</a:t>").replace("<sp>", '<sp><nvSpPr><nvPr><ph type="ftr"/></nvPr></nvSpPr>')
    slides = {"c.xml": power, "b.xml": "", "a.xml": f"<grpSp>{grouped}</grpSp>{footer}"}
    order = "".join(f'<sldId r:id="{name}"/>' for name in slides)
    members = {
        f"ppt/{name}": f'<sld {SLIDES} show="0"><cSld><spTree>{shapes}</spTree></cSld></sld>'
        for name, shapes in slides.items()
    }
    members["_rels/.rels"] = links(("officeDocument", "ppt/presentation.xml"))
    members["ppt/presentation.xml"] = f"<presentation {SLIDES}><sldIdLst>{order}</sldIdLst></presentation>"
    members["ppt/_rels/presentation.xml.rels"] = links(*(("slide", name) for name in slides))
    members["ppt/_rels/c.xml.rels"] = links(("notesSlide", "notes.xml"))
    members["ppt/notes.xml"] = f"<notes {SLIDES}>{shape('<a:t>Say this</a:t>')}</notes>"
    assert parts_of("a.pptx", zipped(members)) == [("slide 1", "10^6\n\n> Say this"), ("slide 3", "5 µg\n\nDraft")]


def xlsx(more=None, **sheets):
    """Every sheet is hidden. Style 1 is a date, and style 2 a percentage."""
    order = "".join(f'<sheet name="{name}" state="hidden" r:id="{name}"/>' for name in sheets)
    members = {f"xl/{name}": f"<worksheet {SHEETS}>{content}</worksheet>" for name, content in sheets.items()}
    members["_rels/.rels"] = links(("officeDocument", "xl/workbook.xml"))
    members["xl/workbook.xml"] = f"<workbook {SHEETS}><sheets>{order}</sheets></workbook>"
    members["xl/_rels/workbook.xml.rels"] = links(*(("worksheet", name) for name in sheets))
    styles = '<cellXfs><xf/><xf numFmtId="14"/><xf numFmtId="10"/></cellXfs>'
    members |= more or {}
    return zipped(members | {"xl/styles.xml": f"<styleSheet {SHEETS}>{styles}</styleSheet>"})


def cells(**values):
    rows = "".join(f'<row hidden="1"><c r="{place}"><v>{value}</v></c></row>' for place, value in values.items())
    return f"<sheetData>{rows}</sheetData>"


def test_a_sheet_shows_dates_percentages_and_the_results_of_formulas(parts_of, notes):
    row = '<c r="A1" s="1"><v>45356</v></c><c r="B1" s="2"><v>0.256</v></c><c r="C1"><f>1+2</f><v>3</v></c>'
    parts = parts_of("a.xlsx", xlsx(Budget=f"<sheetData><row>{row}</row></sheetData>"))
    assert parts == [("sheet Budget", "## Budget\n\n| 2024-03-05 | 25.60% | 3 |\n| --- | --- | --- |")] and not notes


def test_a_formula_without_a_result_is_named(parts_of, notes):
    parts_of("a.xlsx", xlsx(A='<sheetData><row><c r="A1"><v>1</v></c><c r="B1"><f>A1</f><v/></c></row></sheetData>'))
    assert "formulas that were saved without a value" in notes[0]


def test_the_charts_and_comments_of_a_workbook_are_named(parts_of, notes):
    more = {"xl/charts/chart1.xml": "<chartSpace/>", "xl/comments1.xml": '<comments><comment ref="A1"/></comments>'}
    parts_of("a.xlsx", xlsx(more, A=cells(A1=1)))
    assert notes[0].endswith("a.xlsx was read without charts, comments")


def test_far_and_merged_cells_keep_their_columns(parts_of):
    merged = cells(A1=1, B1=2, C1=3, A2=4, C2=5) + '<mergeCells><mergeCell ref="A2:B2"/></mergeCells>'
    assert parts_of("a.xlsx", xlsx(Empty="", Merged=merged, Far=cells(A1=1, XFD1048576=2))) == [
        ("sheet Merged", "## Merged\n\n| 1 | 2 | 3 |\n| --- | --- | --- |\n| 4 |  | 5 |"),
        ("sheet Far", "## Far\n\n| 1 |  |\n| --- | --- |\n|  | 2 |"),
    ]


def test_a_cell_with_no_address_follows_the_one_before(parts_of):
    rows = '<row r="5"><c r="A5"><v>1</v></c><c><v>2</v></c></row><row r="6"><c r="A6"/><c><v>3</v></c></row>'
    ((_, text),) = parts_of("a.xlsx", xlsx(A=f"<sheetData>{rows}</sheetData>"))
    assert text == "## A\n\n| 1 | 2 |\n| --- | --- |\n|  | 3 |"


def test_a_long_sheet_is_read_in_batches_under_its_first_row(monkeypatch):
    monkeypatch.setattr(office.mends, "BATCH", 120)
    data = xlsx(Long=cells(**{f"A{number}": number for number in range(1, 7)}), Short=cells(A1=9))
    long, short = office.read(io.BytesIO(data), Reading("a.xlsx", None, print))
    assert re.findall(r"\d", long.text) == list("1234156") and long.section == "sheet Long"
    assert (short.section, short.text) == ("sheet Short", "\n## Short\n\n9\n")


def odf(kind, body, styles="", manifest=""):
    prefixes = ["office", "text", "table", "drawing", "style", "manifest"]
    names = " ".join(f'xmlns:{each}="urn:oasis:names:tc:opendocument:xmlns:{each}:1.0"' for each in prefixes)
    content = f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
    members = {"mimetype": f"application/vnd.oasis.opendocument.{kind}"}
    members["content.xml"] = f"<office:document-content {names}>{content}</office:document-content>"
    members["styles.xml"] = f"<office:document-styles {names}>{styles}</office:document-styles>"
    return zipped(members | {"META-INF/manifest.xml": f"<manifest:manifest {names}>{manifest}</manifest:manifest>"})


def test_opendocument_text_has_headers_and_shapes_but_no_comments(parts_of, notes):
    styles = '<style:style style:name="Up"><style:text-properties style:text-position="super 58%"/></style:style>'
    styles += "<style:master-page><style:header><text:p>Top</text:p></style:header></style:master-page>"
    inside = "<office:annotation><text:p>Why?</text:p></office:annotation>"
    inside += "<drawing:custom-shape><text:p>Aside</text:p></drawing:custom-shape>"
    body = f'<text:h>Title</text:h><text:p>10<text:span text:style-name="Up">6</text:span>{inside} bolts</text:p>'
    assert parts_of("a.odt", odf("text", body, styles)) == [(None, "Top\n\n# Title\n\n10^6 bolts\n\nAside")]
    assert notes[0].endswith("a.odt was read without comments")


def test_opendocument_slides_and_sheets_are_named(parts_of):
    pages = "<drawing:page/><drawing:page><drawing:rect><text:p>Words</text:p></drawing:rect></drawing:page>"
    assert parts_of("a.odp", odf("presentation", pages)) == [("slide 2", "Words")]
    row = "<table:table-row><table:table-cell><text:p>a</text:p></table:table-cell></table:table-row>"
    gap = '<table:table-row table:number-rows-repeated="1000000"><table:table-cell/></table:table-row>'
    table = f'<table:table table:name="Budget">{row}{gap}{row}</table:table>'
    assert parts_of("a.ods", odf("spreadsheet", table)) == [("sheet Budget", "## Budget\n\n| a |\n| --- |\n| a |")]


RTF = {
    r"\'cf\'f0\'e8 {\f1\'93\'8c\'8b\'9e}": "При 東京",
    r"\u252?ber {\uc2\u26481??} \u-10179?\u-8704?": "über 東 😀",
    r"10{\super 6} {\deleted ten }five \\super": r"10^6 five \super",
    r"10{\up8 6} and 10{\up0 6}": "10^6 and 106",
    r"50 {\f2 m}g {\f2\fs20\'b1\u-3999?}": "50 µg ±α",
    r'50 {\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 12}{\fldrslt\f2\fs24}}g': "50 µg",
    r"{\header Top\par}Body": "Top\n\nBody",
}


@pytest.mark.parametrize("body", RTF)
def test_rtf_is_read_as_shown(parts_of, body):
    fonts = r"{\fonttbl{\f0 Arial;}{\f1\fcharset128 MS Mincho;}{\f2\fcharset2{\*\panose 05}Symbol;}}"
    assert parts_of("a.rtf", rf"{{\rtf1\ansi\ansicpg1251{fonts}{body}}}") == [(None, RTF[body])]


def ole(streams):
    """The container of the old formats, with up to three streams of 4,096 bytes. Give shorter names first."""
    end, none = 0xFFFFFFFE, 0xFFFFFFFF

    def entry(name, kind, following, child, start, size):
        fields = pack("<HBB3I36xIQ", 2 * len(name) + 2, kind, 1, none, following, child, start, size)
        return name.encode("utf-16-le").ljust(64, b"\0") + fields

    chains, folder = [0xFFFFFFFD, end], entry("Root Entry", 5, none, 1, end, 0)
    for number, name in enumerate(streams, 1):
        folder += entry(name, 2, number + 1 if number < len(streams) else none, none, len(chains), 4096)
        chains += [*range(len(chains) + 1, len(chains) + 8), end]
    folder += entry("", 0, none, none, 0, 0) * (3 - len(streams))
    head = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + pack("<16x5H10x", 62, 3, 0xFFFE, 9, 6)
    head += pack("<9I", 1, 1, 0, 4096, end, 0, end, 0, 0)
    index = head.ljust(512, b"\xff") + pack(f"<{len(chains)}I", *chains).ljust(512, b"\xff") + folder
    return index + b"".join(bytes(stream).ljust(4096, b"\0") for stream in streams.values())


def doc(*runs, boxed=0, flags=0):
    """Each run is its text and its properties. The last `boxed` characters are in a text box."""
    stream, text = bytearray(4096), "".join(text for text, _ in runs)
    stream[1024 : 1024 + 2 * len(text)] = text.encode("utf-16-le")
    ends = [1024 + 2 * sum(len(text) for text, _ in runs[:count]) for count in range(len(runs) + 1)]
    pack_into(f"<{len(ends)}I{len(runs)}B", stream, 2048, *ends, *range(64, 64 + 8 * len(runs), 8))
    for number, (_, properties) in enumerate(runs):
        pack_into("16p", stream, 2048 + 128 + 16 * number, properties)
    stream[2048 + 511] = len(runs)
    pack_into("<H8xH", stream, 0, 0xA5EC, flags)
    pack_into("<I20xI", stream, 0x4C, len(text) - boxed, boxed)
    font = "Symbol\0".encode("utf-16-le")
    table = b""
    for place, content in [
        (0x1A2, pack("<BIIIHIH", 2, 16, 0, len(text), 0, 1024, 0)),
        (0xFA, pack("<3I", ends[0], ends[-1], 4)),
        (0x112, pack("<HHB39x", 1, 0, 39 + len(font)) + font),
    ]:
        pack_into("<II", stream, place, len(table), len(content))
        table += content
    return ole({"0Table": table, "WordDocument": stream})


def test_a_doc_has_its_symbols_exponents_and_text_boxes_but_no_deleted_text(parts_of):
    runs = [("10", b""), ("6", b"\x48\x2a\x01"), (" old", b"\x00\x08\x01"), (" ", b"")]
    runs += [("(", pack("<3H", 0x6A09, 0, 0xF06D)), ("g\rAside\r", b"")]
    assert parts_of("a.doc", doc(*runs, boxed=6)) == [(None, "10^6 µg\n\nAside")]


def test_an_xls_names_its_only_sheet_and_shows_what_is_hidden(parts_of):
    def records(*each):
        return b"".join(pack("<HH", kind, len(body)) + body for kind, body in each)

    book = records((0x809, pack("<HH12x", 0x600, 5)), (0x85, pack("<I4B", 42, 1, 0, 6, 0) + b"Budget"), (10, b""))
    row, number = (0x208, pack("<6xH4xI", 255, 0x20)), (0x203, pack("<6xd", 2.5))
    sheet = records((0x809, pack("<HH12x", 0x600, 16)), row, number, (10, b""))
    assert parts_of("a.xls", ole({"Workbook": book + sheet})) == [("sheet Budget", "## Budget\n\n2.5")]


def test_a_ppt_has_its_slides_numbered(parts_of):
    def record(kind, body, version=0):
        return pack("<HHI", version, kind, len(body)) + body

    slide = record(0x3F3, bytes(20))
    slides = record(0xFF0, slide + slide + record(0xF9F, pack("<I", 1)) + record(0xFA8, b"Words"), 15)
    stream = record(0x3E8, record(0x3E9, bytes(40)) + slides, 15)
    index = record(0x1772, pack("<II", 1 << 20 | 1, 0))
    edit = record(0xFF5, pack("<12xII8x", len(stream), 1))
    streams = {"Current User": pack("<16xI", len(stream + index)), "PowerPoint Document": stream + index + edit}
    assert parts_of("a.ppt", ole(streams)) == [("slide 2", "Words")]


ENCRYPTED = {
    "a.docx": ole({"EncryptionInfo": b"", "EncryptedPackage": b""}),
    "a.doc": doc(("a", b""), flags=0x100),
    "a.odt": odf("text", "<", manifest="<manifest:encryption-data/>"),
}


@pytest.mark.parametrize("name", ENCRYPTED)
def test_an_encrypted_file_is_refused_as_that(parts_of, name):
    with pytest.raises(UnreadableError, match=f"{name} is encrypted: save a copy without the password$"):
        parts_of(name, ENCRYPTED[name])


def test_the_functions_that_can_upload_are_not_used(monkeypatch):
    for name in ("to_markdown", "to_markdown_bytes", "_parse_hosted"):
        monkeypatch.delattr(anydoc, name)
    parts = office.read(io.BytesIO(docx(paragraph("Words"))), Reading("a.docx", None, print))
    assert [part.text for part in parts] == ["Words\n"] and anydoc.to_document is anydoc._anydoc.to_document
