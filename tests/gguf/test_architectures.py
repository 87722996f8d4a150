"""Each architecture, against stock llama.cpp and against the transformers model that it was converted from."""

import pytest
import torch

from tests.gguf import files
from tests.gguf.runs import divergence, logits_of, random_ids, step
from tieredkv import UnsupportedError
from tieredkv.runtimes.gguf import loading, probe, survey
from tieredkv.runtimes.gguf.stock import Stock
from tieredkv.runtimes.loading import load_runtime
from tieredkv.runtimes.norms import digest_of_norms
from tieredkv.runtimes.transformers import cache_argument

SPEC = "adaptive:budget=96,bits=16,heads=uniform"


@pytest.mark.parametrize("name", files.ROTARY)
def test_it_is_stock_llama_cpp_while_the_text_fits_and_transformers_with_the_memory_after(opened, tiny, name):
    runtime, ids = opened(name), random_ids(400)
    stock = torch.from_numpy(runtime.stock(400).predict(ids, range(400)))
    exact = logits_of(runtime, runtime.new_cache("exact"), ids, [150, 1, 1, 248])
    assert (exact - stock).abs().mean() < 0.01 * stock.std()

    source = load_runtime(str(tiny(name).folder), dtype="float32")
    ours, theirs = runtime.new_cache(SPEC), source.new_cache(SPEC)
    for mine, its in zip(ours.architecture.shapes, theirs.architecture.shapes, strict=True):
        assert (mine.heads, mine.group, mine.width, mine.window) == (its.heads, its.group, its.width, its.window)
        torch.testing.assert_close(mine.rotary.frequencies, its.rotary.frequencies, rtol=1e-4, atol=0)
    assert runtime.norms == source.norms != digest_of_norms([])
    assert runtime.trained_length == files.TRAINED

    # A window makes no choices, so the two runtimes stay close.
    window, theirs = runtime.new_cache("sink:4,60"), source.new_cache("sink:4,60")
    expected = source.model(torch.tensor([ids]), **cache_argument(source.model, theirs)).logits[0]
    assert divergence(expected, logits_of(runtime, window, ids, 64)) < 1e-3 < divergence(expected, exact) / 10


@pytest.mark.parametrize("name", ["gemma4", "qwen3-moe"])
def test_an_architecture_that_only_llama_cpp_runs_for_us_passes_the_check_when_quantised(tiny, opened, name):
    runtime, ids = opened(name), random_ids(200)
    stock = torch.from_numpy(Stock(runtime.model, 200, 1).predict(ids, range(200)))
    assert (logits_of(runtime, runtime.new_cache("exact"), ids, 70) - stock).abs().mean() < 0.02 * stock.std()
    assert step(runtime, [(runtime.new_cache("adaptive:budget=128"), random_ids(600))]).isfinite().all()
    quantised = load_runtime(str(files.quantised(tiny(name).path, "Q4_0")))
    assert loading.error_of(quantised, quantised._survey.trial) < loading.MOST_ERROR / 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gpt2", "gpt2 is not supported: with the memory it differs from stock llama.cpp"),
        ("bloom", "bloom is not supported: it has ALiBi"),
        ("mamba", "mamba is not supported: it is recurrent"),
        ("bert", "bert is not supported: it is an encoder"),
    ],
)
def test_what_the_memory_cannot_serve_is_refused_by_name(tiny, name, reason):
    with pytest.raises(UnsupportedError, match=reason):
        load_runtime(str(tiny(name).path))


@pytest.mark.parametrize("fault", [{"neighbours": 0}, {"scale": 0.1}, {"frequencies": (1.0,) * 16}])
def test_the_check_notices_a_layer_that_is_misread(tiny, tmp_path, monkeypatch, fault):
    path, surveyed = tmp_path / "copy.gguf", survey.surveyed
    path.write_bytes(files.quantised(tiny("llama").path, "Q8_0").read_bytes())

    def misread(*arguments):
        found = surveyed(*arguments)
        return survey.Survey(
            **vars(found) | {"layers": (probe.Layer(**vars(found.layers[0]) | fault), found.layers[1])}
        )

    monkeypatch.setattr(loading, "surveyed", misread)
    with pytest.raises(UnsupportedError, match="differs from stock"):
        load_runtime(str(path))
    monkeypatch.undo()
    assert load_runtime(str(path)).new_cache("exact")  # a refusal is not remembered
