"""Ours through the released API alone, so that against.py can run any commit's source."""

import time
from pathlib import Path

import torch
from speed_contender import BURST, PIECE, Contender
from transformers import AutoModelForCausalLM

import tieredkv


class Released(Contender):
    def __init__(self, setup):
        torch.set_num_threads(setup.threads)
        self.setup, self.ids = setup, torch.tensor([setup.ids])
        self.model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)

    def warm_up(self):
        self.restart()
        self.prefill(2 * PIECE)
        self.decode(BURST, float("inf"))
        return {"source": Path(tieredkv.__file__).parents[1]}

    def restart(self):
        self.cache, self.seen = tieredkv.attach(self.model, self.setup.memory), 0

    @torch.no_grad()
    def _run(self, tokens):
        ids, self.seen = self.ids[:, self.seen : self.seen + tokens], self.seen + tokens
        started = time.perf_counter()
        self.model(ids, past_key_values=self.cache, logits_to_keep=1)
        return time.perf_counter() - started

    def prefill(self, stop):
        return sum(self._run(min(PIECE, stop - start)) for start in range(self.seen, stop, PIECE))

    def step(self):
        return self._run(1)

    def start_decoding(self, position):
        """It goes on from where prefill ended."""

    def end_turn(self, tokens):
        """A memory does not grow."""
