import random

import pytest

from tests.stream.vocabularies import REAL, SMALL, tokenizer_of, whole
from tieredkv.session.tokenizer import Decoder


@pytest.mark.parametrize("kind", SMALL + REAL)
@pytest.mark.parametrize("text", [" naïve 😀 café\n 👩\u200d👧 日本語の鬱 , ok", "日本語の本" * 60, "😀" * 60])
def test_pieces_are_whole_characters_and_keep_their_spaces(kind, text):
    tokenizer = tokenizer_of(kind)
    ids = whole(tokenizer, "0" + text)[len(whole(tokenizer, "0")) :]
    decoder = Decoder(tokenizer.backend_tokenizer)
    assert "".join(map(decoder.push, ids)) == text


@pytest.mark.parametrize("kind", ["bytes", *REAL])
def test_random_tokens_give_what_decode_gives(kind):
    tokenizer = tokenizer_of(kind)
    ids = random.Random(0).choices(range(100, 260), k=3000) + whole(tokenizer, " end")
    assert "".join(map(Decoder(tokenizer.backend_tokenizer).push, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("kind", ["bytes", "marker-first"])
def test_bytes_that_never_make_a_character_are_not_held_for_ever(kind):
    tokenizer = tokenizer_of(kind)
    decoder, stray = Decoder(tokenizer.backend_tokenizer), whole(tokenizer, "😀")[-1]
    text = "".join(decoder.push(stray) for _ in range(500))
    assert len(decoder.held) <= 16
    assert text + decoder.push(whole(tokenizer, "0!")[-1]) == "\ufffd" * 500 + "!"
