"""`make test-quantised` installs the libraries that these need."""

import pytest
import torch
import transformers

import tieredkv
from tests.models import divergence, logits_of, random_ids
from tests.stream.vocabularies import save_model, tokenizer_of
from tieredkv.cli.loading import load_model


def config_of(kind):
    if kind == "torchao":
        weights = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
        return transformers.TorchAoConfig(weights)
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(**{f"load_in_{kind}": True})


@pytest.mark.parametrize("kind", ["4bit", "8bit", "torchao"])
def test_a_quantised_model_is_exact_folds_and_resumes(kind, tmp_path):
    config, plain, ids = config_of(kind), save_model(tmp_path / "plain", intermediate_size=128), random_ids(300)
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    for each in (model, tokenizer_of()):
        each.save_pretrained(tmp_path / "quantised")
    stock = logits_of(model, ids[:, :60])
    rounding = divergence(logits_of(load_model(str(plain))[0], ids[:, :60]), stock)

    cache = tieredkv.attach(model, "adaptive:budget=128")
    assert divergence(stock, logits_of(model, ids[:, :60], cache)) < rounding / 5
    logits_of(model, ids, cache)
    assert cache.counts["merges"]
    cache.save(tmp_path / "state")
    again, _ = load_model(str(tmp_path / "quantised"), "auto")
    resumed = logits_of(again, ids[:, :3], tieredkv.load(again, tmp_path / "state"), 1)
    torch.testing.assert_close(resumed, logits_of(model, ids[:, :3], cache, 1), atol=1e-4, rtol=0)
