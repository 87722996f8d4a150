import findings
import in_the_loop
import numpy as np
import pytest
import train_small
from noise import FAILS, HOLDS, verdict
from plan import BEST, KMEANS_128, REINDEXED, STOCK

from tests.models import tiny_model


def test_it_tunes_each_memory_and_a_control_and_repeats_nothing(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(findings, "STREAM_LENGTH", 256)
    text = text_file.read_text(encoding="utf-8")
    tokenizer = train_small.train_tokenizer(text)
    tokenizer.save_pretrained(tmp_path)
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=96, num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "held_out.txt").write_text(text[-3000:], encoding="utf-8")
    command = [
        *map(str, (tmp_path, text_file, tmp_path / "out")),
        "--steps=1",
        "--batch=1",
        "--seeds=2",
        "--passages=2",
    ]
    in_the_loop.main(command)
    first = capsys.readouterr().out
    assert first.count("**") == 2 * 4 and len(list((tmp_path / "out").glob("*/tieredkv.json"))) == 4
    monkeypatch.delattr(findings, "measure")
    in_the_loop.main(command)
    assert capsys.readouterr().out == first


@pytest.mark.parametrize(("tuned", "expected"), [((2.0, 1.9, 1.9), HOLDS), ((2.5, 2.6, 2.5), FAILS)])
def test_verdicts_follow_the_figures(tuned, expected):
    memories = (KMEANS_128, REINDEXED, BEST)
    losses = {(weights, STOCK): 2.0 for weights in ("frozen", "exact")}
    losses |= {(w, memory): x for w in ("frozen", "exact") for memory, x in zip(memories, (3, 4, 2.5), strict=True)}
    losses |= {(memory, memory): x for memory, x in zip(memories, tuned, strict=True)}
    figures = {" ".join(key): {"losses": np.full(3, x), "floors": np.full(3, 1 / x)} for key, x in losses.items()}
    claims = in_the_loop.claims({"validation": figures, "stream": figures})
    assert [verdict(checks) for checks in claims.values()] == 4 * [expected]
