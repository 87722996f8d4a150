"""Encodings, and the escapes of JSON."""

import json

import pytest

from tests.documents.files import read, saved
from tieredkv.documents import PART_LENGTH, UnreadableError

RUSSIAN = "Договор аренды подписан в Москве, и срок его истекает весной.\n"
TEXTS = [
    ("cp1251", RUSSIAN),
    ("koi8_r", RUSSIAN),
    ("cp866", RUSSIAN),
    ("cp1251", "Привет"),
    ("cp1253", "Η σύμβαση υπογράφηκε στην Αθήνα την άνοιξη.\n"),
    ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy.\n"),
    ("cp1250", "Zażółć gęślą jaźń.\n"),
    ("iso8859_2", "Umowa została podpisana w Łodzi, a jej ważność kończy się wiosną.\n"),
    ("cp1254", "Pijamalı hasta yağız şoföre çabucak güvendi. Sözleşme ilkbaharda İstanbul'da imzalandı.\n"),
    ("shift_jis", "東京は、日本の首都です。人口は、多い。\n"),
    ("gbk", "北京是中国的首都，也是一座历史悠久的城市。\n"),
    ("euc_kr", "서울은 대한민국의 수도입니다.\n"),
    *(("cp1252", text) for text in ["naïve", "It costs £5.", "50 µg", "«Oui»", "così", "Os botões", "5 m³ à 20 °C"]),
    ("cp1252", '<meta charset="koi8-r"> José and Müller, of Ærø'),
]


@pytest.mark.parametrize(("encoding", "text"), TEXTS)
@pytest.mark.parametrize("before", [0, 2 * PART_LENGTH - 1], ids=["at the start", "late"])
def test_an_encoding_that_is_not_named_is_found(tmp_path, encoding, text, before):
    text = ("word\n" * before)[-before:] + text
    got, (note,) = read(saved(tmp_path / "a.txt", text.encode(encoding)))
    assert got[before:] == text[before:] and len(got) == len(text) and "--encoding" in note


def test_a_cut_character_does_not_hide_the_encoding(tmp_path):
    text = "北京是中国的首都，也是一座历史悠久的城市。\n" * 9 + "完"
    assert read(saved(tmp_path / "a.txt", text.encode("gbk")[:-1]))[0] == text[:-1] + "\ufffd"


def test_a_character_of_two_bytes_across_two_stretches_is_whole(tmp_path):
    text = "北京是中国的首都, 也是一座历史悠久的城市。" * 9000
    assert set(read(saved(tmp_path / "a.txt", text.encode("gbk")))[0].split("。")) == set(text.split("。"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["Plain words", RUSSIAN, "北京是中国的首都，也是一座历史悠久的城市。我们都喜欢它。" * 9]
)
def test_utf_16_with_no_mark_is_refused_with_the_hint(tmp_path, encoding, text):
    with pytest.raises(UnreadableError, match="--encoding"):
        read(saved(tmp_path / "a.txt", text.encode(encoding)))


@pytest.mark.parametrize("name", ["a.json", "a.JSONL", "a.ndjson", "a.geojson"])
def test_json_is_read_with_its_letters(tmp_path, name):
    value = {"Zürich": ["東京 😀", "C:\\u0041\\é", 'a\n"b"\0']}
    path = saved(tmp_path / name, json.dumps(value, indent=1))
    assert read(path) == (json.dumps(value, indent=1, ensure_ascii=False), [])
    assert read(path, raw=True)[0] == path.read_text()


def test_escapes_that_would_break_a_line_or_a_string_stay(tmp_path):
    text = r'["\u000a\u0022\u005c\u2028\u0085 \ud83d \ude00 \uZZZZ", "\u00'
    assert read(saved(tmp_path / "a.json", text))[0] == text
    assert read(saved(tmp_path / "a.txt", r"\u00fc"))[0] == r"\u00fc"


def test_an_escape_across_two_stretches_is_whole(tmp_path):
    value = "😀\\u0041\\ü"
    for shift in range(len(json.dumps(value)) + 1):
        path = saved(tmp_path / "a.json", " " * (PART_LENGTH - shift) + json.dumps(value))
        assert read(path)[0].lstrip() == json.dumps(value, ensure_ascii=False)
