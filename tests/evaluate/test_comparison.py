import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tieredkv
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.evaluate.comparison import DECODED, compare
from tieredkv.evaluate.report import summarise
from tieredkv.session.turn import CHUNK

WINDOW, MEMORY = "sink:4,60", "adaptive:budget=160"


def test_figures_equal_those_from_whole_logits():
    model, ids = tiny_model(), random_ids(600)
    full = logits_of(model, ids)[0, 300:-1]
    window = logits_of(model, ids, tieredkv.attach(model, WINDOW))[0, 300:-1]
    assert divergence(full, window) > 0.01

    summary = summarise(compare(model, ids[0], [WINDOW]))

    (figures,) = summary["memories"]
    assert summary["scored_tokens"] == len(full)
    assert summary["full"]["cross_entropy"] == pytest.approx(F.cross_entropy(full, ids[0, 301:]).item(), rel=1e-4)
    assert figures["cross_entropy"] == pytest.approx(F.cross_entropy(window, ids[0, 301:]).item(), rel=1e-4)
    assert figures["kl"] == pytest.approx(divergence(full, window), rel=1e-3)
    agreement = (full.argmax(-1) == window.argmax(-1)).float().mean().item()
    assert figures["top1_agreement"] == pytest.approx(agreement, abs=0.004)
    assert summary["notes"] == []


def test_the_full_cache_grows_and_a_memory_does_not():
    full, memory = compare(tiny_model(), random_ids(700)[0], [MEMORY]).traces
    bytes_a_token = 2 * 2 * 2 * 16 * 4  # keys and values, layers, KV heads, head size, float32
    assert full.sizes == {tokens: tokens * bytes_a_token for tokens in full.sizes}
    assert set(memory.sizes.values()) == {memory.reader.cache.nbytes}
    assert memory.reader.counts["merges"] > 0


def test_logits_come_a_chunk_at_a_time_and_every_token_is_timed_once():
    model, widths, progress = tiny_model(), [], []
    model.register_forward_hook(lambda _, __, output: widths.append(output.logits.shape[1]))
    comparison = compare(model, random_ids(900)[0], [WINDOW], on_progress=lambda done, _: progress.append(done))
    assert max(widths) == CHUNK
    assert progress == sorted(progress) and progress[-1] == 900
    for trace in comparison.traces:
        assert (trace.reading.tokens, trace.decoding.tokens) == (900 - DECODED, DECODED)


@pytest.mark.parametrize(("length", "has_reference"), [(300, True), (301, False), (700, False)])
def test_past_the_trained_length_there_is_only_cross_entropy(length, has_reference):
    comparison = compare(tiny_model(max_position_embeddings=300), random_ids(length)[0], [WINDOW])
    summary = summarise(comparison)
    (figures,) = summary["memories"]
    assert figures["cross_entropy"] > 0
    assert (figures["kl"] is not None) == (figures["top1_agreement"] is not None) == has_reference
    assert any("no reference" in note for note in summary["notes"]) != has_reference
    assert np.isfinite(comparison.memories[0].kl[:300]).all() and np.isnan(comparison.memories[0].kl[300:]).all()


def test_without_the_full_cache():
    summary = summarise(compare(tiny_model(), random_ids(200)[0], [WINDOW], with_full=False))
    assert summary["full"] is None and summary["memories"][0]["kl"] is None


@pytest.mark.parametrize("spec", ["adaptive:budget=160", "evict:budget=160", "sink:4,156"])
@pytest.mark.parametrize(("length", "folded"), [(4, False), (60, False), (800, True)])
def test_a_note_says_when_nothing_was_folded(spec, length, folded):
    summary = summarise(compare(tiny_model(), random_ids(length)[0], [spec]))
    assert (summary["memories"][0]["kl"] > 1e-4) == folded
    assert any("folded nothing" in note for note in summary["notes"]) != folded


@pytest.mark.parametrize("length", [0, 3])
def test_too_short_a_text_is_refused(length):
    with pytest.raises(tieredkv.InputError, match="too short"):
        compare(tiny_model(), random_ids(length)[0], [WINDOW])


def test_a_model_with_learned_positions_stops_with_a_message():
    with pytest.raises(tieredkv.TieredKVError):
        compare(tiny_model("gpt2", max_position_embeddings=300), random_ids(400)[0], [MEMORY])


def test_output_that_is_not_finite_is_named():
    model = tiny_model()
    model.lm_head.weight.data[5] = torch.nan
    summary = summarise(compare(model, random_ids(100)[0], [WINDOW]))
    assert summary["memories"][0]["cross_entropy"] is None
    assert any("not finite" in note for note in summary["notes"])
