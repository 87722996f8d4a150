import base64
import random

import pytest

from tests.stream.vocabularies import PROSE, REAL, SMALL, SPECIALS, tokenizer_of, whole
from tieredkv import UnsupportedError
from tieredkv.session.tokenizer import WINDOW, Encoder

AWKWARD = [
    *[" ", "  ", " " * 30, "\n", "\n\n", "\t", " \n", "\r\n", "\u00a0", "'", "'s", "'ll", "'re", "don", "t", "l"],
    *["1", "2024", "0" * 11, "=", "=" * 37, "a", "a" * 50, ".", "...", "the", " the", "ing", "▁"],
    *["日本語", "の", "😀", "👩\u200d👩\u200d👧", "e", "\u0301", "\u0323", "é", "\u1112", "\u1161", "\u11ab", "\u2126"],
    *["<|endoftext|>", "<tool_call-of_some-kind>", "<tool_call", "\U000f0000", *SPECIALS],
]
UNBROKEN = {
    "chinese": "".join(chr(code) for code in random.Random(0).choices(range(0x4E00, 0x5200), k=8000)),
    "base64": base64.b64encode(random.Random(0).randbytes(15_000)).decode(),
    "letter": "a" * 20_001,
    "rule": "=" * 20_001,
    "digits": "1234567" * 2000,
    "spaces": " " * 20_001,
    "newlines": "\n" * 20_001,
    "emoji": "😀" * 6000,
}


def cut(text, rng, sizes):
    start = 0
    while start < len(text):
        size = rng.choice(sizes)
        yield text[start : start + size]
        start += size


def encode(tokenizer, pieces):
    """The tokens, and the longest tail that was held between pieces."""
    encoder = Encoder(tokenizer)
    ids, longest = list(encoder.first_tokens), 0
    for piece in pieces:
        for settled in encoder.push(piece):
            ids += settled
        ids += encoder.settle()
        longest = max(longest, len(encoder.peek()))
    return ids + encoder.finish(), longest


@pytest.mark.parametrize("kind", SMALL + REAL)
def test_any_cutting_gives_the_tokens_of_the_whole(kind):
    tokenizer = tokenizer_of(kind)
    for seed in range(12):
        rng = random.Random(seed)
        text = "".join(rng.choices(AWKWARD, k=100))
        ids, _ = encode(tokenizer, cut(text, rng, [1, 1, 2, 3, 7, 40]))
        assert ids == whole(tokenizer, text), f"seed {seed}"


@pytest.mark.parametrize("kind", SMALL + REAL)
def test_prose_in_one_piece_or_many(kind):
    tokenizer, text = tokenizer_of(kind), PROSE[:20_000]
    for pieces in ([text], text.splitlines(keepends=True)):
        ids, longest = encode(tokenizer, pieces)
        assert ids == whole(tokenizer, text)
        assert longest <= 40


@pytest.mark.parametrize("kind", SMALL + REAL)
@pytest.mark.parametrize("name", UNBROKEN)
def test_text_without_words_keeps_a_short_tail(kind, name):
    tokenizer, text = tokenizer_of(kind), UNBROKEN[name]
    ids, longest = encode(tokenizer, cut(text, random.Random(0), [333, 1000, 5000]))
    assert ids == whole(tokenizer, text)
    assert longest <= 100


def test_one_huge_string_is_tokenised_in_windows(monkeypatch):
    encoder, lengths, original = Encoder(tokenizer_of()), [], Encoder._encode

    def measured(self, text, at_start):
        lengths.append(len(text))
        return original(self, text, at_start)

    monkeypatch.setattr(Encoder, "_encode", measured)
    text = UNBROKEN["base64"] * 10
    assert sum(map(len, encoder.push(text))) > len(text) / 4
    assert max(lengths) < 2 * WINDOW
    assert sum(lengths) < 2 * len(text)


@pytest.mark.parametrize("kind", SMALL)
def test_only_markup_spells_special_tokens(kind):
    tokenizer, text = tokenizer_of(kind), "<s>one<|im_start|>user\nand two<|im_end|>\n<|im_end|> three"
    assert not set(encode(tokenizer, [text])[0][1:]) & set(tokenizer.convert_tokens_to_ids(SPECIALS))

    encoder = Encoder(tokenizer)
    ids = [token for settled in encoder.push(text, markup=True) for token in settled] + encoder.finish()
    assert ids == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", SMALL)
def test_text_after_a_finish_gets_no_space_marker(kind):
    tokenizer = tokenizer_of(kind)
    encoder, ids = Encoder(tokenizer), []
    for piece in ("one", "two", " three"):
        assert not list(encoder.push(piece))
        ids += encoder.finish()
    assert tokenizer.decode(ids).lstrip() == "onetwo three"


def test_other_calls_of_the_tokenizer_do_not_matter():
    tokenizer = tokenizer_of()
    encoder, expected = Encoder(tokenizer), whole(tokenizer, PROSE[:500] + "</s>")
    tokenizer("something else", truncation=True, max_length=4)
    assert not list(encoder.push(PROSE[:500] + "</s>"))
    assert encoder.finish() == expected


def test_a_slow_tokenizer_is_refused():
    with pytest.raises(UnsupportedError, match="fast tokenizer"):
        Encoder(object())
