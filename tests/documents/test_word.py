import pytest

from tests.documents.files import docx, paragraph, read, run, saved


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
    notes = f'<w:footnote w:id="0" w:type="separator"><w:p/></w:footnote><w:footnote w:id="2">{paragraph(" Proof")}</w:footnote>'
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


def test_exponents_and_fractions_do_not_become_other_numbers(text_of):
    raised = '<w:vertAlign w:val="superscript"/>'
    powers = run("10") + run("1", raised) + run("2", raised) + run(" on the 1") + run("st", raised) + run(" is ")
    half = "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
    assert text_of(paragraph(powers + f"<m:oMath>{half}</m:oMath>")) == "10^12 on the 1st is $\\frac{1}{2}$\n"
