"""Stock llama.cpp as a contender, through the low-level bindings of the build that the GGUF runtime uses."""

import ctypes
import math
import os
import time
import weakref
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from speed_contender import BURST, PIECE, Contender

from tieredkv.runtimes.gguf.library import api

TYPES = {"f32": 0, "f16": 1, "q8_0": 8, "bf16": 30}  # ggml's. The bindings lack the last
BATCHES = (128, 256, 512)  # tokens in one pass over the weights. The last is llama.cpp's default
ENTRIES = 64  # real ones, which are repeated to fill a cache
TRIAL_TOKENS, TRIAL_SECONDS = 128, 0.3
CLOSE, RETRIALS, RETRIAL_SECONDS = 1.3, 4, 6


class Settings(NamedTuple):
    file: Path
    keys: str = "f16"
    values: str = "f16"
    flash: bool = True
    batch: int = BATCHES[-1]

    def __str__(self):
        return f"keys {self.keys}, values {self.values}, flash attention {'on' if self.flash else 'off'}"


class Model:
    def __init__(self, file):
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        self.handle = api.llama_model_load_from_file(os.fsencode(file), options)
        if not self.handle:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        weakref.finalize(self, api.llama_model_free, self.handle).atexit = False


model_of = lru_cache(1)(Model)  # a file that lost its trial must not stay in the peak memory


def quickest(choices, trial):
    """Those that are close to the best are tried again while that is cheap, since one trial can be unlucky."""
    if len(choices) == 1:
        return choices[0]
    times = {choice: trial(choice) for choice in choices}
    deadline = time.monotonic() + RETRIAL_SECONDS
    for _ in range(RETRIALS):
        close = [choice for choice in choices if times[choice] <= CLOSE * min(times.values())]
        if len(close) > 1 and time.monotonic() < deadline:
            times |= {choice: min(times[choice], trial(choice)) for choice in close}
    return min(times, key=times.get)


class Session:
    """A context with one choice of settings, and no more `room` than it needs. The text is sequence 0."""

    def __init__(self, settings, room, threads, is_filled=False):
        model, options = model_of(settings.file), api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = room, threads, threads
        options.n_batch, options.n_ubatch = room, settings.batch
        options.n_seq_max, options.kv_unified = 1 + is_filled, True  # `fill` brings entries in through sequence 1
        options.type_k, options.type_v = TYPES[settings.keys], TYPES[settings.values]
        options.flash_attn_type = int(settings.flash)
        self.context = api.llama_init_from_model(model.handle, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot start with {settings}")
        # The model is an argument so as to outlive its context.
        weakref.finalize(self, lambda context, _: api.llama_free(context), self.context, model).atexit = False
        self.memory = api.llama_get_memory(self.context)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model.handle))

    @property
    def length(self):
        return api.llama_memory_seq_pos_max(self.memory, 0) + 1

    def read(self, ids):
        """The seconds that `ids` take, until the likeliest next token is known."""
        batch = api.llama_batch_get_one(tokens := (api.llama_token * len(ids))(*ids), len(tokens))
        start = time.perf_counter()
        self._decode(batch, 1).argmax()
        return time.perf_counter() - start

    def predict(self, ids, places):
        """Append `ids` -> the logits [places, vocabulary], which last until the next call."""
        batch = api.llama_batch_get_one(tokens := (api.llama_token * len(ids))(*ids), len(tokens))
        batch.logits = (ctypes.c_int8 * len(ids))(*(at in places for at in range(len(ids))))
        return self._decode(batch, len(places)).reshape(len(places), self.vocabulary)

    def _decode(self, batch, rows):
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        address = ctypes.addressof(api.llama_get_logits(self.context).contents)
        return np.frombuffer((ctypes.c_float * (rows * self.vocabulary)).from_address(address), np.float32)

    def crop(self, length):
        api.llama_memory_seq_rm(self.memory, 0, length, -1)

    @property
    def state_bytes(self):
        return api.llama_state_seq_get_size(self.context, 0)

    def save(self):
        state = (ctypes.c_uint8 * self.state_bytes)()
        api.llama_state_seq_get_data(self.context, state, len(state), 0)
        return state

    def fill(self, state, tokens):
        """Load the saved `state` of the first entries over and over, each time at the next positions."""
        # After four words of header, a cell has three: its position, its number of sequences, and its sequence.
        positions = np.frombuffer(state, np.int32, 3 * ENTRIES, offset=16)[::3]
        if not np.array_equal(positions % ENTRIES, np.arange(ENTRIES)):
            raise RuntimeError("this version of llama.cpp saves a sequence in another layout")
        for start in range(0, tokens, ENTRIES):
            positions[:] = np.arange(start, start + ENTRIES)
            api.llama_state_seq_set_data(self.context, state, len(state), 1)
            api.llama_memory_seq_cp(self.memory, 1, 0, -1, -1)
            api.llama_memory_seq_rm(self.memory, 1, -1, -1)
        self.crop(tokens)
        if self.length != tokens:
            raise RuntimeError(f"llama.cpp's cache holds {self.length} tokens instead of {tokens}")


class Llama16(Contender):
    caches = (("f16", "f16", False), ("f16", "f16", True), ("bf16", "bf16", False))  # keys, values, flash attention
    reading_caches = ()  # more, which can only win at prefill

    def __init__(self, setup):
        self.setup, self.session = setup, None
        self.states, self.best_file, self.best_reading = {}, {}, {}

    def warm_up(self):
        build = api.llama_print_system_info().decode().strip(" |")
        return {"weight_bytes": api.llama_model_size(model_of(self.setup.gguf[0]).handle), "build": build}

    def state_of(self, settings):
        if (settings := settings._replace(batch=PIECE)) not in self.states:
            session = Session(settings, PIECE, self.setup.threads, is_filled=True)
            session.read(self.setup.ids[:ENTRIES])
            self.states[settings] = session.save()
        return self.states[settings]

    def open(self, settings, tokens, room):
        self.session = None  # two long caches may not fit
        self.session = Session(settings, PIECE * math.ceil(room / PIECE), self.setup.threads, bool(tokens))
        self.read(0, 1)  # brings the weights into memory
        self.session.crop(0)
        if tokens:
            self.session.fill(self.state_of(settings), tokens)

    def try_reading(self, settings, position, tokens=TRIAL_TOKENS):
        self.open(settings, position - tokens, position)
        return self.read(0, tokens)

    def try_decoding(self, settings, position):
        self.open(settings, position - BURST, position)
        self.decode(1, math.inf)
        return min(self.decode(BURST, TRIAL_SECONDS))

    def fastest(self, trial, position, more=()):
        """The file is tried once, since the weights cost the same at any position, and the cache each time."""
        if trial not in self.best_file:
            choices = [Settings(file, *self.caches[0]) for file in self.setup.gguf]
            self.best_file[trial] = quickest(choices, lambda settings: trial(self, settings, PIECE)).file
        choices = [Settings(self.best_file[trial], *cache) for cache in (*self.caches, *more)]
        return quickest(choices, lambda settings: trial(self, settings, position))

    def start_reading(self, start, stop):
        """The trials are in the middle, where a token costs what it does on average."""
        if (start, stop) not in self.best_reading:
            middle, tokens = (start + stop) // 2, min(BATCHES[-1], stop - start)
            best = self.fastest(Llama16.try_reading, middle + TRIAL_TOKENS // 2, self.reading_caches)
            choices = [best._replace(batch=batch) for batch in BATCHES if batch <= tokens]
            best = quickest(choices, lambda settings: self.try_reading(settings, middle + tokens // 2, tokens))
            self.best_reading[start, stop] = best
        self.open(best := self.best_reading[start, stop], start, stop)
        return f"{self.described(best)}, batches of {best.batch}"

    def read(self, start, stop):
        return self.session.read(self.setup.ids[start:stop])

    def start_decoding(self, position):
        best = self.fastest(Llama16.try_decoding, position)
        self.open(best, position - BURST, position)
        self.decode(2, math.inf)
        state_bytes = self.session.state_bytes * position // self.session.length
        return {"state_bytes": state_bytes, "settings": self.described(best)}

    def described(self, settings):
        return f"weights {settings.file.stem}, " * (len(self.setup.gguf) > 1) + str(settings)

    def step(self):
        return self.read(at := self.session.length, at + 1)

    def end_turn(self, tokens):
        self.session.crop(self.session.length - tokens)


class Llama8(Llama16):
    """llama.cpp quantises values only with flash attention, so without it only the keys are in 8 bits."""

    caches = (("q8_0", "f16", False), ("q8_0", "bf16", False), ("q8_0", "q8_0", True))


class Llama(Llama16):
    caches = (*Llama16.caches, *Llama8.caches, ("q8_0", "f32", False))
    reading_caches = (("f32", "f32", True),)
