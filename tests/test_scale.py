"""The arithmetic of benchmarks/scale.py."""

import pytest
import scale
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config, Qwen3NextConfig

import tieredkv

TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 50}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}


def test_the_default_models_have_their_published_sizes(capsys):
    scale.main([])
    printed = capsys.readouterr().out
    assert "| 8B | 32 | 32 | 8 | 15 | 128 |" in printed and "| 70B | 80 | 64 | 8 | 131 | 320 |" in printed


@torch.no_grad()
def test_bytes_are_those_that_a_running_model_holds():
    config, spec, ids = LlamaConfig(**TINY), "adaptive:budget=96,heads=uniform", torch.zeros(1, 300, dtype=torch.long)
    counted, model = scale.Model("tiny", config), AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layers = model(ids).past_key_values.layers
    assert counted.state("paged, 16 bits", 300) == sum(each.keys.nbytes + each.values.nbytes for each in layers)
    assert counted.parameters[2] == sum(each.numel() for each in model.model.parameters()) - 50 * 64
    cache = tieredkv.attach(model, spec)
    cache.memory.use_kernels = False
    model(ids, past_key_values=cache)
    assert 0.99 * counted.state(spec, 300) < cache.memory.nbytes <= counted.state(spec, 300)


def test_ranks_share_heads_until_each_has_one_and_sliding_layers_stop_at_their_window():
    config = Qwen2Config(**TINY, use_sliding_window=True, sliding_window=100, max_window_layers=1)
    model, head = scale.Model("tiny", config), (1000 + 100) * 2 * 16
    assert [model.state("paged, FP8", 1000, gpus) for gpus in (1, 2, 4)] == [2 * head, head, head]


def test_another_model_is_printed_or_refused_by_name(tmp_path, capsys):
    LlamaConfig(**TINY).save_pretrained(tmp_path / "tiny")
    Qwen3NextConfig().save_pretrained(tmp_path / "hybrid")
    tiny = ["--config", str(tmp_path / "tiny" / "config.json")]
    scale.main([*tiny, "--gpus", "2", "--memories", "sink:4,60"])
    assert "| 2 | 1,000,000 |" in capsys.readouterr().out
    refused = {
        "linear_attention": ["--config", str(tmp_path / "hybrid")],
        "3 GPUs cannot share": [*tiny, "--gpus", "3"],
        "no fixed size": [*tiny, "--memories", "exact"],
    }
    for reason, arguments in refused.items():
        with pytest.raises(SystemExit, match=reason):
            scale.main(arguments)
