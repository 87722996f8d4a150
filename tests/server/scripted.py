"""The command, with a model that first gives the answers in a file: `python scripted.py FILE serve ...`."""

import json
import sys
from pathlib import Path

import torch

from tieredkv.cli import main
from tieredkv.session.model import ChatModel

script, usual, tokens = Path(sys.argv.pop(1)), ChatModel.reply, []


def reply(self, *arguments):
    torch.manual_seed(0)  # for the answers that are not in the file
    scripted = usual(self, *arguments)
    unscripted = scripted.advance

    def advance(logits):
        if script.exists():
            tokens[:] = self.runtime.tokenizer.encode("".join(json.loads(script.read_text())), add_special_tokens=False)
            script.unlink()
        if tokens:
            logits[tokens.pop(0)] = 1e4
        return unscripted(logits)

    scripted.advance = advance
    return scripted


ChatModel.reply = reply
main()
