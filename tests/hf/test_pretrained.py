"""Real weights, which are downloaded on first use."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tieredkv
from tests.models import divergence, logits_of
from tieredkv.hf import cache_argument

PYTHIA, SMOLLM = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"


def pretrained(name, length):
    ids = AutoTokenizer.from_pretrained(name)(topics["types"][: 8 * length], return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids[:, :length]


PIECES = [1, 7, 33, 1, 64, 84]


def test_llama_weights_in_uneven_pieces_equal_the_stock_model():
    model, ids = pretrained(SMOLLM, 190)
    got = logits_of(model, ids, tieredkv.attach(model, "adaptive:budget=256"), PIECES)
    torch.testing.assert_close(got, logits_of(model, ids), atol=1e-3, rtol=0)


def test_gpt_neox_weights_in_uneven_pieces_equal_the_stock_model():
    """Pythia's scores are so large that float32 rounding alone moves its logits by 0.02, so 1e-3 needs float64."""
    model, ids = pretrained(PYTHIA, 190)
    stock = logits_of(model, ids)
    got = logits_of(model, ids, tieredkv.attach(model, "adaptive:budget=256"), PIECES)
    precise = logits_of(model.double(), ids)
    assert (got - precise).abs().max() < 2 * (stock - precise).abs().max()
    got = logits_of(model, ids, tieredkv.attach(model, "adaptive:budget=256"), PIECES)
    torch.testing.assert_close(got, precise, atol=1e-3, rtol=0)


def test_adaptive_is_closer_to_the_full_cache_than_a_window():
    model, ids = pretrained(PYTHIA, 1024)
    full = logits_of(model, ids)
    adaptive, window = (logits_of(model, ids, tieredkv.attach(model, spec)) for spec in ("budget=256", "sink:4,252"))
    assert 0 < divergence(full, adaptive) < 0.7 * divergence(full, window)


def test_sampling_does_not_collapse_into_repetition():
    """The prompt is four times the budget, and all of it stays within the trained length of the full cache."""
    model, ids = pretrained(SMOLLM, 512)

    def distinct_share(**cache):
        torch.manual_seed(0)
        out = model.generate(ids, do_sample=True, top_k=0, min_new_tokens=2000, max_new_tokens=2000, **cache)
        return sum(len(window.unique()) for window in out[0, 512:].split(250)) / 2000

    cache = tieredkv.attach(model, "adaptive:budget=128")
    assert distinct_share(**cache_argument(model, cache)) > 0.9 * distinct_share()
    assert cache.counts["merges"]
