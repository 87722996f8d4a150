import ctypes
import json
import random
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from scripts.convert import LLAMA_CPP, vendored
from tieredkv import UnsupportedError
from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.gguf.merges import merges_by_score
from tieredkv.runtimes.gguf.metadata import read
from tieredkv.runtimes.gguf.pretokenizers import PATTERNS
from tieredkv.runtimes.gguf.vocabulary import PROBE, tokenizer_of
from tieredkv.server.grammar import Grammars
from tieredkv.session.tokenizer import Decoder, Encoder

FILES = LLAMA_CPP / "models"
REAL = ["deepseek-coder", "gemma-4", "llama-spm", "mpt", "phi-3", "starcoder"]
AWKWARD = [
    *[" ", " ", "  ", " " * 19, "\n", "\n\n", "\n" * 33, "\t", "\r\n", "\u00a0", "\u3000", "\u2028", "\x85"],
    *["'", "'s", "'LL", "'re", "don", "t", "the", " the", "The", "HTTP", "É", "é", "e\u0301", "Жук", "ǅ", "ა", "aaaaa"],
    *["1", "2024", "0" * 7, "²", "٣", "=", "=" * 9, ".", "...", "/", "`", "$", "~", "_", "(", "“", "，", "。", "€"],
    *["日本語", "の", "カ", "한", "हिंदी", "😀", "👩\u200d👧", "\U000f0000"],
]


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=30)) for _ in range(count)]


@contextmanager
def reference(path):
    """llama_tokenize, with a BOS if the file has one."""
    settings = api.llama_model_default_params()
    settings.vocab_only = True
    assert (model := api.llama_model_load_from_file(bytes(path), settings))

    def tokenize(text, markup=True):
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        vocab = api.llama_model_get_vocab(model)
        return ids[: api.llama_tokenize(vocab, data, len(data), ids, len(ids), True, markup)]

    yield tokenize
    api.llama_model_free(model)


@cache
def real(name):
    return tokenizer_of(read(FILES / f"ggml-vocab-{name}.gguf").values)


@cache
def _uncut():
    """A vocabulary learnt from text that was not cut into words, so a cut in the wrong place changes the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet, show_progress=False)
    pairs = [first + second for first in AWKWARD for second in AWKWARD]
    backend.train_from_iterator(pairs + [PROBE[at : at + 5] for at in range(300, len(PROBE))] * 3, trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def small(added=(), **changes):
    """`added` are tokens with their types. No merge makes the word "lighthouse"."""
    tokens, merges = _uncut()
    added = [("<bos>", 3), ("<stop>", 3), ("Ġlighthouse", 1), *added]
    own = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [token for token, _ in added] + tokens,
        "token_type": [kind for _, kind in added] + [1] * len(tokens),
        "merges": merges,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (own | changes).items() if value is not None}


def pieces(normal, added=()):
    """A SentencePiece vocabulary that puts no space before a text, as Gemma's."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *normal, *added]
    types = [2, 3, 3] + [6] * 256 + [1] * len(normal) + [4] * len(added)
    own = {"tokens": tokens, "token_type": types, "scores": [-float(index) for index in range(len(tokens))]}
    return small(model="llama", merges=None, bos_token_id=None, add_space_prefix=False, **own)


def written(values, folder):
    gguf = vendored("gguf")
    writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in values.items():
        adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", REAL)
def test_a_real_vocabulary_gives_the_ids_of_llama_cpp(name):
    tokenizer = real(name)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    marks = [token for token in added if not token.startswith("[PAD")][:8]
    with reference(FILES / f"ggml-vocab-{name}.gguf") as tokenize:
        for text in ["", " ", PROBE, *texts(100), *(f"a {mark} \nb{mark}{mark}" for mark in marks)]:
            assert tokenizer.encode(text).ids == tokenize(text), text
    assert tokenizer.decode(tokenizer.encode(PROBE).ids) == PROBE


@pytest.mark.parametrize("pre", PATTERNS)
def test_each_pre_tokenizer_cuts_where_llama_cpp_does(pre, tmp_path):
    tokenizer = tokenizer_of(values := small(pre=pre))
    with reference(written(values, tmp_path)) as tokenize:
        for text in [PROBE, *texts(25)]:
            assert tokenizer.encode(text).ids == tokenize(text), text


def test_the_probe_tells_the_pre_tokenizers_apart():
    one_of_each = {tuple(patterns): pre for pre, patterns in PATTERNS.items()}.values()
    cuts = {str(tokenizer_of(small(pre=pre)).pre_tokenizer.pre_tokenize_str(PROBE)) for pre in one_of_each}
    assert len(cuts) == len(one_of_each)


@pytest.mark.parametrize(
    ("added", "changes"),
    [
        ([("<|im_end|>", 4), ("</s>", 1), ("<PRE>", 1), ("<think>", 4), ("<unknown>", 2)], {}),
        ([("<PRE>", 1)], {"fim_pre_token_id": 1}),
        ([("<|end|>", 3), ("<|return|>", 3), ("<|call|>", 3), ("<|channel|>", 3)], {}),
        ([("</s>", 1), ("<|tool_response>", 4)], {}),
        ([], {"add_bos_token": True, "add_eos_token": True}),
        ([], {"pre": "llama-bpe", "add_bos_token": False}),
        ([], {"pre": None, "token_type": None}),
    ],
)
def test_special_tokens_are_those_of_llama_cpp(added, changes, tmp_path):
    tokenizer = tokenizer_of(values := small(added, **changes))
    text = " a ".join(["<stop>", *(token for token, _ in added), "1,234"])
    with reference(written(values, tmp_path)) as tokenize:
        assert tokenizer.encode(text).ids == tokenize(text)
        tokenizer.encode_special_tokens = True
        assert tokenizer.encode(text).ids == tokenize(text, markup=False)


def test_unused_empty_and_twin_tokens_keep_their_places_and_have_no_text():
    tokenizer = tokenizer_of(values := small([("[PAD3]", 5), ("", 1), ("<twin>", 4), ("<twin>", 4)]))
    assert tokenizer.get_vocab_size() == len(values["tokenizer.ggml.tokens"])
    assert [tokenizer.decode([index]) for index in range(3, 7)] == ["", "", "<twin>", ""]


def test_runs_of_blanks_can_be_added_tokens_as_in_gemma_3(tmp_path):
    runs = [blank * count for blank in " \n" for count in range(2, 9)]
    tokenizer = tokenizer_of(values := pieces([*"▁the", "th", "▁t", "the", "▁the", "he"], runs))
    with reference(written(values, tmp_path)) as tokenize:
        for text in [PROBE, *texts(25)]:
            assert (ids := tokenizer.encode(text).ids) == tokenize(text) and tokenizer.decode(ids) == text


def test_plain_text_cannot_be_merged_into_a_control_token():
    tokenizer = tokenizer_of(pieces(["<", "s", ">", "<s"]))
    tokenizer.encode_special_tokens = True
    assert tokenizer.encode("<s>", add_special_tokens=False).tokens == ["<s", ">"]


@pytest.mark.parametrize("seed", range(5))
def test_merges_are_every_cut_into_two_tokens_by_falling_score(seed):
    rng = random.Random(seed)
    tokens = list(dict.fromkeys("".join(rng.choices("ab\0😀", k=rng.randint(1, 5))) for _ in range(300)))
    scores, made = rng.sample(range(-999, 0), len(tokens)), [rng.random() < 0.9 for _ in tokens]
    ranked = [token for _, token, is_made in sorted(zip(scores, tokens, made, strict=True), reverse=True) if is_made]
    cuts = [(token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1)]
    assert merges_by_score(tokens, scores, made) == [pair for pair in cuts if set(pair) <= set(tokens)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "tokenizer is 't5'"),
        ({"model": None}, "tokenizer is None"),
        ({"pre": "kimi-k2"}, "pre-tokenizer 'kimi-k2'"),
        ({"metaspace.prepend_scheme": "first"}, "a space before the text"),
        ({"tokens": None}, "list of its tokens"),
        ({"tokens": [1, 2]}, "list of its tokens"),
        ({"token_type": [1]}, "list of its token_type"),
        ({"model": "llama"}, "lacks the byte tokens"),
        ({"merges": None}, "list of its merges"),
        ({"merges": ["no such"]}, "do not fit its tokens"),
        ({"merges": ["a"]}, "do not fit its tokens"),
        ({"add_bos_token": True, "bos_token_id": 10**6}, "adds a bos token, but does not name one"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(changes, message):
    with pytest.raises(UnsupportedError, match=message):
        tokenizer_of(small(**changes))


@pytest.mark.parametrize("name", REAL)
def test_a_text_goes_through_in_pieces_and_back(name):
    tokenizer, text = real(name), PROBE + "".join(texts(8))
    encoder, decoder = Encoder(tokenizer), Decoder(tokenizer)
    ids = list(encoder.first_tokens)
    for start in range(0, len(text), 23):
        assert not any(encoder.push(text[start : start + 23]))
        ids += encoder.settle()
    assert len(encoder.tail) < 200
    assert (ids := ids + encoder.finish()) == tokenizer.encode(text).ids
    assert "".join(map(decoder.push, ids)).removeprefix(" ") == text


@pytest.mark.parametrize("name", ["mpt", "phi-3"])
def test_llguidance_holds_an_answer_to_a_schema(name):
    tokenizer = real(name)
    grammar = Grammars(tokenizer, tokenizer.get_vocab_size(), [0]).of_schema({"const": {"a": "é  😀"}}, strict=True)
    ids = []
    while not grammar.is_complete:
        ids.append(int((~grammar.forbidden()).nonzero()[0][-1]))
        grammar.take(ids[-1])
    assert json.loads(tokenizer.decode(ids)) == {"a": "é  😀"}


def test_no_slow_library_is_imported():
    code = "import sys, tieredkv.runtimes.gguf.template; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tieredkv.runtimes.gguf.vocabulary" in imported and not {"torch", "transformers", "jinja2"} & set(imported)
