import io
import os
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from tests.documents.files import docx, epub, paragraph, pdf, read, saved, zipped
from tieredkv.documents import PART_LENGTH, UnreadableError, find

FILES = {
    ".pdf": pdf("Words"),
    ".docx": docx(paragraph("Words")),
    ".epub": epub({"a": "<p>Words"}, "a"),
    ".html": b"<!DOCTYPE html><p>Words",
}
OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(100)
REFUSED = {
    "cut.pdf": (FILES[".pdf"][:300], "is broken"),
    "cut.docx": (FILES[".docx"][:-30], "is broken: it is cut short"),
    "error page.pdf": (FILES[".html"], "is broken: it does not start as a PDF"),
    "locked.docx": (OLD_OFFICE, "is encrypted"),
    "old.doc": (OLD_OFFICE, "is in a legacy Office format"),
    "a.rtf": (rb"{\rtf1 Words}", "is RTF"),
    "a.xlsx": (zipped({"xl/workbook.xml": ""}), "is an Excel workbook"),
    "a.zip": (zipped({"a.txt": "Words"}), "is a zip archive"),
    "blank.docx": (docx("<w:p/>"), "is empty"),
    "scripts.html": (b"<script>draw()</script>", "is empty"),
    "a.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is binary"),
}


def pipe_in(monkeypatch, file):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=file, fileno=file.fileno))


@pytest.mark.parametrize("suffix", FILES)
def test_a_document_is_known_in_upper_case_with_no_suffix_and_in_a_pipe(tmp_path, monkeypatch, suffix):
    pipe_in(monkeypatch, io.BytesIO(FILES[suffix]))
    for path in [saved(tmp_path / f"A{suffix.upper()}", FILES[suffix]), saved(tmp_path / "a", FILES[suffix]), "-"]:
        (document,) = find(path)
        assert "".join(part.text for part in document.parts()).strip() == "Words"
        assert not document.is_plain and document.done == 1


def test_content_beats_a_wrong_suffix(tmp_path):
    assert read(saved(tmp_path / "a.txt", FILES[".pdf"]))[0] == "Words\n\n"
    assert read(saved(tmp_path / "a.pdf", FILES[".docx"]))[0] == "Words\n"


@pytest.mark.parametrize(("name", "raw"), [("a.md", False), ("a.php", False), ("a.html", True), ("a.pdf", True)])
def test_markup_stays_in_plain_text(tmp_path, name, raw):
    text = "<!DOCTYPE html>\n# <b>Words</b> &amp;  *more*\n"
    assert read(saved(tmp_path / name, text), raw=raw)[0] == text


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_named_and_the_rest_of_its_folder_goes_in(tmp_path, name):
    data, cause = REFUSED[name]
    with pytest.raises(UnreadableError, match=f"{name} {cause}"):
        find(saved(tmp_path / name, data))
    with pytest.raises(UnreadableError, match="holds no file that can be read"):
        read(tmp_path)
    saved(tmp_path / "z.txt", "Words")
    text, (note,) = read(tmp_path)
    assert text == "Words" and f"{name}: it {cause}" in note


def test_a_folder_is_read_by_name_and_without_hidden_files(tmp_path):
    for name in ["c.txt", "b/2.md", "b/1.md", "a.txt", ".env", ".git/config", "~$open.docx"]:
        saved(tmp_path / name, f"{name} ")
    assert read(tmp_path) == ("a.txt b/1.md b/2.md c.txt ", [])
    assert read(tmp_path / ".env")[0] == ".env "


@pytest.mark.skipif(sys.platform != "linux", reason="it needs links, pipes and names that are not UTF-8")
def test_nothing_in_a_folder_makes_the_walk_loop_or_wait(tmp_path):
    saved(tmp_path / os.fsdecode(b"caf\xe9"), "Words")
    saved(tmp_path / "-", "Words")
    for name, target in {"link": "-", "loop": "loop", "lost": "nowhere", "up": "."}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")
    notes = []
    names = [document.name for document in find(tmp_path, note=notes.append)]
    assert names == [f"{tmp_path}/{name}" for name in ("-", "caf\\xe9", "link")]
    for note, cause in zip(
        notes, ["loop: Too many", "lost: No such", "pipe: it is a pipe", "up: it is a link"], strict=True
    ):
        assert cause in note


@pytest.mark.parametrize("piped", [False, True])
def test_plain_text_is_read_in_memory_that_does_not_grow(tmp_path, monkeypatch, piped):
    line, lines = "Some wörds 😀\r\n", 1_000_000
    read(saved(tmp_path / "imports", "text"))
    with saved(tmp_path / "a.txt", line * lines).open("rb") as file:
        pipe_in(monkeypatch, file)
        tracemalloc.start()
        try:
            lengths = [len(part.text) for part in next(find("-" if piped else file.name)).parts()]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sum(lengths) == (len(line) - 1) * lines and max(lengths) <= PART_LENGTH
    assert peak < 5_000_000  # the file has 18 MB
