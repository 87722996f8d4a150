import tracemalloc
import zipfile

import pytest

from tests.documents.files import docx, epub, paragraph, read, saved, zipped
from tieredkv.documents import UnreadableError, find
from tieredkv.documents.limits import MIB

ENTITIES = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><a>&b;</a>'
ZIPPED = {
    "body": (lambda: docx(paragraph("a" * 20 * MIB)), "archive bomb"),
    "styles": (lambda: docx(paragraph("a"), styles=" " * 9 * MIB), "archive bomb"),
    "chapters": (lambda: epub(dict.fromkeys("abcde", "a" * 4 * MIB), "abcde"), "archive bomb"),
    "nesting": (lambda: docx("<a>" * MIB), "nests deeper"),
    "entities in Word": (lambda: zipped({"word/document.xml": ENTITIES}), "entity bomb"),
    "entities in a book": (lambda: epub({"a": ENTITIES}, "a"), "entity bomb"),
    "bzip2": (lambda: zipped({"word/document.xml": "<a/>"}, zipfile.ZIP_BZIP2), "other than deflate"),
}


@pytest.mark.parametrize("kind", ZIPPED)
def test_a_zipped_bomb_is_refused_before_it_is_unpacked(tmp_path, kind):
    make, cause = ZIPPED[kind]
    path = saved(tmp_path / "bomb", make())
    read(saved(tmp_path / "imports", "text"))
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError, match=cause):
            find(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * MIB
    finally:
        tracemalloc.stop()
