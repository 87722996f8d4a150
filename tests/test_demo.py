import random
import re

import demo
import flat_memory

from tests.evaluate.folders import TRAINED, save_model_and_text
from tests.stream.vocabularies import TEMPLATE, save_model
from tieredkv.stream.answer import Answer


def test_the_example_shows_a_memory_that_does_not_grow(tmp_path, capsys):
    model, _ = save_model_and_text(tmp_path)
    flat_memory.main(model, trained_lengths=3)
    out = capsys.readouterr().out
    rows = re.findall(r"^ *([\d,]+)" + r" +([\d.]+) .iB +[\d.]+" * 3 + "$", out, re.MULTILINE)
    tokens, full, memory, _ = zip(*rows, strict=True)
    assert tokens == tuple(f"{n * TRAINED:,}" for n in (1, 2, 3))
    assert len(set(full)) == 3 and len(set(memory)) == 1
    assert "nan" not in out.partition(flat_memory.PROMPT.strip())[0]
    assert int(re.search(r"has seen ([\d,]+)", out)[1].replace(",", "")) > 3 * TRAINED + 60


def test_the_demo_names_the_line_that_it_hid(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "random", random.Random(0))
    monkeypatch.setattr(Answer, "cited", property(lambda answer: answer.passages))  # a random model quotes nothing
    demo.main(str(save_model(tmp_path, TEMPLATE)), tokens=30_000)
    out = capsys.readouterr().out
    name, line = re.search(r"Hidden in (.+), line (\d+):", out).groups()
    first, last = re.search(rf"Sources: {re.escape(name)}, lines? (\d+)-?(\d*)", out).groups()
    assert int(first) <= int(line) <= int(last or first)
    assert re.search(r"one file of [\d.]+ .iB", out)
