"""Ours inside llama.cpp, as a contender. It does not import transformers, which would count in its peak memory."""

import time
import zlib

import torch
from speed_contender import BURST, PIECE, Contender

from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.loading import load_runtime
from tieredkv.session.turn import CHUNK
from tieredkv.stream import Stream


class InLlama(Contender):
    """Reads the same ids as the others, in a Stream's steps, and decodes through `Stream.generate`."""

    def __init__(self, setup):
        torch.set_num_threads(setup.threads)
        self.setup, self.runtime = setup, load_runtime(str(setup.gguf[0]))
        self.cache = self.stream = None

    def path(self, position):
        return self.setup.folder / f"gguf-{zlib.crc32(self.setup.memory.encode())}-{position}.safetensors"

    def warm_up(self):
        self.start_reading(0, PIECE)
        self.read(0, PIECE)
        return {"weight_bytes": api.llama_model_size(self.runtime.model.handle), "memory": self.cache.spec}

    def start_reading(self, start, stop):
        self.cache = self.runtime.load_cache(self.path(start)) if start else self.runtime.new_cache(self.setup.memory)

    def read(self, start, stop):
        started = time.perf_counter()
        for at in range(start, stop, CHUNK):
            self.runtime.step([(self.cache, self.setup.ids[at : min(at + CHUNK, stop)])], at + CHUNK >= stop)
        return time.perf_counter() - started

    def stop_at(self, position):
        """Save the memory and decode a block from it -> the peak so far. The reading can then go on."""
        self.cache.save(self.path(position))
        self.start_decoding(position)
        self.step(BURST)
        self.stream = None
        return self.peak_bytes()

    def start_decoding(self, position):
        self.stream = Stream.load(self.runtime, None, self.path(position))
        read = self.stream.tokens
        self.stream.feed(self.runtime.vocabulary.decode(self.setup.ids[position : position + 2]))
        self.step(2)
        return {"state_bytes": self.stream.cache.nbytes, "read": read}

    def step(self, tokens=1):
        started = time.perf_counter()
        "".join(self.stream.generate(tokens, eos_token_id=None))
        return time.perf_counter() - started

    def decode(self, tokens, seconds):
        """A stream yields characters and not tokens, so only the whole block has a time."""
        return [self.step(tokens) / tokens] * tokens

    def end_turn(self, tokens):
        """A memory cannot take tokens back, and does not grow."""
