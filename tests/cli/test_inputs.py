import codecs
import gzip

import pytest

from tieredkv import InputError
from tieredkv.cli.inputs import read_text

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
