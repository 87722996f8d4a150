import codecs
import gzip

import pytest

from tests.documents.files import pdf, saved
from tests.stream.vocabularies import PROSE, tokenizer_of
from tieredkv import InputError
from tieredkv.cli.inputs import Opening, read_documents, read_text
from tieredkv.documents import PART_LENGTH
from tieredkv.evaluate.tokens import first_tokens

SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 little-endian": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    declared = '<?xml version="1.0" encoding="koi8-r"?>\n# coding: cp1251\ncafé'
    for text in ["é", "£5", "Hi", "Ça a été déjà\n", "It’s “fine” — €5\n\nGröße\n", "½ ± § ©®™ …", declared]:
        (tmp_path / "text").write_bytes(SAVED_AS[encoding](text.replace("\n", line_end)))
        assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b" \r\n\n", "empty"),
        (codecs.BOM_UTF8, "empty"),
        (codecs.BOM_UTF16_LE, "empty"),
        (gzip.compress(b"some text" * 50, mtime=0), "binary"),  # every worker must collect the same bytes
        (bytes(64), "binary"),
        (bytes(range(1, 256)), "binary"),
        ("no mark".encode("utf-16-le"), "byte order mark"),
    ],
)
def test_what_holds_no_text_is_refused_by_name(tmp_path, caplog, data, cause):
    (tmp_path / "thing").write_bytes(data)
    with pytest.raises(InputError, match=f"thing is .*{cause}"):
        read_text(tmp_path / "thing")
    assert not caplog.records


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="directory"):
        read_text(tmp_path)


@pytest.mark.parametrize(
    "text",
    ["Er sagte „Gruß“ für sie", "«\xa0été\xa0»", "«\xa0café\xa0»", "ä ö " + "a" * PART_LENGTH + "ß“"],
    ids=range(4),
)
def test_windows_1252_that_is_utf_8_by_chance_is_read_right(tmp_path, capsys, text):
    assert read_text(saved(tmp_path / "text", text.encode("cp1252"))) == text
    assert capsys.readouterr().err.count("reading it as Windows-1252") == 1


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("Привет".encode()[:-1], "Приве\ufffd"),
        ("café 😀".encode()[:-1], "café \ufffd"),
        ("北京是首都".encode()[1:], "\ufffd\ufffd京是首都"),
        (b"\x81" + "é".encode(), "\ufffdé"),
        ("я".encode() * PART_LENGTH + b"\xff.", "я" * PART_LENGTH + "\ufffd."),
    ],
    ids=["cut", "cut in an emoji", "cut at the start", "stray", "stray further on"],
)
def test_damaged_utf_8_keeps_its_good_text(tmp_path, capsys, mark, data, text):
    assert read_text(saved(tmp_path / "text", mark + data)) == text
    assert capsys.readouterr().err.count("read as U+FFFD") == 1


def test_cut_utf_16_and_a_stray_nul_keep_the_good_text(tmp_path, capsys):
    assert read_text(saved(tmp_path / "text", "Привет".encode("utf-16")[:-1])) == "Приве\ufffd"
    assert read_text(saved(tmp_path / "text", "one\0 two")) == "one two"
    first, second = capsys.readouterr().err.splitlines()
    assert "U+FFFD" in first and "NUL" in second


def test_a_character_or_line_end_across_two_stretches_is_whole(tmp_path, capsys):
    lines = read_text(saved(tmp_path / "text", "я😀\ufffd\r\n" * PART_LENGTH)).splitlines()
    assert lines == ["я😀\ufffd"] * PART_LENGTH and not capsys.readouterr().err


def test_other_encodings_are_named_by_the_user(tmp_path):
    text = "東京は、日本の首都です。人口は、多い。"
    for encoding in ("shift_jis", "gb18030", "utf-16-le"):
        assert read_text(saved(tmp_path / "text", text.encode(encoding)), encoding) == text
    assert read_text(saved(tmp_path / "text", text.encode("utf-16")), "cp1251") == text
    for name in ("utf-9", "zip", ""):
        with pytest.raises(InputError, match="not a known text encoding"):
            read_text(tmp_path / "text", name)


def test_a_fault_late_in_a_file_spares_the_rest_of_its_folder(tmp_path, capsys):
    broken = saved(tmp_path / "a.gz", gzip.compress(PROSE.encode() * (4 * PART_LENGTH // len(PROSE)), 0)[:-99])
    saved(tmp_path / "b.pdf", pdf("Next"))
    start, following = read_documents([str(tmp_path)])
    assert start.startswith(PROSE) and following == "Next\n\n"
    assert f"skipped the rest of {broken}: it is broken" in capsys.readouterr().err
    with pytest.raises(InputError, match="a.gz is broken"):
        read_documents([str(broken)])


def test_an_opening_has_the_tokens_of_the_whole_and_grows_when_more_are_needed(tmp_path):
    tokenizer, whole = tokenizer_of(), PROSE * (8 * PART_LENGTH // len(PROSE))
    opening = Opening(str(saved(tmp_path / "text", whole)))
    for count, longest in [(300, PART_LENGTH), (40_000, 4 * PART_LENGTH)]:
        text = opening.text(tokenizer, count)
        assert len(text) <= longest
        assert first_tokens(tokenizer, text, count).tolist() == first_tokens(tokenizer, whole, count).tolist()


@pytest.mark.parametrize(
    ("data", "encoding", "text"),
    [
        ("Fuß“ im café".encode("cp1252"), None, "Fuß“ im café"),
        ("😀 the café".encode()[1:], None, "\ufffd\ufffd\ufffd the café"),
        ("“Hi” café".encode()[1:-1], None, "\ufffd\ufffdHi” caf\ufffd"),
        ("It is so—".encode()[:-1], None, "It is so\ufffd"),
        ("Привет мир".encode("utf-16-le"), "utf-16", "Привет мир"),
    ],
)
def test_a_few_odd_bytes_do_not_change_how_the_rest_is_read(tmp_path, data, encoding, text):
    (tmp_path / "file").write_bytes(data)
    assert read_text(tmp_path / "file", encoding) == text


def test_cyrillic_utf_16_without_a_mark_is_refused(tmp_path):
    (tmp_path / "file").write_bytes("Привет мир".encode("utf-16-le"))
    with pytest.raises(InputError, match="--encoding"):
        read_text(tmp_path / "file")
