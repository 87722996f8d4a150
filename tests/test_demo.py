import re

import demo

from tests.evaluate.folders import TRAINED, save_model_and_text


def test_the_demo_shows_a_memory_that_does_not_grow(tmp_path, capsys):
    model, _ = save_model_and_text(tmp_path)
    demo.main(model, trained_lengths=3)
    out = capsys.readouterr().out
    rows = re.findall(r"^ *([\d,]+)" + r" +([\d.]+) .iB +[\d.]+" * 3 + "$", out, re.MULTILINE)
    tokens, full, memory, _ = zip(*rows, strict=True)
    assert tokens == tuple(f"{n * TRAINED:,}" for n in (1, 2, 3))
    assert len(set(full)) == 3 and len(set(memory)) == 1
    assert "nan" not in out.partition(demo.PROMPT.strip())[0]
    assert int(re.search(r"has seen ([\d,]+)", out)[1].replace(",", "")) > 3 * TRAINED + 60
