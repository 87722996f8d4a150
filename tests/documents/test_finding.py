import gzip
import io
import os
import py_compile
import sys
import tarfile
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
    ".rtf": rb"{\rtf1 Words}",
    ".eml": b"MIME-Version: 1.0\nContent-Transfer-Encoding: base64\n\nV29yZHM=\n",
    ".mbox": b"From a@example.org Sat Jan  3 01:05:34 1996\nContent-Type: text/html\n\n<p>Words\n",
    ".ipynb": b'{"cells": [{"cell_type": "markdown", "metadata": {}, "source": ["Words"]}], "nbformat": 4}',
}
OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(100)
REFUSED = {
    "cut.pdf": (FILES[".pdf"][:300], "is broken"),
    "cut.docx": (FILES[".docx"][:-30], "is broken: it is cut short"),
    "error page.pdf": (FILES[".html"], "is broken: it does not start as a PDF"),
    "error page.xlsx": (FILES[".html"], "is broken: it does not start as an Excel workbook"),
    "nothing.pdf": (b"", "is empty"),
    "a.pages": (zipped({"Index/Document.iwa": "Words"}), "is a zip archive"),
    "cut.txt.gz": (gzip.compress(b"Words" * 9)[:-12], "is broken"),
    "wide.txt": (bytes(range(256)) * 9, "is binary"),
    "blank.docx": (docx("<w:p/>"), "is empty"),
    "scripts.html": (b"<script>draw()</script>", "is empty"),
}


def pipe_in(monkeypatch, file):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=file, fileno=file.fileno))


def tarred(name):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return file.getvalue()


@pytest.mark.parametrize("gz", ["", ".gz"])
@pytest.mark.parametrize("suffix", FILES)
def test_a_document_is_known_in_upper_case_with_no_suffix_and_in_a_pipe(tmp_path, monkeypatch, suffix, gz):
    data = gzip.compress(FILES[suffix]) if gz else FILES[suffix]
    pipe_in(monkeypatch, io.BytesIO(data))
    for path in [saved(tmp_path / f"A{suffix}{gz}".upper(), data), saved(tmp_path / "a", data), "-"]:
        (document,) = find(path)
        assert "".join(part.text for part in document.parts()).strip() == "Words"
        assert not document.is_plain and document.done == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/fd")
def test_a_path_that_only_this_process_has_is_read(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, FILES[".docx"])
    os.close(writer)
    with os.fdopen(reader, "rb"), saved(tmp_path / "a", FILES[".docx"]).open("rb") as deleted:
        (tmp_path / "a").unlink()
        assert read(f"/dev/fd/{reader}")[0] == read(f"/dev/fd/{deleted.fileno()}")[0] == "Words\n"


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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("order.yaml", "from: Ann\nreceived: today\n"),
        ("memo", "From: Ann\nRoom: 12\n\nWords\n"),
        ("change", f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nFrom: Ann\nMIME-Version: 1.0\n\n+a=3D\n"),
        ("grid.json", '{"cells": [{"row": 1}]}'),
    ],
)
def test_text_that_resembles_mail_or_a_notebook_stays_as_it_is(tmp_path, name, text):
    assert read(saved(tmp_path / name, text)) == (text, [])


def test_gzip_is_read_as_what_it_holds(tmp_path):
    (news,) = find(saved(tmp_path / "NEWS.gz", gzip.compress("Grüße, ".encode()) + gzip.compress(b"<b>all</b>")))
    assert [part.text for part in news.parts()] == ["Grüße, <b>all</b>"] and news.is_plain and news.done == 1
    assert read(saved(tmp_path / "a.html.gz", gzip.compress(b"<p>a &amp; b")))[0].strip() == "a & b"
    with pytest.raises(UnreadableError, match="is a tar archive"):
        find(saved(tmp_path / "a.tar.gz", gzip.compress(tarred("a.txt"))))


def test_one_line_counts_the_files_of_a_folder_that_are_no_documents(tmp_path):
    for name in "abc":
        py_compile.compile(saved(tmp_path / f"{name}.py", f"{name} = 1\n"), tmp_path / "__pycache__" / f"{name}.pyc")
    others = {"__init__.py": b"", "a.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.whl": zipped({"a.py": "a = 1"})}
    others |= {"a.tgz": gzip.compress(tarred("a.py")), "Thumbs.db": OLD_OFFICE, "scan.pdf": pdf("")}
    for name, data in others.items():
        saved(tmp_path / name, data)
    text, (named, counted) = read(tmp_path)
    assert text == "a = 1\nb = 1\nc = 1\n" and "scan.pdf: it has no text layer" in named
    assert counted == f"skipped 8 binary or empty files of {tmp_path}: 3 .pyc, 1 .db, 1 .py, 1 .png, 1 .tgz and others"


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


@pytest.mark.parametrize(("piped", "packed"), [(False, False), (True, False), (True, True)])
def test_plain_text_is_read_in_memory_that_does_not_grow(tmp_path, monkeypatch, piped, packed):
    line, lines = "Some wörds 😀\r\n", 1_000_000
    read(saved(tmp_path / "imports", "text"))
    data = (line * lines).encode()
    with saved(tmp_path / "a.txt", gzip.compress(data, 0) if packed else data).open("rb") as file:
        pipe_in(monkeypatch, file)
        tracemalloc.start()
        try:
            lengths = [len(part.text) for part in next(find("-" if piped else file.name)).parts()]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sum(lengths) == (len(line) - 1) * lines and max(lengths) <= PART_LENGTH
    assert peak < 5_000_000  # the file has 18 MB
