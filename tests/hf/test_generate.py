"""The stock `generate` with our cache."""

import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.runtimes.transformers import cache_argument

SPEC = "adaptive:budget=128,bits=8/16"  # with fewer bits, every head could hold these short texts


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def generate(model, ids, cache, tokens=12, **options):
    return model.generate(ids, max_new_tokens=tokens, **cache_argument(model, cache), **options)


def after_reading(model, ids, spec=SPEC):
    cache = tieredkv.attach(model, spec)
    logits_of(model, ids, cache)
    assert cache.counts["merges"] or spec == "exact"
    return cache


@pytest.mark.parametrize("spec", [SPEC, "tiered"])
def test_generate_follows_the_logits_of_a_plain_forward(model, spec):
    out = generate(model, random_ids(300), tieredkv.attach(model, spec), 70)
    assert torch.equal(logits_of(model, out, tieredkv.attach(model, spec))[:, 299:-1].argmax(-1), out[:, 300:])


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 16}])
def test_a_second_turn_reads_no_token_twice(model, options):
    cache = tieredkv.attach(model, SPEC)
    ids = torch.cat([generate(model, random_ids(300), cache), random_ids(20, seed=1)], 1)
    second = generate(model, ids, cache, **options)
    assert cache.counts["merges"] and cache.tokens_seen == second.shape[1] - 1
    assert torch.equal(second, generate(model, ids, tieredkv.attach(model, SPEC)))


def test_a_padded_batch_generates_as_its_rows_do_alone_over_two_turns(model):
    cache, ids, questions = tieredkv.attach(model, SPEC), random_ids(300, rows=2), random_ids(9, rows=2, seed=1)
    mask = torch.ones(2, 321, dtype=torch.long)
    mask[0, :110] = mask[1, 312:316] = 0
    ids = torch.cat([generate(model, ids, cache, attention_mask=mask[:, :300]), questions], 1)
    out = generate(model, ids, cache, attention_mask=mask)
    for row in range(2):
        alone = generate(model, ids[row, mask[row].bool()][None], tieredkv.attach(model, SPEC))
        assert torch.equal(out[row, -12:], alone[0, -12:])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("length", [1, 20, 200, 350])
def test_after_load_a_question_alone_is_read_in_full(model, length, masked, tmp_path):
    document, question = random_ids(200), random_ids(length, seed=1)
    after_reading(model, document).save(tmp_path / "state")
    cache = tieredkv.load(model, tmp_path / "state")
    out = generate(model, question, cache, attention_mask=torch.ones_like(question) if masked else None)
    assert cache.tokens_seen == 200 + length + 11
    assert torch.equal(out, generate(model, torch.cat([document, question], 1), tieredkv.attach(model, SPEC))[:, 200:])


@pytest.mark.parametrize("length", [100, 200, 230])
def test_a_history_that_is_not_the_one_read_is_refused_unless_the_mask_says_it_is_new(model, length):
    ids = random_ids(230)
    cache = after_reading(model, ids[:, :200])
    if length > 200:
        ids[0, 150] = ids[0, 150] % 200 + 1
    with pytest.raises(tieredkv.InputError, match=f"attention_mask of {200 + length} columns"):
        generate(model, ids[:, :length], cache)
    assert cache.tokens_seen == 200
    generate(model, ids[:, :length], cache, attention_mask=torch.ones(1, 200 + length, dtype=torch.long))
    assert cache.tokens_seen == 200 + length + 11


@pytest.mark.parametrize("already_read", [0, 30])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_beams_and_several_sequences_are_as_from_the_stock_model(model, options, already_read):
    ids, cache = random_ids(40, rows=2), tieredkv.attach(model, SPEC)
    if already_read:
        logits_of(model, ids[:, :already_read], cache)
    torch.manual_seed(0)
    expected = model.generate(ids, max_new_tokens=12, **options)
    torch.manual_seed(0)
    assert torch.equal(generate(model, ids, cache, **options), expected)


@pytest.mark.parametrize("spec", [SPEC, "tiered"])
def test_beam_scores_are_right_while_folding(model, spec):
    cache, options = tieredkv.attach(model, spec), {"return_dict_in_generate": True, "output_scores": True}
    out = generate(model, random_ids(200), cache, 50, num_beams=3, num_return_sequences=3, **options)
    assert cache.counts["merges"]
    logits = logits_of(model, out.sequences, tieredkv.attach(model, spec))[:, 199:-1]
    scores = logits.log_softmax(-1).gather(2, out.sequences[:, 200:, None]).mean((1, 2))
    torch.testing.assert_close(out.sequences_scores, scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("read", ["nothing", "the start of the ids", "other ids"])
@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 9}, {"assistant_model": tiny_model(seed=1)}])
def test_its_own_drafts_change_no_token(model, options, read):
    ids, cache = random_ids(90), tieredkv.attach(model, SPEC)
    if read != "nothing":
        logits_of(model, ids[:, :20] if "start" in read else random_ids(20, seed=1), cache)
    plain, taken_back, crop = cache.fork(), [], cache.crop
    expected = generate(model, ids, plain, 60)
    cache.crop = lambda count: (taken_back.append(-count), crop(count))
    assert torch.equal(generate(model, ids, cache, 60, **options), expected)
    assert sum(taken_back) > 0 and cache.counts == plain.counts and cache.counts["merges"]
    assert cache.memory.rows[0].history == plain.memory.rows[0].history and not cache.is_croppable


def test_crop_takes_back_the_end_of_a_recorded_pass_once(model):
    cache, ids = tieredkv.attach(model, SPEC), random_ids(200, rows=2)
    cache.activate_past_recording()
    expected = logits_of(model, ids, cache)[:, -50:]
    with pytest.raises(tieredkv.UnsupportedError, match="cannot take back 65"):
        cache.crop(-65)
    cache.crop(-50)
    with pytest.raises(tieredkv.UnsupportedError, match="cannot take back 1 "):
        cache.crop(-1)
    torch.testing.assert_close(logits_of(model, ids[:, -50:], cache), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_lookup_num_tokens": 65}, "prompt_lookup_num_tokens can be at most 64"),
        ({"assistant_early_exit": 1}, "assistant_early_exit"),
        ({"use_cache": False}, "use_cache=False"),
        ({"num_beams": 2, "no_such_option": 1}, "no_such_option"),
    ],
)
def test_a_refusal_names_the_feature_and_changes_nothing(model, options, message):
    cache = after_reading(model, random_ids(200))
    twin, question = cache.fork(), random_ids(5, seed=1)
    with pytest.raises((tieredkv.TieredKVError, ValueError), match=message):
        generate(model, question, cache, **options)
    assert torch.equal(generate(model, question, cache), generate(model, question, twin))


def test_a_long_prompt_passes_through_the_layers_in_chunks(model):
    widths = []
    hook = model.model.layers[0].register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[1]))
    generate(model, random_ids(1100), tieredkv.attach(model, SPEC), 2)
    hook.remove()
    assert widths == [512, 512, 76, 1]


@pytest.mark.parametrize("length", [12, 60])
@pytest.mark.parametrize("masked", [False, True])
def test_a_second_turn_of_a_padded_batch_reads_nothing_twice(length, masked):
    """The first row is padded on the left, and also ends at once, so that it is padded on the right."""
    model, ids = tiny_model(), random_ids(length, rows=2)
    ids[0, :4] = 0
    end = model.generate(ids, max_new_tokens=1)[0, -1].item()
    cache = tieredkv.attach(model, "exact")
    first = model.generate(ids, max_new_tokens=5, eos_token_id=end, **cache_argument(model, cache))
    ids = torch.cat([first, random_ids(3, rows=2, seed=3)], 1)
    mask = {"attention_mask": (ids != 0).long()} if masked else {}
    second = model.generate(ids, max_new_tokens=5, **mask, **cache_argument(model, cache))
    assert first[0, -1] == 0 and cache.tokens_seen == length + 12
    assert torch.equal(second[1], model.generate(ids[1:], max_new_tokens=5)[0])


def test_beams_that_cross_a_repack_score_as_they_would_alone():
    model, ids, spec = tiny_model(), random_ids(50), "adaptive:budget=80,bits=16"
    cache = tieredkv.attach(model, spec)
    options = {"num_beams": 3, "length_penalty": 0, "return_dict_in_generate": True, "output_scores": True}
    out = model.generate(ids, max_new_tokens=40, **options, **cache_argument(model, cache))
    assert 50 < cache.memory.plans[0][0].repack_at < 85
    alone = logits_of(model, out.sequences, tieredkv.attach(model, spec))[0, 49:-1].log_softmax(-1)
    assert alone.gather(1, out.sequences[0, 50:, None]).sum().item() == pytest.approx(
        out.sequences_scores.item(), abs=1e-2
    )


@pytest.mark.parametrize(("length", "recut"), [(3, 1), (12, 1), (12, 3), (32, 1), (34, 4)])
def test_a_short_history_whose_end_is_cut_differently_is_refused_too(model, length, recut, tmp_path):
    ids = random_ids(length + 12)
    after_reading(model, ids[:, :length], "exact").save(tmp_path / "state")
    cache = tieredkv.load(model, tmp_path / "state")
    ids[0, length - recut : length] = ids[0, length - recut : length] % 200 + 1
    with pytest.raises(tieredkv.InputError, match="begin like"):
        generate(model, ids, cache)
    assert cache.tokens_seen == length


@pytest.mark.parametrize(("length", "shared"), [(2, 1), (6, 3), (11, 6), (12, 3)])
def test_new_ids_that_only_open_as_the_history_does_are_read(model, length, shared):
    first, second = random_ids(length), random_ids(20, seed=1)
    second[0, :shared] = first[0, :shared]
    got = generate(model, second, after_reading(model, first, "exact"))
    assert torch.equal(got, model.generate(torch.cat([first, second], 1), max_new_tokens=12)[:, length:])


def test_ids_that_cannot_be_checked_against_embeddings_are_skipped_with_a_warning(model):
    cache = tieredkv.attach(model, "exact")
    with torch.no_grad():
        model(inputs_embeds=model.get_input_embeddings()(random_ids(20)), **cache_argument(model, cache))
    with pytest.warns(UserWarning, match="first 20 ids.*45 columns"):
        generate(model, random_ids(25), cache)


@torch.no_grad()
def after_embeddings(model, ids, span):
    """The ids in `span` are read as embeddings."""
    cache = tieredkv.attach(model, "exact")
    for index, piece in enumerate(ids.tensor_split(span, 1)):
        inputs = {"inputs_embeds": model.get_input_embeddings()(piece)} if index == 1 else {"input_ids": piece}
        if piece.numel():
            model(**inputs, **cache_argument(model, cache))
    return cache


@pytest.mark.parametrize(("read", "span"), [(20, (0, 20)), (20, (5, 20)), (20, (0, 12)), (60, (40, 50))])
def test_ids_that_were_read_as_embeddings_are_not_read_again(model, read, span, tmp_path):
    ids = random_ids(read + 10, rows=2)
    after_embeddings(model, ids[:, :read], span).save(tmp_path / "state")
    cache = tieredkv.load(model, tmp_path / "state")
    assert torch.equal(generate(model, ids, cache), model.generate(ids, max_new_tokens=12))
    assert cache.tokens_seen == read + 10 + 11


@pytest.mark.parametrize(("span", "length"), [((0, 20), 20), ((0, 12), 30), ((5, 20), 30)])
def test_new_ids_after_embeddings_are_read_in_full(model, span, length):
    first, second = random_ids(20), random_ids(length, seed=1)
    got = generate(model, second, after_embeddings(model, first, span))
    assert torch.equal(got, model.generate(torch.cat([first, second], 1), max_new_tokens=12)[:, 20:])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_second_generate_takes_embeddings(model, options):
    ids, cache, embed = random_ids(20), tieredkv.attach(model, "exact"), model.get_input_embeddings()
    ids = torch.cat([ids, generate(model, None, cache, inputs_embeds=embed(ids)), random_ids(5, seed=1)], 1)
    with pytest.raises(tieredkv.InputError, match="31 columns that the cache has read and more"):
        generate(model, None, cache, inputs_embeds=embed(ids[:, -6:]))
    got = generate(model, None, cache, inputs_embeds=embed(ids), **options)
    assert torch.equal(got, model.generate(inputs_embeds=embed(ids), max_new_tokens=12, **options))
    assert cache.tokens_seen == 37 + 11
