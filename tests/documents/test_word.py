import pytest

from tests.documents.files import OOXML, W, docx, paragraph, read, run, saved
from tieredkv.documents.office.docx import _with_fewer_runs


@pytest.fixture
def text_of(tmp_path):
    return lambda *body, **related: read(saved(tmp_path / "a.docx", docx("".join(body), **related)))[0]


def item(text, list_id=1, level=0, more=""):
    return paragraph(text, f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{list_id}"/></w:numPr>{more}')


def scheme(number, *levels):
    settings = "".join(
        f'<w:lvl w:ilvl="{index}"><w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{label}"/></w:lvl>'
        for index, (form, label) in enumerate(levels)
    )
    return (
        f'<w:abstractNum w:abstractNumId="{number}">{settings}</w:abstractNum>'
        f'<w:num w:numId="{number}"><w:abstractNumId w:val="{number}"/></w:num>'
    )


CLAUSES = scheme(1, ("decimal", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)"))


def test_tracked_changes_are_read_as_accepted(text_of):
    changes = f"<w:del><w:r><w:delText>ten</w:delText></w:r></w:del><w:ins>{run('five')}</w:ins>"
    moves = f"<w:moveFrom>{run(' now')}</w:moveFrom>{run(' euros')}<w:moveTo>{run(' now')}</w:moveTo>"
    assert text_of(paragraph(run("Pay ") + changes + moves)) == "Pay five euros now\n"


def test_headers_come_once_and_notes_keep_their_labels(text_of):
    body = paragraph(run("Claim") + '<w:r><w:footnoteReference w:id="2"/></w:r>')
    notes = '<w:footnote w:id="0" w:type="separator"><w:p/></w:footnote>'
    notes += f'<w:footnote w:id="2">{paragraph(" Proof")}</w:footnote>'
    text = text_of(body, header1=paragraph("Top"), header2=paragraph("Top"), footer1=paragraph("End"), footnotes=notes)
    assert text == "Top\n\nClaim[^1]\n\nEnd\n\n[^1]: Proof\n"


def test_a_table_keeps_its_columns(text_of):
    rows = [["Part", "Count", "Note"], ["Bolt", "", "spare"]]
    table = "".join("<w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) + "</w:tr>" for row in rows)
    text = text_of(f"<w:tbl>{table}</w:tbl>", paragraph("After"))
    assert text == "| Part | Count | Note |\n| --- | --- | --- |\n| Bolt |  | spare |\n\nAfter\n"


def test_a_text_box_is_read_once_after_its_paragraph(text_of):
    box = f"<w:txbxContent>{paragraph('Aside')}</w:txbxContent>"
    both = f"<mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent>"
    assert text_of(paragraph(run("One ") + both + run("sentence"))) == "One sentence\n\nAside\n"


def test_clauses_have_the_numbers_that_word_shows(text_of):
    removed = item(f"<w:del>{run('gone')}</w:del>", more="<w:rPr><w:del/></w:rPr>")
    items = [item("a"), item("b", 1, 1), item("c", 1, 2), item("d", 1, 2), removed, item("e"), item("f", 1, 1)]
    assert text_of(*items, numbering=CLAUSES) == "1. a\n  1.1 b\n    (a) c\n    (b) d\n2. e\n  2.1 f\n"


def test_a_clause_number_keeps_its_leading_zero(text_of):
    numbering = scheme(1, ("decimal", "%1."), ("decimalZero", "%1.%2"), ("decimal", "%1.%2.%3"))
    labels = text_of(item("a"), *[item("b", 1, 1)] * 9, item("c", 1, 2), item("d", 1, 1), numbering=numbering).split()
    assert labels[2] == "1.01" and labels[-4::2] == ["1.09.1", "1.10"]


def test_runs_that_differ_only_in_looks_are_parsed_as_one():
    runs = run("a ", "<w:b/>") * 50 + run("6", '<w:vertAlign w:val="superscript"/>') + run("b") * 50
    assert _with_fewer_runs(runs.encode()).count(b"<w:r>") == 3


def test_comments_are_named_only_if_there_are_some(tmp_path):
    comment = f'<w:comment w:id="0">{paragraph("Why?")}</w:comment>'
    path = saved(tmp_path / "a.docx", docx(paragraph("a"), comments=comment))
    assert read(path) == ("a\n", [f"{path} was read without comments"])
    assert read(saved(path, docx(paragraph("a"), comments=""))) == ("a\n", [])


def test_a_list_can_start_anew(text_of):
    override = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="48"/></w:lvlOverride>'
    numbering = scheme(1, ("upperRoman", "%1.")) + scheme(3, ("bullet", "\uf0b7"))
    numbering += f'<w:num w:numId="2"><w:abstractNumId w:val="1"/>{override}</w:num>'
    text = text_of(item("a"), item("b", 2), item("c", 2), item("d", 3), numbering=numbering)
    assert text == "I. a\n\nXLVIII. b\nXLIX. c\n\n- d\n"


def test_a_heading_in_another_language_is_marked_and_numbered_by_its_style(text_of):
    style = '<w:style w:styleId="Titre1"><w:name w:val="heading 1"/><w:pPr><w:numId w:val="1"/></w:pPr></w:style>'
    heading = paragraph("Objet", '<w:pStyle w:val="Titre1"/>')
    assert text_of(heading, paragraph("Texte"), styles=style, numbering=CLAUSES) == "# 1. Objet\n\nTexte\n"


@pytest.mark.parametrize("raised", ['<w:vertAlign w:val="superscript"/>', '<w:position w:val="8"/>'])
def test_exponents_and_fractions_do_not_become_other_numbers(text_of, raised):
    powers = run("10") + run("1", raised) + run("2", raised) + run(" on the 1") + run("st", raised) + run(" is ")
    half = "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
    assert text_of(paragraph(powers + f"<m:oMath>{half}</m:oMath>")) == "10^12 on the 1st is $\\frac{1}{2}$\n"


def symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def test_inserted_symbols_are_read_as_shown(text_of):
    micro, minus, plus_minus = (symbol("Symbol", code) for code in ("F06D", "F02D", "00B1"))
    content = run("50 ") + micro + run("g ") + minus + run("20 10") + plus_minus + run("2 ")
    assert text_of(paragraph(content + symbol("Wingdings", "F0FE") + symbol("Arial", "2264"))) == "50 µg −20 10±2 ☑≤\n"


def test_runs_in_a_symbol_font_are_read_as_shown(text_of):
    style = '<w:style w:styleId="Greek"><w:rPr><w:rFonts w:ascii="Symbol"/></w:rPr></w:style>'
    content = run("abg\uf0b3", '<w:rFonts w:ascii="Symbol"/>') + run("W", '<w:rStyle w:val="Greek"/>')
    assert text_of(paragraph(content + run("J", '<w:rFonts w:ascii="Wingdings"/>')), styles=style) == "αβγ≥Ω☺\n"


def test_what_cannot_be_read_is_named(tmp_path):
    embedded = '<w:r><w:object><o:OLEObject xmlns:o="urn:schemas-microsoft-com:office:office"/></w:object></w:r>'
    path = saved(tmp_path / "a.docx", docx(paragraph(run("a") + symbol("Webdings", "F022") + embedded)))
    assert read(path) == ("a\ufffd\n", [f"{path} was read without embedded objects, some symbols"])


def test_formulas_keep_their_brackets_and_roots(text_of):
    two, total, sixteen = (f"<m:r><m:t>{text}</m:t></m:r>" for text in ("2", "3+4", "16"))
    product, root = f"{two}<m:d><m:e>{total}</m:e></m:d>", f"<m:rad><m:deg/><m:e>{sixteen}</m:e></m:rad>"
    content = f"<m:oMath>{product}</m:oMath>{run(' and ')}<m:oMath>{root}</m:oMath>"
    assert text_of(paragraph(content)) == "$2(3+4)$ and $\\sqrt{16}$\n"


def row(*cells, settings=""):
    """Each cell is its text, then `<` and its settings."""
    parts = [cell.partition("<") for cell in cells]
    content = "".join(f"<w:tc><w:tcPr>{start}{rest}</w:tcPr>{paragraph(text)}</w:tc>" for text, start, rest in parts)
    return f"<w:tr><w:trPr>{settings}</w:trPr>{content}</w:tr>"


def test_merged_cells_and_late_rows_keep_values_under_their_headings(text_of):
    rows = [row("A", "B", "C"), row('wide<w:gridSpan w:val="2"/>', 'tall<w:vMerge w:val="restart"/>')]
    rows += [row("a", "b", "<w:vMerge/>"), row("late", settings='<w:gridBefore w:val="2"/>')]
    rows += [row("gone", settings="<w:del/>"), f"<w:sdt><w:sdtContent>{row('x|y')}</w:sdtContent></w:sdt>"]
    lines = text_of(f"<w:tbl>{''.join(rows)}</w:tbl>").splitlines()
    assert lines[2:] == ["| wide |  | tall |", "| a | b |  |", "|  |  | late |", r"| x\|y |  |  |"]


CHUNKS = {
    "a.html": '<meta charset="utf-8"><p>Zürich',
    "a.mht": "MIME-Version: 1.0\nContent-Type: text/html; charset=utf-8\n"
    "Content-Transfer-Encoding: quoted-printable\n\n<p>Z=C3=BCrich",
    "a.rtf": r"{\rtf1\ansi Z\'fcrich}",
    "a.txt": "Zürich".encode("utf-16"),
    "a.docx": docx(paragraph("Zürich")),
}


@pytest.mark.parametrize("name", CHUNKS)
def test_an_inserted_document_is_read_in_its_place(text_of, name):
    body = paragraph("Before"), f'<w:altChunk r:id="{name}"/>', paragraph("After")
    assert text_of(*body, files={name: CHUNKS[name]}) == "Before\n\nZürich\n\nAfter\n"


def test_smartart_is_read(text_of):
    names = f'xmlns:d="{OOXML}/drawingml/2006/diagram"'
    points = "".join(f"<d:pt><d:t><a:p><a:r><a:t>{text}</a:t></a:r></a:p></d:t></d:pt>" for text in ("Plan", "Do"))
    files = {"data.xml": f"<d:dataModel {names} {W}><d:ptLst>{points}</d:ptLst></d:dataModel>"}
    drawing = f'<w:r><w:drawing><d:relIds {names} r:dm="data.xml"/></w:drawing></w:r>'
    assert text_of(paragraph(drawing), files=files) == "- Plan\n- Do\n"


def test_a_drop_cap_is_part_of_its_word(text_of):
    assert text_of(paragraph("D", '<w:framePr w:dropCap="drop"/>'), paragraph("rop caps")) == "Drop caps\n"


def test_text_is_neither_escaped_nor_cut_by_its_style(text_of):
    content = (
        run("max_") + run("tok", "<w:b/>") + run("ens 2*3 [a] $5 e") + "<w:r><w:noBreakHyphen/></w:r>" + run("mail")
    )
    assert text_of(paragraph(content)) == "max_tokens 2*3 [a] $5 e-mail\n"


def test_code_is_fenced_and_only_headings_look_like_headings(text_of):
    style = '<w:style w:styleId="Code"><w:name w:val="Source Code"/></w:style>'
    code = [paragraph(line, '<w:pStyle w:val="Code"/>') for line in ("# note", "  x = 1")]
    assert text_of(*code, paragraph("# of bolts"), styles=style) == "```\n# note\n  x = 1\n```\n\n\\# of bolts\n"


def test_lists_of_one_scheme_count_together(text_of):
    numbering = CLAUSES + '<w:num w:numId="2"><w:abstractNumId w:val="1"/></w:num>'
    assert text_of(item("a"), item("b", 2), item("c"), numbering=numbering) == "1. a\n2. b\n3. c\n"


def test_a_level_with_no_format_is_numbered(text_of):
    assert text_of(item("a"), numbering=CLAUSES.replace('<w:numFmt w:val="decimal"/>', "")) == "1. a\n"


def test_a_table_that_only_frames_text_is_not_one(text_of):
    inner = f"<w:tbl>{row('A', 'B')}</w:tbl>"
    text = text_of(f"<w:tbl><w:tr><w:tc>{paragraph('Title')}{inner}</w:tc></w:tr></w:tbl>")
    assert text == "Title\n\n| A | B |\n| --- | --- |\n"


def test_furigana_is_left_out_but_not_its_word(text_of):
    ruby = f"<w:r><w:ruby><w:rt>{run('とうきょう')}</w:rt><w:rubyBase>{run('東京')}</w:rubyBase></w:ruby></w:r>"
    assert text_of(paragraph(ruby)) == "東京\n"
