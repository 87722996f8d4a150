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
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1 2"),
        ("costs <del>10</del><ins>8</ins>", "costs 8"),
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
