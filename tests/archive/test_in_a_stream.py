"""What a user of `Stream` sees of the archive, at the real sizes of its segments."""

import resource
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, tokenizer_of
from tieredkv import StateError, Stream

TOKENIZER = tokenizer_of("bytes", TEMPLATE)
LARGE_TEXT = PROSE * (4_200_000 // len(PROSE))


@pytest.fixture
def stream(monkeypatch, tmp_path):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    return Stream(model_for(TOKENIZER), TOKENIZER, "sink:4,252", archive="1GiB")


def test_forgetting_a_code_keeps_the_allergy(stream):
    "".join(stream.ask("My lock code is 4821. I am allergic to peanuts.", 0))
    stream.forget(text="4821")
    assert [(each.text, each.place) for each in stream.search("allergic")] == [
        ("I am allergic to peanuts.", "turn 1, user")
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads open files through /proc")
def test_a_forgotten_text_is_in_no_open_file(stream):
    def is_in_a_file():
        for path in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if stat.S_ISREG(path.stat().st_mode) and not path.stat().st_nlink and b"qzxjvk" in path.read_bytes():
                    return True
        return False

    stream.feed(f"The word is qzxjvk.\n\n{LARGE_TEXT}", skim=True)
    assert stream.search("qzxjvk") and is_in_a_file()
    stream.forget(text="qzxjvk")
    assert not is_in_a_file()


def test_a_second_save_has_the_text_that_a_full_disk_refused(stream, tmp_path):
    stream.feed(LARGE_TEXT[:3_000_000], skim=True)
    stream.feed(f"{PROSE * 4}The walrus sleeps.", source="last", skim=True)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
    try:
        with pytest.raises(StateError):
            stream.save(tmp_path / "state")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    stream.save(tmp_path / "state")
    assert Stream.load(stream.model, TOKENIZER, tmp_path / "state").search("walrus")
