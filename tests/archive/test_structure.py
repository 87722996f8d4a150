"""Passages follow headings, tables and definitions, and a match is shown with the unit around it."""

import concurrent.futures.thread
import inspect
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.archive.test_archive import holding, passages, quick
from tests.archive.test_search import recalled
from tests.stream.vocabularies import PROSE
from tieredkv import container
from tieredkv.archive import forgetting, outline, storage
from tieredkv.archive.archive import Archive
from tieredkv.archive.ranking import search
from tieredkv.session.retrieval import quoted

TEXTS = {
    "a.md": (
        "# Guide\n\nIntro.\n\n## Install\n\n```sh\n# no heading\npip\n```\n\nAfter.\n\n| a | b |\n| - | - |\n"
        "| 1 | 2 |\nProse.\n\nUse\n---\n\nRun it.\n",
        {"Intro": "Guide", "no heading": "Guide/Install", "| 1": "Guide/Install/| a | b |", "Prose": "Guide/Install"}
        | {"Run it": "Guide/Use"},
    ),
    "a.txt": (
        "Preface\n\nSome words.\n\nVersion 1.2\n\nAnn: Yes\n\nMore.\n",
        {"Some": "Preface", "Ann": "Version 1.2"},
    ),
    "a.py": (
        "class A:\n    x = 1\n\n    # About f.\n    @cache\n    def f(\n        self,\n    ):\n"
        "# aside\n        return 2\n"
        "\n    y = 3\n\nz = 4\n",
        {"x = 1": "A", "About f": "A/f", "return 2": "A/f", "y = 3": "A", "z = 4": ""},
    ),
    "a.cpp": (
        "int count(int);\n/** Doc. */\nstatic int Pool::size(int a)\n{\n"
        "    if (a) {\n        return 1;\n    }\n}\nint x;\n",
        {"count": "", "Doc": "Pool::size", "return 1": "Pool::size", "int x": ""},
    ),
    "a.go": ("// Start it.\nfunc (s *Server) Start() error {\n\treturn nil\n}\n", {"return nil": "Server.Start"}),
    "a.rs": ("impl Show for Cat {\n    pub fn name(&self) {\n        todo\n    }\n}\n", {"todo": "Cat/name"}),
    "a.ts": (
        "export class Api {\n  async load(id: string): Promise<void> {\n    work()\n  }\n}\n"
        "const add = (a) => {\n  sum\n}\n",
        {"work": "Api/load", "sum": "add"},
    ),
    "b.py": ('class A:\n    def f():\n        s = """\nhello\n"""\n        return s\n', {"return s": "A/f"}),
    "b.go": ("func (s *Set[T]) Add() {\n\tq := `\nSELECT\n`\n\trun(q)\n}\nvar x\n", {"run": "Set.Add", "var x": ""}),
    "b.rs": ("impl<T: Into<U>> Cat<T> {\n    const fn name() {\n        todo\n    }\n}\n", {"todo": "Cat/name"}),
    "a.c": (
        "static int\nsum(int a,\n    int b)\n{\nerr: /* x */\n\tone;\n}\nstruct cat *make(void) { /* y */\n\ttwo;\n}\n",
        {"one": "sum", "two": "make"},
    ),
    "c.py": ("def f():\n    pass\n\ntry:\n    one\n", {"one": ""}),
    "a.h": ("void\nswap(T a)\nnoexcept(b)\n{\n  one;\n}\nint x;\n", {"one": "swap", "int x": ""}),
    "A.java": ("class A {\n  int f()\n      throws X\n  {\n    one;\n  }\n}\n", {"one": "A/f"}),
    "b.ts": (
        "class A {\n  constructor(\n    private a: X,\n  ) {\n    one\n  }\n  map<T>(f: (a: T) => T): T[] {\n    two\n"
        "  }\n  on = (e) => {\n    it('x', function () {\n      three\n    })\n  }\n}\n"
        "A.prototype.b = function () {\n  four\n}\ntype Pair = {\n  five\n}\n",
        {"one": "A/constructor", "two": "A/map", "three": "A/on", "four": "A.prototype.b", "five": "Pair"},
    ),
    "no table.txt": ('{"a":1,"b":2,"c":3}\n{"a":4,"b":5,"c":6}\nls | wc\nps | head\n', {"4": "", "head": ""}),
    "chat.txt": ("User: Hi you\n\nAssistant: See:\n\n# Plan\nGo.\n\n**User:** Do it\n", {"Go.": "Plan", "Do it": ""}),
    "a.toml": ("[tool.x]\n# note\nkey = 1\n", {"key": "[tool.x]"}),
    "a.csv": ("part,weight\nK-1,3\n", {"K-1": "part,weight"}),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", TEXTS)
def test_each_passage_knows_what_it_stands_under(name, newline):
    text, expected = TEXTS[name]
    found = passages(holding(text.replace("\n", newline), source=name))
    for part, titles in expected.items():
        (passage,) = (each for each in found if part in each.text)
        assert "/".join(outline.titles(name, passage.headings)[1:]) == titles, part


@quick
@given(st.sampled_from(list(TEXTS)), st.integers(1, 700), st.integers(0, 400))
def test_the_structure_does_not_depend_on_the_pieces_of_a_text(name, size, filler):
    text = (TEXTS[name][0] + PROSE[:filler] + "\n\n") * 30
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    found = passages(holding(*pieces, source=name))
    assert found == passages(holding(text, source=name)) and "".join(each.text for each in found) == text


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("parts.md", "| {} | {} | {} |\n"),
        ("parts.csv", "{},{},{}\n"),
        ("parts", "{}\t{}\t{}\n"),
        ("parts", "{},{},{}\n"),
    ],
)
def test_a_row_is_shown_with_its_header_and_without_its_neighbours(name, form):
    header = form.format("part", "weight", "price")
    rows = [form.format(f"K-{1000 + number}", 7 * number, 1300 - number) for number in range(300)]
    archive = holding(header, *rows, source=name)
    archive.add(PROSE, "manual")
    for number in (0, 77, 150, 299):
        found = recalled(archive, f"What is the weight of part K-{1000 + number}?")
        assert header in "".join(each.text for each in found[:2])
        assert quoted(found).endswith(f"[From {name}]\n{header}{rows[number]}\n")


@pytest.mark.parametrize("note", ["Fine.", "It is fine. " * 12, "It is fine. " * 70])
@pytest.mark.parametrize("edge", ["|", ""])
def test_a_row_is_shown_whole_and_no_worse_one_beside_it(edge, note):
    header = f"{edge}part | note | weight{edge}\n"
    rows = [f"{edge}K-{1000 + number} | {note} | {number}{edge}\n" for number in range(100)]
    archive = holding(header, f"{edge}--- | --- | ---{edge}\n", *rows, source="parts.md")
    found = recalled(archive, "What is the weight of parts K-1001 and K-1077?")
    assert {each.text for each in found} == {header, rows[1], rows[77]}


@pytest.mark.parametrize("title", ["## {}", "{}", "{}\n======"])
def test_the_right_section_is_shown_with_its_heading(title):
    names = ["Aster", "Birch", "Cedar", "Dahlia", "Elder", "Fennel"]
    sections = [
        f"{title.format(name)}\n\n{PROSE[700 * years :][:700].strip()}\n\nThe warranty lasts {years} years.\n\n"
        for years, name in enumerate(names, 2)
    ]
    archive = holding(*sections, source="products.txt")
    for years, name in enumerate(names, 2):
        best = recalled(archive, f"How long is the warranty of the {name}?")[0]
        assert f"lasts {years} years" in best.text and best.text.count("warranty") == 1 and name in quoted([best])


def test_a_definition_is_shown_whole_and_before_its_call_sites():
    archive = Archive()
    archive.add("".join(f"def save{n}(a, b):\n    shutil.copyfileobj(a, b)\n\n" for n in range(30)), "lib/user.py")
    for module in (shutil, concurrent.futures.thread):
        archive.add(Path(module.__file__).read_text(), f"lib/{Path(module.__file__).name}")
    assert inspect.getsource(shutil.copyfileobj) in recalled(archive, "Show me the code of shutil.copyfileobj")[0].text
    found = recalled(archive, "What is the default number of workers of ThreadPoolExecutor?")
    assert "max_workers = min(32" in found[0].text


def test_a_release_is_shown_with_all_its_subsections():
    releases = [
        f"## 1.{n}\n\n### Added\n\n- Feature {n}a.\n\n### Changed\n\n- Option {n}b.\n\n### Fixed\n\n- Crash {n}c.\n\n"
        for n in range(20, 0, -1)
    ]
    archive = holding("# Changelog\n\n", *releases, source="CHANGELOG.md")
    assert releases[8] in recalled(archive, "What changed in release 1.12?")[0].text


@pytest.mark.parametrize("title", ["tool (1.{}-1) unstable; urgency=low", "What's new in tool 1.{}:"])
def test_a_release_needs_no_markup(title):
    releases = [f"{title.format(n)}\n\n" + f"  * Fix crash c{n}x.\n" * 25 + "\n" for n in range(20, 0, -1)]
    assert recalled(holding(*releases, source="changelog"), "What changed in 1.12?")[0].text == releases[8]


def test_forgetting_spares_the_headings_of_other_lines():
    archive = holding("## Plan\n\nPlan for Odalys.\nThe walrus stays.\n")
    forgetting.drop_text(archive, forgetting.Wanted("Odalys"), lambda _: None)
    assert search(archive, "walrus", 1)[0].headings == ("## Plan",)


def test_forgetting_reaches_a_heading_whose_own_line_was_dropped():
    archive = holding("## Salary of Odalys\n\n" + "It is fine. " * 70)
    archive.close()
    archive.remove([0])
    forgetting.drop_text(archive, forgetting.Wanted("odalys"), lambda _: None)
    assert {each.headings for each in passages(archive)} == {()}


@pytest.mark.parametrize(
    "title",
    [
        "## Salary of Odalys",
        "Salary of Odalys\n---",
        "| Odalys | Ilse |\n| 1 | 2 |",
        "## One. Odalys " + "and more " * 60,
        "## " + "x" * 390 + ". Odalys",
    ],
    ids=range(5),
)
def test_forgetting_reaches_the_copies_of_a_heading(title, tmp_path):
    archive = holding(f"# Staff\n\n{title}\n" + "| walrus | heron |\n" * 200)
    archive.close()
    forgetting.drop_text(archive, forgetting.Wanted("Odalys"), lambda _: None)
    storage.save(archive, tmp_path / "state", b"")
    assert b"Odaly" not in (tmp_path / "state").read_bytes() and not search(archive, "Odalys", 1)
    with container.opened(tmp_path / "state") as file:
        assert search(storage.load(file), "walrus", 1)[0].headings[0] == "# Staff"
