import math

import pytest
import torch
import train_small
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(train_small, "BATCH", 2)


def test_it_saves_an_ordinary_model_that_has_learnt(text_file, tmp_path, capsys):
    train_small.main([str(text_file), str(tmp_path), "--steps", "12"])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    held_out = (tmp_path / "held_out.txt").read_text(encoding="utf-8")
    ids = tokenizer(held_out).input_ids
    loss = train_small.validation_loss(model, torch.tensor(ids))

    assert held_out == text_file.read_text(encoding="utf-8")[54_000:]
    assert tokenizer.decode(ids) == held_out
    assert model.config.max_position_embeddings == 256
    assert loss < math.log(len(tokenizer)) - 0.3
    assert f"validation loss: {loss:.4f}" in capsys.readouterr().out


def test_the_model_depends_on_the_seed_and_not_on_the_held_out_text(text_file, tmp_path):
    def trained(path, seed):
        folder = tmp_path / f"{path.stem}{seed}"
        train_small.main([str(path), str(folder), "--steps", "2", "--seed", str(seed)])
        return [(folder / name).read_bytes() for name in ("model.safetensors", "tokenizer.json")]

    text, other = text_file.read_text(encoding="utf-8"), tmp_path / "other.txt"
    other.write_text(text[:54_000] + text[54_000:][::-1], encoding="utf-8")
    assert trained(text_file, 0) == trained(other, 0) != trained(text_file, 1)


@pytest.mark.parametrize(("content", "cause"), [("a few words", "too short"), (None, "No such file")])
def test_an_unusable_text_is_refused(content, cause, tmp_path, capsys):
    if content:
        (tmp_path / "text").write_text(content)
    with pytest.raises(SystemExit):
        train_small.main([str(tmp_path / "text"), str(tmp_path / "model")])
    assert cause in capsys.readouterr().err
