"""Real weights, which are downloaded on first use."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tieredkv
from tests.models import divergence, logits_of
from tieredkv.runtimes.transformers import cache_argument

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


def test_gpt2_weights_are_exact_and_then_closer_to_the_full_cache_than_a_window():
    model, ids = pretrained("distilbert/distilgpt2", 640)
    full = logits_of(model, ids)
    adaptive, window = (logits_of(model, ids, tieredkv.attach(model, spec)) for spec in ("budget=128", "sink:4,124"))
    torch.testing.assert_close(adaptive[:, :96], full[:, :96], atol=1e-3, rtol=0)
    assert 0 < divergence(full, adaptive) < 0.25 * divergence(full, window)


def test_adaptive_is_closer_to_the_full_cache_than_a_window():
    model, ids = pretrained(PYTHIA, 1024)
    full = logits_of(model, ids)
    adaptive, window = (logits_of(model, ids, tieredkv.attach(model, spec)) for spec in ("budget=256", "sink:4,252"))
    assert 0 < divergence(full, adaptive) < 0.25 * divergence(full, window)


def test_sampling_does_not_collapse_into_repetition():
    """So small a model falls into loops with any cache, so the two are compared on one stream: by how much chance they
    give to tokens that are not among the last 64. The prompt is four times the budget.
    """
    model, prompt = pretrained(PYTHIA, 512)
    cache = tieredkv.attach(model, "adaptive:budget=128")
    options = {"do_sample": True, "top_k": 0, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(0)
    out = model.generate(prompt, min_new_tokens=2000, max_new_tokens=2000, **options, **cache_argument(model, cache))
    read = out.sequences[:, :-1]
    # The full cache starts again where it would pass its trained length.
    full = [
        logits_of(model, read[:, :2048], logits_to_keep=1537),
        logits_of(model, read[:, -2048:], logits_to_keep=463),
    ]

    def chance_of_new(logits):
        return logits.softmax(-1).scatter_(1, read[0].unfold(0, 64, 1)[-2000:], 0).sum()

    assert cache.counts["merges"]
    assert chance_of_new(torch.cat(out.logits)) > 0.9 * chance_of_new(torch.cat(full, 1)[0])


def test_a_shipped_scorer_quotes_ordinary_text_better_than_novelty_does():
    model, text = pretrained(SMOLLM, 1500)
    starts = range(100, 1100, 125)
    ids = torch.cat([text, *(text[:, start : start + 24] for start in starts)], 1)

    def missed(spec):
        cache = tieredkv.attach(model.bfloat16(), spec)
        guessed = logits_of(model, ids[:, :-1], cache, logits_to_keep=24 * len(starts)).argmax(-1)
        return int((guessed != ids[:, 1500:]).view(-1, 24)[:, 8:].sum())

    assert missed("adaptive:budget=128") < 0.5 * missed("adaptive:budget=128,heads=retrieval")


def test_calibrated_heads_copy_a_passage_from_far_beyond_the_budget():
    model, text = pretrained(PYTHIA, 900)
    passage = torch.randint(1000, 20_000, (1, 40), generator=torch.Generator().manual_seed(1))
    ids = torch.cat([text[:, :50], passage, text[:, 50:], passage], 1)

    def copied(spec):
        logits = logits_of(model, ids, spec and tieredkv.attach(model, spec))
        return (logits[0, -40:-1].argmax(-1) == passage[0, 1:]).sum()

    calibrated = copied("adaptive:budget=128")
    assert calibrated >= 0.5 * copied(None) > 10
    assert calibrated > 3 * copied("adaptive:budget=128,heads=uniform")
