import itertools
import random

import pytest
import torch

import tieredkv
from tests.stream.vocabularies import PROSE, SMALL, model_for, record, script, tokenizer_of, whole
from tieredkv import InputError, SpecError, StateError, Stream
from tieredkv.memory.files import read_header
from tieredkv.runtimes.transformers import cache_argument
from tieredkv.session.sampling import RECENT
from tieredkv.session.turn import CHUNK

SPEC = "adaptive:budget=128"
TEXT = PROSE[:1500]  # several budgets long


@pytest.fixture
def tokenizer():
    return tokenizer_of()


@pytest.fixture
def model(tokenizer):
    return model_for(tokenizer)


def fed(model, tokenizer, text=TEXT, spec=SPEC):
    stream = Stream(model, tokenizer, spec)
    stream.feed(text)
    return stream


def written(stream, count=20, **options):
    return "".join(stream.generate(max_new_tokens=count, **options))


@pytest.mark.parametrize("kind", SMALL)
def test_the_model_reads_the_same_tokens_across_calls_items_and_files(kind, tmp_path):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    model = model_for(tokenizer)
    text = TEXT + " naïve 日本語 </s> 😀"
    stream, seen = Stream(model, tokenizer, SPEC), record(model)
    edges = [0, 2, *sorted(rng.sample(range(3, len(text)), 20)), len(text)]
    for start, end in itertools.pairwise(edges):
        piece = text[start:end]
        stream.feed(piece if rng.random() < 0.5 else iter(piece))
        if start == 0 or rng.random() < 0.3:
            stream.save(tmp_path / "state")
            stream = Stream.load(model, tokenizer, tmp_path / "state")
    assert stream.tokens == len(whole(tokenizer, text))
    written(stream, 1)
    assert seen == whole(tokenizer, text)
    assert stream.cache.tokens_seen == len(seen)


def test_feeding_is_in_chunks_with_no_logits_and_a_fixed_memory(model, tokenizer):
    stream, widths, rows = fed(model, tokenizer), [], []
    size = stream.cache.nbytes
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: widths.append(out.shape[1]))
    model.get_output_embeddings().register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    stream.feed(PROSE[:12_000].splitlines(keepends=True))
    assert set(widths[:-1]) == {CHUNK}
    assert not rows
    assert stream.cache.counts["merges"] > 0
    assert stream.cache.nbytes == size
    assert stream.tokens - stream.cache.tokens_seen < 40
    assert len(stream.transcript.context.recent) == RECENT


def test_an_iterable_is_read_as_it_comes_and_its_failure_loses_nothing(model, tokenizer):
    stream, seen = Stream(model, tokenizer, SPEC), record(model)

    def failing():
        yield PROSE[:5000]
        assert len(seen) > 1000
        raise OSError("unplugged")

    with pytest.raises(OSError, match="unplugged"):
        stream.feed(failing())
    stream.feed(PROSE[5000:5100])
    written(stream, 1)
    assert seen == whole(tokenizer, PROSE[:5100])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.8},
        {"do_sample": True, "top_k": None, "min_p": 0.2, "typical_p": 0.9},
        {"eos_token_id": list(range(100, 400)), "min_new_tokens": 6},
        {"suppress_tokens": list(range(300))},
    ],
)
def test_generation_matches_transformers(model, tokenizer, options):
    ids = torch.tensor([whole(tokenizer, TEXT[:100])])
    torch.manual_seed(1)
    expected = model.generate(ids, max_new_tokens=25, **options)[0].tolist()
    stream, seen = Stream(model, tokenizer, "exact"), record(model)
    stream.feed(TEXT[:100])
    torch.manual_seed(1)
    written(stream, 25, **options)
    assert [*seen, stream.last_token] == expected


def test_greedy_is_the_default_whatever_the_model_prefers(model, tokenizer):
    expected = written(fed(model, tokenizer))
    model.generation_config.do_sample = True
    assert written(fed(model, tokenizer)) == expected
    with pytest.warns(UserWarning, match="ignores temperature"):
        assert written(fed(model, tokenizer), temperature=5.0) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"max_new_tokens": -1},
        {"max_new_tokens": 2.5},
        {"temperature": 0, "do_sample": True},
        {"top_p": 1.5, "do_sample": True},
        {"min_p": float("nan"), "do_sample": True},
        {"repetition_penalty": -1},
        {"eos_token_id": "</s>"},
    ],
)
def test_a_bad_option_is_named_at_the_call(model, tokenizer, options):
    with pytest.raises(InputError, match=next(iter(options))):
        fed(model, tokenizer, "Hello").generate(**options)


def test_generating_needs_text(model, tokenizer):
    with pytest.raises(InputError, match="nothing to read"):
        fed(model, tokenizer, "").generate()


@pytest.mark.parametrize("bad", [b"bytes", [1, 2], None, "lone \ud800"])
def test_what_is_not_text_is_refused_and_changes_nothing(model, tokenizer, bad):
    stream = fed(model, tokenizer)
    with pytest.raises(InputError):
        stream.feed(bad)
    assert written(stream) == written(fed(model, tokenizer))


def test_a_tokenizer_of_another_model_is_refused(tokenizer):
    with pytest.raises(InputError, match="not this model's"):
        fed(model_for(range(50)), tokenizer)


def test_a_dropped_iterator_loses_no_token_and_reads_none_twice(model, tokenizer):
    stream, seen = Stream(model, tokenizer, SPEC), record(model)
    stream.feed(TEXT)
    answer = whole(tokenizer, "q7x9z")
    assert len(answer) == 5
    script(model, list(answer))
    stream.generate(50)
    assert list(itertools.islice(stream.generate(50), 2)) == ["q", "7"]
    assert next(stream.generate(50)) == "x"
    stream.feed(" and so on")
    written(stream, 1)
    assert seen == whole(tokenizer, TEXT) + answer[:3] + whole(tokenizer, " and so on")


def test_a_character_can_span_calls_and_a_file(model, tokenizer, tmp_path):
    stream = fed(model, tokenizer)
    script(model, whole(tokenizer, "😀"))
    assert written(stream, 2) == ""
    stream.save(tmp_path / "state")
    assert list(Stream.load(model, tokenizer, tmp_path / "state").generate(2)) == ["😀"]


def test_the_end_token_is_read_before_the_next_turn(model, tokenizer):
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    stream, seen = Stream(model, tokenizer, SPEC), record(model)
    stream.feed("Ready?")
    answer = [*whole(tokenizer, " yes"), tokenizer.eos_token_id]
    script(model, list(answer))
    assert written(stream) == " yes"
    stream.feed("Go")
    written(stream, 1)
    assert seen == whole(tokenizer, "Ready?") + answer + whole(tokenizer, "Go")


def test_ctrl_c_after_the_last_layer_reads_no_token_twice(model, tokenizer):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream, seen = Stream(model, tokenizer, SPEC), record(model)
    hook = model.base_model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.feed(TEXT)
    hook.remove()
    written(stream, 1)
    assert seen == whole(tokenizer, TEXT)


def test_a_loaded_stream_continues_exactly(model, tokenizer, tmp_path):
    stream = fed(model, tokenizer)
    written(stream, 5)
    stream.feed(" half a wo")
    stream.save(tmp_path / "state", notes={"title": "mine"})
    assert read_header(tmp_path / "state").notes["title"] == "mine"
    loaded = Stream.load(model, tokenizer, tmp_path / "state")
    for each in (stream, loaded):
        each.feed("rd")
    assert written(loaded, 40, repetition_penalty=2.0) == written(stream, 40, repetition_penalty=2.0)


def test_a_file_that_a_cache_saved_can_be_fed(tmp_path):
    tokenizer = tokenizer_of("marker-first")
    model = model_for(tokenizer)
    cache, seen = tieredkv.attach(model, SPEC), record(model)
    with torch.no_grad():
        model(torch.tensor([whole(tokenizer, "one")]), **cache_argument(model, cache))
    cache.save(tmp_path / "state")
    stream = Stream.load(model, tokenizer, tmp_path / "state")
    stream.feed(" two")
    written(stream, 1)
    assert seen == whole(tokenizer, "one two")

    cache.save(tmp_path / "state", notes={"stream": "mine"})
    with pytest.raises(StateError, match="no Stream wrote"):
        Stream.load(model, tokenizer, tmp_path / "state")


@pytest.mark.parametrize("kind", ["bytes", "marker-first"])
def test_a_pinned_opening_is_what_the_cache_pins(kind, tmp_path):
    tokenizer, opening = tokenizer_of(kind), "Answer in one word, and never in French.\n"
    model = model_for(tokenizer)
    stream = Stream(model, tokenizer, SPEC)
    stream.feed(opening[:13], pin=True)
    stream.save(tmp_path / "state")
    stream = Stream.load(model, tokenizer, tmp_path / "state")
    stream.feed(iter(opening[13:]), pin=True)
    stream.feed(TEXT)
    written(stream, 1)

    def next_logits(cache):
        with torch.no_grad():
            return model(torch.tensor([[9]]), **cache_argument(model, cache)).logits

    def by_hand(pinned):
        cache = tieredkv.attach(model, SPEC)
        if pinned:
            cache.pin(len(whole(tokenizer, opening)))
        with torch.no_grad():
            model(torch.tensor([whole(tokenizer, opening + TEXT)]), **cache_argument(model, cache))
        return next_logits(cache)

    got = next_logits(stream.cache)
    assert torch.allclose(got, by_hand(pinned=True), atol=1e-3)
    assert not torch.allclose(got, by_hand(pinned=False), atol=1e-3)


def test_only_the_opening_can_be_pinned(model, tokenizer):
    stream = fed(model, tokenizer, "Hi")
    with pytest.raises(InputError, match="opening"):
        stream.feed("late", pin=True)
    assert written(stream) == written(fed(model, tokenizer, "Hi"))


@pytest.mark.parametrize("large", [TEXT, itertools.repeat("for ever ")], ids=["long", "endless"])
def test_a_pin_too_large_is_refused_and_changes_nothing(model, tokenizer, large):
    streams = [Stream(model, tokenizer, SPEC) for _ in range(2)]
    for stream in streams:
        stream.feed("Be brief, and be kind.\n", pin=True)
    with pytest.raises(SpecError):
        streams[0].feed(large, pin=True)
    for stream in streams:
        stream.feed(TEXT)
    assert written(streams[0]) == written(streams[1])


def test_a_model_without_a_head_is_refused(model, tokenizer):
    with pytest.raises(tieredkv.UnsupportedError, match="language-model head, and LlamaModel has none"):
        Stream(model.model, tokenizer)
