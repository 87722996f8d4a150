"""The command, with a model that first gives the answers in a file: `python scripted.py FILE serve ...`."""

import json
import sys
from pathlib import Path

from tieredkv.cli import main
from tieredkv.runtimes.transformers.runtime import TransformersRuntime

script, usual, tokens = Path(sys.argv.pop(1)), TransformersRuntime.step, []


def step(self, rows, logits=True):
    scores = usual(self, rows, logits)
    if logits and script.exists():
        tokens[:] = self.tokenizer.encode("".join(json.loads(script.read_text())), add_special_tokens=False)
        script.unlink()
    if logits and tokens:
        scores[:, tokens.pop(0)] = 1e4
    return scores


TransformersRuntime.step = step
main()
