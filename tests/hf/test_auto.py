"""`budget=auto`: what stays exact, what pinning does, and what a short sequence pays."""

import pytest
import torch

import tieredkv
from tests.hf.test_compiled import stepped
from tests.hf.test_hybrids import new_hybrid
from tests.models import logits_of, random_ids, tiny_model
from tieredkv import SpecError
from tieredkv.memory import spec
from tieredkv.runtimes import free_memory
from tieredkv.sizes import readable


@pytest.fixture(scope="module")
def model():
    return tiny_model(max_position_embeddings=16384)


@pytest.fixture
def free(monkeypatch):
    """Sets how much memory is free."""
    return lambda nbytes: monkeypatch.setattr(free_memory, "free_bytes", lambda: nbytes)


def pinned(model, *steps, memory=spec.DEFAULT):
    cache = tieredkv.attach(model, memory)
    for tokens in steps:
        cache.pin(tokens)
    return cache


def assert_exact(model, cache, pins, tokens):
    ids = random_ids(tokens)
    expected = logits_of(model, ids, pinned(model, pins, memory="exact"), 500)
    torch.testing.assert_close(logits_of(model, ids, cache, 700), expected, atol=2e-3, rtol=0)


def test_the_default_is_exact_for_4096_tokens_after_6000_pinned_ones(model):
    cache = tieredkv.attach(model)
    cache.pin(6000)
    assert 6000 + 4096 <= cache.memory.exact_tokens < 6000 + 4096 + 1024
    assert_exact(model, cache, 6000, cache.memory.exact_tokens)
    logits_of(model, random_ids(400), cache)  # once calibrated, it holds a few more exactly than it promised
    assert all(group.layout.quantised for group in cache.memory.rows[0].arenas[0].table.groups)
    assert cache.nbytes <= cache.memory.row_bytes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),  # learned positions
        ("gemma2", {"sliding_window": 100, "head_dim": 16}),
        ("gemma2", {"sliding_window": 700, "head_dim": 16}),
        ("mistral", {"sliding_window": 700}),
    ],
)
@pytest.mark.parametrize("pins", [0, 333])
def test_a_short_model_is_exact_for_its_trained_length(family, options, pins):
    model = tiny_model(family, max_position_embeddings=1000, **options)
    cache = pinned(model, pins)
    if family != "mistral":  # whose layers all slide
        assert cache.memory.exact_tokens == 1000
        assert cache.summary.endswith("as the model's trained length is 1,000")
    assert_exact(model, cache, pins, 1000)


def test_a_hybrid_is_exact_and_its_summary_counts_its_mixers():
    model = new_hybrid("lfm2", max_position_embeddings=800)
    cache = pinned(model, 100)
    assert_exact(model, cache, 100, 800)
    assert f"({readable(cache.memory.row_bytes + cache.architecture.recurrent_bytes)})" in cache.summary


def test_where_all_layers_slide_the_window_is_the_limit():
    model = tiny_model("mistral", sliding_window=700)
    assert pinned(model).summary.endswith("the model's whole sliding window exact")
    assert pinned(model, 100).summary.endswith("the next 600 exact, as the model's sliding window is 700")
    with pytest.raises(SpecError, match="leave no room"):
        pinned(model, 700)


def test_pins_that_make_a_wide_sliding_window_fit_leave_a_state_that_opens(tmp_path):
    model = tiny_model("gemma2", max_position_embeddings=16384, sliding_window=6000, head_dim=16)
    cache = pinned(model, 100, 2000)
    assert cache.memory.exact_tokens >= 2000 + 4096 and cache.memory.budgets == pinned(model, 2000).memory.budgets
    logits_of(model, random_ids(10), cache)
    cache.save(tmp_path / "state")
    assert tieredkv.load(model, tmp_path / "state").summary == cache.summary


@pytest.mark.parametrize("options", ["", ",bits=16", ",heads=uniform", ",heads=retrieval", ",bits=16,heads=uniform"])
@pytest.mark.parametrize("pins", [0, 5, 16, 31, 1713, 12000])
def test_every_option_keeps_4096_tokens_after_any_pins(model, options, pins):
    assert pinned(model, pins, memory=f"adaptive:budget=auto{options}").memory.exact_tokens >= pins + 4096


def test_pins_go_up_to_the_trained_length_and_the_exact_part_shrinks(model):
    cache = pinned(model, 16000)
    assert "16,000 pinned tokens and the next 384 exact, as the model's trained length is 16,384" in cache.summary
    with pytest.raises(SpecError, match="16384 pinned tokens do not fit the trained length"):
        cache.pin(16384)


def test_pinning_in_steps_or_by_the_spec_gives_what_pinning_at_once_does(model):
    at_once, forked, emptied = pinned(model, 900), pinned(model, 50).fork(), pinned(model, 70).emptied()
    forked.pin(900)
    emptied.pin(900)
    for cache in (forked, emptied, pinned(model, 10, 500, 900, 20), pinned(model, memory="adaptive:pins=900")):
        assert (cache.spec, cache.memory.budgets) == (at_once.spec, at_once.memory.budgets)
    assert at_once.memory.policy.budget == pinned(model).memory.policy.budget + 900 - 4


def test_a_budget_that_is_given_is_kept_to(model):
    cache = pinned(model, 500, memory="adaptive:budget=1024")
    assert spec.in_full(cache.memory.policy) == "adaptive:budget=1024,pins=500,bits=auto,heads=calibrated"
    logits_of(model, random_ids(1), cache)
    assert cache.nbytes > 0.9 * cache.memory.row_bytes
    with pytest.raises(SpecError, match="too small for 2000 pinned tokens"):
        pinned(model, 2000, memory="adaptive:budget=1024")


def test_a_model_with_small_keys_takes_a_quarter_of_its_weights():
    sizes = {"vocab_size": 60_000, "num_key_value_heads": 1}
    model = tiny_model(max_position_embeddings=1 << 16, **sizes)
    memory, quarter = tieredkv.attach(model).memory, sum(each.nbytes for each in model.parameters()) / 4
    assert 0.95 * quarter < memory.row_bytes <= quarter and memory.exact_tokens > 20_000
    shorter = tieredkv.attach(tiny_model(max_position_embeddings=8192, **sizes)).memory
    assert shorter.exact_tokens == 8192 and shorter.row_bytes < quarter / 2


def test_little_free_memory_makes_it_smaller_and_the_summary_says_so(model, free):
    free(4 << 20)
    cache = tieredkv.attach(model)
    assert 1024 <= cache.memory.exact_tokens < 2048 and cache.memory.row_bytes <= 1 << 20
    assert cache.summary.endswith("tokens exact, as there was no free memory for more")
    cache.pin(1500)
    assert cache.memory.exact_tokens >= 1500 + 256 and cache.memory.row_bytes <= 1 << 20
    assert cache.spec == pinned(model, 100, 1200, 1500).spec
    with pytest.raises(SpecError, match="6000 pinned tokens need .* and 4 MiB is free"):
        cache.pin(6000)


def test_a_short_sequence_pays_for_its_own_tokens(model, tmp_path):
    cache, sizes = tieredkv.attach(model), set()
    token_bytes = cache.memory.row_bytes / 4096
    for piece in random_ids(4000).split(100, 1):
        logits_of(model, piece, cache)
        cache.save(tmp_path / "state")
        assert cache.nbytes <= min(2 * max(cache.tokens_seen, 200) * token_bytes, cache.memory.row_bytes)
        assert (tmp_path / "state").stat().st_size < cache.nbytes + 10_000
        sizes.add(cache.nbytes)
    assert len(sizes) <= 6


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_growing_changes_no_result_even_past_the_repack(family):
    options = {"sliding_window": 800, "head_dim": 16} if family == "gemma2" else {}
    model, ids = tiny_model(family, max_position_embeddings=1500, **options), random_ids(1800)
    growing = tieredkv.attach(model)
    pieces = [259, 1, 1, 1, 253, 1, 1, 1282, 1]  # the longest outgrows two sizes and repacks
    expected = logits_of(model, ids, tieredkv.attach(model, growing.spec), pieces)
    torch.testing.assert_close(logits_of(model, ids, growing, pieces), expected, atol=1e-4, rtol=0)


def test_padded_rows_grow_each_by_its_own_tokens(model):
    ids, cache = random_ids(600, rows=2), tieredkv.attach(model)
    mask = torch.ones_like(ids)
    mask[1, :500] = 0
    got = logits_of(model, ids, cache, attention_mask=mask)
    torch.testing.assert_close(got[1:, 500:], logits_of(model, ids[1:, 500:]), atol=1e-3, rtol=0)
    assert cache.memory.rows[0].nbytes > 3 * cache.memory.rows[1].nbytes


def test_a_compiled_step_goes_on_while_the_row_grows(graphs):
    model, ids = tiny_model(), random_ids(270)
    cache = tieredkv.attach(model)
    logits_of(model, ids[:, :250], cache)
    small, got = cache.nbytes, stepped(tieredkv.CompiledStep(model), ids[:, 250:], cache)
    torch.testing.assert_close(got, logits_of(model, ids)[:, 250:], atol=1e-3, rtol=0)
    assert cache.nbytes > small and len(graphs) == 1


@pytest.mark.parametrize("tokens", [0, 10, 300, 301, 3000, 4800])
def test_a_state_goes_on_with_its_number_on_any_machine(model, free, tmp_path, tokens):
    cache = pinned(model, 44)
    if tokens:
        logits_of(model, random_ids(tokens), cache, 1000)
    cache.save(tmp_path / "state")
    free(1 << 10)
    loaded, more = tieredkv.load(model, tmp_path / "state"), random_ids(300, seed=1)
    if not tokens:
        for each in (cache, loaded):
            each.pin(200)
    assert (loaded.summary, loaded.nbytes) == (cache.summary, cache.nbytes) and "auto" not in loaded.spec
    assert torch.equal(logits_of(model, more, loaded), logits_of(model, more, cache))


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/outer/inner", {"outer/memory.max": 900, "outer/memory.current": 700, "outer/inner/memory.max": "max"}),
        ("4:memory:/not/mounted", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 700}),
    ],
)
def test_the_free_memory_is_within_a_cgroups_limit(monkeypatch, tmp_path, own, files):
    for name, content in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
        path.with_name("memory.stat").write_text("anon 600\ninactive_file 100\ntotal_inactive_file 100\n")
    (tmp_path / "own").write_text(f"7:cpu:/\n{own}\n")
    monkeypatch.setattr(free_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    assert free_memory.free_bytes() == 300
