import pytest

from tests.documents.files import read, saved
from tieredkv.documents import PART_LENGTH


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<title>T</title><h2>Head</h2><p>One\n  <b>w</b>ord<p>Two<br>lines", "T\n\n## Head\n\nOne word\n\nTwo\nlines"),
        ('<style>p {}</style><script>if (a<b) x = "</p>"</script><!-- no --><svg><text>no</text></svg>Yes', "Yes"),
        ("a&nbsp;&amp;&lt;b&gt; &euro;&#x1F600; soft&shy;ware", "a &<b> €😀 software"),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>", "3. a\n  - b\n4. c"),
        ("<table><tr><th>a<th>b<th>c<tr><td><p>1<td><td>3</table>", "| a | b | c |\n| --- | --- | --- |\n| 1 |  | 3 |"),
        ("<pre>\ndef f():\n    <i>pass</i>\n</pre>end", "```\ndef f():\n    pass\n```\n\nend"),
        ("<ruby>漢<rt>かん</ruby>字", "漢字"),
        ("10<sup>6</sup>0 on the 1<sup>st</sup>", "10^60 on the 1st"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1/2"),
        ("<math><msqrt><mn>9</mn><mo>+</mo><msup><mi>x</mi><mn>2</mn></msup></msqrt></math>", "√(9+x^2)"),
        ("<math><mn>2</mn><mfenced><mrow><mn>3</mn><mo>+</mo><mn>4</mn></mrow></mfenced></math>", "2(3+4)"),
        ('<math><semantics><mi>π</mi><annotation encoding="application/x-tex">\\pi</annotation></math>', "$\\pi$"),
        ("<table><tr><td><h3>A</h3><td><h3>B</h3><tr><td>1<td>2</table>", "| A | B |\n| --- | --- |\n| 1 | 2 |"),
        ("costs <del>10</del><ins>8</ins>", "costs 8"),
        ("<p>a<del>b<p>rest", "a\n\nrest"),
        ("<div>a<svg><path></div>rest", "a\n\nrest"),
        ("<ol reversed><li>a<li>b<li>c</ol>", "3. a\n2. b\n1. c"),
        ("<ol><li>a<li value=7><p>b<li>c</ol>", "1. a\n7. b\n8. c"),
        ("<ol type=A start=26><li>x<li>y<li type=i>z</ol>", "Z. x\nAA. y\nxxviii. z"),
        (
            "<code>max_tokens</code> * 2 [a] &lt;b&gt; <a href=x>C:\\</a><img alt=y> ﬁle",
            "max_tokens * 2 [a] <b> C:\\ file",
        ),
        ("<h1><a name=top></a></h1>a<br><br><br>b<p><br>c", "a\n\nb\n\nc"),
        ("<table><tr><td>Menu<td><h1>Title</h1><pre>a\n b</pre></table>", "Menu\n\n# Title\n\n```\na\n b\n```"),
        ('<?xml version="1.0"?><html><script src="a"/><p><![CDATA[a<b]]></p></html>', "a<b"),
        ('<![odd]>cut <a href="sho', "cut"),
    ],
)
def test_the_text_is_what_a_browser_shows(tmp_path, markup, text):
    assert read(saved(tmp_path / "a.html", markup)) == (text + "\n", [])


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("windows-1251", "cp1251", "Привет"),
        ("iso-8859-1", "cp1252", "“é”"),
        ("Shift_JIS", "cp932", "①東京"),
        ("us-ascii", "utf-8", "Привет"),
        ("x-cp1251", "cp1251", "Привет"),
        ("utf-16", "utf-8", "Привет"),
        ("utf-8", "cp1252", "café"),
        ("unheard-of", "utf-8", "Привет"),
        ("windows-1251", "utf-16", "Привет"),
    ],
)
def test_a_declared_encoding_counts_unless_it_cannot_be_true(tmp_path, label, encoding, text):
    page = saved(tmp_path / "a.html", f'<meta charset="{label}"><p>{text}'.encode(encoding))
    assert read(page)[0] == text + "\n"


def test_the_users_encoding_beats_the_declared(tmp_path):
    page = saved(tmp_path / "a.html", '<meta charset="iso-8859-1">Привет')
    assert read(page, encoding="utf-8")[0] == "Привет\n"


def test_tags_and_entities_may_lie_across_stretches(tmp_path):
    unit = "<p>a &amp; <b>b</b></p>"
    count = len(unit) * PART_LENGTH // 100
    text, _ = read(saved(tmp_path / "a.html", f'<img src="{"x" * 3 * PART_LENGTH}">' + unit * count))
    assert text.strip().split("\n\n") == ["a & b"] * count


@pytest.mark.parametrize(
    "head",
    [
        '<!-- <meta charset="koi8-r"> --><meta charset="windows-1251">',
        '<meta name="a" content="charset=koi8-r"><meta http-equiv="Content-Type" content="text/html; charset=cp1251">',
        f'<style>{" " * 5000}</style><meta charset="windows-1251">',
        '<?xml version="1.0" encoding="windows-1251"?>',
    ],
    ids=["comment", "other meta", "late", "XML"],
)
def test_the_declaration_is_found_as_a_browser_finds_it(tmp_path, head):
    assert read(saved(tmp_path / "a.html", f"{head}<p>Привет".encode("cp1251"))) == ("Привет\n", [])


def test_merged_cells_keep_their_columns(tmp_path):
    markup = """<span><table><caption>Sales</caption><tr><th rowspan=2>Year<th colspan=2>Half<tr><th>1<th>2
        <tr><td rowspan=0>2025<td>a|b<td>c<br>d<tr><td colspan=100>none
        <tbody><tr><td>2026<td>e<td>f</table></span>End"""
    rows = ["Year | Half | Half", "--- | --- | ---", "Year | 1 | 2", "2025 | a\\|b | c d", "2025 | none | none"]
    table = "".join(f"| {row} |\n" for row in [*rows, "2026 | e | f"])
    assert read(saved(tmp_path / "a.html", markup)) == (f"Sales\n\n{table}\nEnd\n", [])


@pytest.mark.parametrize("span", ["rowspan=0", "rowspan=900", "colspan=1000"])
def test_a_table_of_huge_spans_is_read_as_paragraphs(tmp_path, span):
    text, _ = read(saved(tmp_path / "a.html", "<table>" + f"<tr><th {span}>x<td>y" * 1000))
    assert text.split() == ["x", "y"] * 1000


@pytest.mark.parametrize(
    "unit", ["<div>x", "<ul><li>x", "<ol type=1><li>x", "<blockquote>x", "<table><tr><td>x", "<!--y>-->x", "<b><p>x"]
)
def test_deep_nesting_loses_nothing_and_the_text_grows_as_the_page(tmp_path, unit):
    text, _ = read(saved(tmp_path / "a.html", unit * 5000))
    assert text.count("x") == 5000 and "<" not in text and len(text) < 60 * 5000
