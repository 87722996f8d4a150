"""The trained length, from the config or by hand, and pinned tokens past a model's own window."""

from dataclasses import replace

import pytest
import torch

import tieredkv
from tests.hf.test_families import rope
from tests.layers import stored
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.evaluate.inspection import inspect
from tieredkv.memory import files
from tieredkv.runtimes.transformers import TieredCache, trained_length
from tieredkv.runtimes.transformers.families import describe

ROOMY = "evict:budget=600"


def scaled(kind="yarn", stated=128, **more):
    return tiny_model(max_position_embeddings=stated, **rope(kind, factor=4.0, **more))


def differences(model, ids, cache):
    return (logits_of(model, ids, cache) - logits_of(model, ids)).abs().amax((0, 2))


@pytest.mark.parametrize("spec", [ROOMY, "adaptive:budget=800,heads=uniform"])
@pytest.mark.parametrize("stated", [128, 160, 512])
def test_yarn_is_exact_up_to_the_scaled_length(spec, stated):
    model = scaled(stated=stated, original_max_position_embeddings=128)
    gaps = differences(model, random_ids(540), tieredkv.attach(model, spec))
    assert trained_length(model) == 512 and gaps[:512].max() < 2e-3 < 0.1 < gaps[512:].max()


def test_a_factor_does_not_stretch_a_length_that_is_scaled_already():
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    assert [trained_length(scaled("llama3", stated, **llama3)) for stated in (64, 128)] == [256, 128]


@pytest.mark.parametrize("length", [64, 384])
def test_a_length_by_hand_moves_the_age_cap_and_a_state_keeps_it(length, tmp_path):
    model, ids = scaled("linear"), random_ids(420)
    model.config.trained_length = length
    cache = tieredkv.attach(model, ROOMY)
    gaps = differences(model, ids, cache)
    assert gaps[:length].max() < 2e-3 < 0.1 < gaps[length:].max()

    cache.save(tmp_path / "state")
    fresh = scaled("linear")
    assert torch.equal(logits_of(fresh, ids, tieredkv.load(fresh, tmp_path / "state")), logits_of(model, ids, cache))
    fresh.config.trained_length = 200
    with pytest.raises(tieredkv.StateError, match=f"trained length of {length}, not 200"):
        tieredkv.load(fresh, tmp_path / "state")


@pytest.mark.parametrize("length", [1, -5, 1 << 40, 300.0, "300"])
def test_a_bad_length_is_named(length):
    model = tiny_model()
    model.config.trained_length = length
    with pytest.raises(tieredkv.InputError, match="trained length is a whole number"):
        tieredkv.attach(model, "exact")


SHORT, LONG = [1.0 + pair / 50 for pair in range(6)], [1.0 + pair for pair in range(6)]


def phi4(short=SHORT):
    """As Phi-4-mini, with a short length of 64."""
    factors = rope("longrope", short_factor=short, long_factor=LONG, partial_rotary_factor=0.75)
    return tiny_model("phi3", max_position_embeddings=256, original_max_position_embeddings=64, **factors)


def test_longrope_has_its_long_factors_from_the_first_token(tmp_path):
    model, ids = phi4(), random_ids(200)
    cache = tieredkv.attach(model, ROOMY)
    got = logits_of(model, ids, cache, [30, 33, 1, 1, 135])
    torch.testing.assert_close(got, logits_of(model, ids), atol=2e-4, rtol=0)
    assert (got[:, :60] - logits_of(model, ids[:, :60])).abs().max() > 0.1
    cache.save(tmp_path / "state")
    fresh = phi4()
    assert torch.equal(logits_of(fresh, ids, tieredkv.load(fresh, tmp_path / "state")), logits_of(model, ids, cache))

    written = model.generate(ids[:, :60], max_new_tokens=9, past_key_values=cache.emptied())
    assert torch.equal(written[:, 60:], logits_of(phi4(short=LONG), written)[:, 59:-1].argmax(-1))


def test_a_state_that_began_with_the_short_factors_goes_on_with_them_and_stops(tmp_path):
    model, ids = phi4(), random_ids(65)
    tieredkv.attach(model, "exact").save(tmp_path / "empty")
    header, _ = files.read(tmp_path / "empty")
    weights = describe(model, short_factors=True).weights
    for known_by in (weights, None):  # the oldest states have only a fingerprint
        files.write(tmp_path / "old", replace(header, weights=known_by), [])
        logits_of(model, ids[:, :40], cache := tieredkv.load(model, tmp_path / "old"))
        cache.save(tmp_path / "state")
        got = logits_of(model, ids[:, 40:64], cache := tieredkv.load(model, tmp_path / "state"))
        torch.testing.assert_close(got, logits_of(model, ids[:, :64])[:, 40:], atol=2e-4, rtol=0)
        with pytest.raises(tieredkv.UnsupportedError, match="short factors, so it stops at 64 tokens"):
            logits_of(model, ids[:, 64:], cache)


def test_a_length_by_hand_keeps_the_short_factors_without_end():
    model, ids = phi4(), random_ids(64)
    model.config.trained_length = 64
    cache = tieredkv.attach(model, ROOMY)
    assert differences(model, ids, cache).max() < 2e-4 and logits_of(model, ids, cache).isfinite().all()


def pinned(model, spec, count=10):
    cache = tieredkv.attach(model, spec)
    cache.pin(count)
    return cache


@pytest.mark.parametrize(
    ("spec", "window"),
    [("exact", 40), ("adaptive:budget=96", 40), ("adaptive:budget=96", 160), ("sink:4,60", 160), ("tiered", 160)],
)
def test_pinned_tokens_outlast_the_window_of_a_model_whose_layers_all_slide(spec, window, tmp_path):
    """With one layer, a pinned token reaches the last logits only by being read."""
    model, ids = tiny_model("mistral", sliding_window=window, num_hidden_layers=1), random_ids(500)
    cache, other = pinned(model, spec), pinned(model, spec)
    early = logits_of(model, ids, cache)[:, :16]
    torch.testing.assert_close(early, logits_of(model, ids[:, :16]), atol=1e-4, rtol=0)
    torch.testing.assert_close(logits_of(model, ids[:, :16], cache.emptied()), early, atol=1e-5, rtol=0)
    assert cache.nbytes < 200 * 256
    logits_of(model, ids, other)
    for state in stored(other.memory):
        state["values"][:, 9] += 10
    cache.save(tmp_path / "state")
    loaded = tieredkv.load(model, tmp_path / "state")
    last, changed, resumed = (logits_of(model, ids[:, :8], each) for each in (cache, other, loaded))
    assert (last - changed).abs().max() > 1e-2 and torch.equal(resumed, last)
    assert {head.pinned for head in inspect(tmp_path / "state").heads} == {10}


@pytest.mark.parametrize("spec", ["exact", "evict:budget=96,pins=10"])
def test_the_window_is_then_the_pinned_tokens_and_the_latest(spec):
    model, ids = tiny_model("mistral", sliding_window=40, num_hidden_layers=1), random_ids(300)
    cache = pinned(model, spec) if spec == "exact" else tieredkv.attach(model, spec)
    expected = logits_of(model, torch.cat([ids[:, :10], ids[:, -30:]], 1))[:, -1]
    torch.testing.assert_close(logits_of(model, ids, cache)[:, -1], expected, atol=2e-4, rtol=0)
    with pytest.raises(tieredkv.SpecError, match="sliding window of 40"):
        pinned(model, spec, 40)


def test_a_pinned_row_and_a_sliding_one_read_together_as_they_do_alone():
    model, ids = tiny_model("mistral", sliding_window=40), random_ids(100, rows=2)
    caches = [pinned(model, "exact"), tieredkv.attach(model, "exact")]
    alone = torch.cat([logits_of(model, row[None], cache.fork()) for row, cache in zip(ids, caches, strict=True)])
    torch.testing.assert_close(logits_of(model, ids, TieredCache.joined(caches)), alone, atol=1e-4, rtol=0)
    assert (alone[0] - logits_of(model, ids)[0]).abs().max() > 0.1
