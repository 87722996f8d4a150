"""llama.cpp as a contender, through the low-level bindings and the build that scripts/setup-llama.sh leaves."""

import ctypes
import math
import os
import sys
import time
from importlib import import_module
from typing import NamedTuple

import numpy as np
from speed_contender import BURST, PIECE, Contender

WEIGHTS = ("f16", "bf16")
REFERENCE = "logits.npy"
MOST_KL = 0.02  # from the Hugging Face model in float32
TRIAL_TOKENS, TRIAL_SECONDS = 64, 0.3
LOG_ERROR = 4  # ggml_log_level


class Settings(NamedTuple):
    weights: str
    keys: str
    values: str
    flash: bool

    def __str__(self):
        flash = "on" if self.flash else "off"
        return f"weights {self.weights}, keys {self.keys}, values {self.values}, flash attention {flash}"


def is_built(folder):
    return any(folder.glob("build/bin/libllama.*"))


def load_bindings(folder):
    if not is_built(folder):
        raise SystemExit(f"There is no build of llama.cpp in {folder}.")
    os.environ["LLAMA_CPP_LIB_PATH"] = str(folder / "build/bin")
    sys.path.insert(0, str(folder / "source"))
    return import_module("llama_cpp.llama_cpp")


def divergence(expected, got):
    """KL between the distributions of two vectors of logits."""
    expected, got = (each - np.logaddexp.reduce(each) for each in (expected.astype(float), got.astype(float)))
    return float(np.exp(expected) @ (expected - got))


class Session:
    """A model and a context with one choice of settings. The text is sequence 0."""

    def __init__(self, api, setup, settings, room):
        self.api, self.ids = api, np.array(setup.ids, dtype=np.int32)
        path = os.fsencode(setup.folder / f"{settings.weights}.gguf")
        self.model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = room, setup.threads, setup.threads
        options.n_seq_max, options.kv_unified = 2, True  # `fill` brings entries in through sequence 1
        options.type_k = getattr(api, f"GGML_TYPE_{settings.keys.upper()}")
        options.type_v = getattr(api, f"GGML_TYPE_{settings.values.upper()}")
        options.flash_attn_type = int(settings.flash)
        self.context = self.model and api.llama_init_from_model(self.model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot start with {settings}")
        self.memory = api.llama_get_memory(self.context)

    def close(self):
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)

    @property
    def length(self):
        return self.api.llama_memory_seq_pos_max(self.memory, 0) + 1

    def read(self, tokens):
        """The seconds that the next `tokens` tokens of the text take, until the last one's logits are there."""
        ids = self.ids[self.length :][:tokens]
        batch = self.api.llama_batch_get_one(ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), len(ids))
        start = time.perf_counter()
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.api.llama_synchronize(self.context)
        return time.perf_counter() - start

    def logits(self, vocabulary):
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (vocabulary,))

    def crop(self, length):
        self.api.llama_memory_seq_rm(self.memory, 0, length, -1)

    @property
    def state_bytes(self):
        return self.api.llama_state_seq_get_size(self.context, 0)

    def save(self):
        state = (ctypes.c_uint8 * self.state_bytes)()
        self.api.llama_state_seq_get_data(self.context, state, len(state), 0)
        return state

    def fill(self, state, tokens):
        """Load the saved `state` of one piece over and over, each time at the next positions."""
        # After four words of header, a cell has three: its position, its number of sequences, and its sequence.
        positions = np.frombuffer(state, np.int32, 3 * PIECE, offset=16)[::3]
        if not np.array_equal(positions % PIECE, np.arange(PIECE)):
            raise RuntimeError("this version of llama.cpp saves a sequence in another layout")
        for start in range(0, tokens, PIECE):
            positions[:] = np.arange(start, start + PIECE)
            self.api.llama_state_seq_set_data(self.context, state, len(state), 1)
            self.api.llama_memory_seq_cp(self.memory, 1, 0, -1, -1)
            self.api.llama_memory_seq_rm(self.memory, 1, -1, -1)
        self.crop(tokens)
        if self.length != tokens:
            raise RuntimeError(f"llama.cpp's cache holds {self.length} tokens instead of {tokens}")


class Llama(Contender):
    caches = ()  # the choices of keys, values and flash attention

    def __init__(self, setup):
        self.setup, self.api = setup, load_bindings(setup.llama)
        self.log = self.api.llama_log_callback(self.print_errors)
        self.api.llama_log_set(self.log, None)
        self.api.llama_backend_init()
        self.session, self.states, self.best_weights, self.best = None, {}, {}, {}

    @staticmethod
    def print_errors(level, text, _):
        if level == LOG_ERROR:
            print(text.decode(errors="replace"), end="", file=sys.stderr)

    def open(self, settings, tokens, room):
        if self.session:
            self.session.close()
        self.session = Session(self.api, self.setup, settings, room)
        self.session.read(1)  # brings the weights into memory
        self.session.crop(0)
        if tokens:
            self.session.fill(self.states[settings], tokens)

    def warm_up(self):
        """Read the first piece with every choice of settings, and hold each to the Hugging Face model's logits."""
        expected, kl = np.load(self.setup.folder / REFERENCE), []
        for settings in (Settings(weights, *cache) for weights in WEIGHTS for cache in self.caches):
            self.open(settings, 0, PIECE)
            self.session.read(PIECE)
            self.states[settings] = self.session.save()
            kl.append(divergence(expected, self.session.logits(len(expected))))
            if not kl[-1] <= MOST_KL:
                raise RuntimeError(f"with {settings}, llama.cpp's logits are not the model's: KL {kl[-1]:.3g}")
        build = self.api.llama_print_system_info().decode().strip(" |")
        return {"weight_bytes": self.api.llama_model_size(self.session.model), "kl": max(kl), "build": build}

    def try_reading(self, settings, position):
        self.open(settings, position - TRIAL_TOKENS, position)
        return self.session.read(TRIAL_TOKENS)

    def try_decoding(self, settings, position):
        self.open(settings, position - BURST, position)
        self.decode(1, math.inf)
        return min(self.decode(BURST, TRIAL_SECONDS))

    def fastest(self, trial, position):
        """The weights' type is tried once, since its cost is the same at any position, and the cache's each time."""
        if trial not in self.best_weights:
            choices = [Settings(weights, *self.caches[0]) for weights in WEIGHTS]
            self.best_weights[trial] = min(3 * choices, key=lambda settings: trial(settings, PIECE)).weights
        if (trial, position) not in self.best:
            choices = [Settings(self.best_weights[trial], *cache) for cache in self.caches]
            repeats = 3 if position <= 2048 else 1  # in a short cache the choices are close, and cheap to try
            self.best[trial, position] = min(repeats * choices, key=lambda settings: trial(settings, position))
        return self.best[trial, position]

    def start_reading(self, start, stop):
        settings = self.fastest(self.try_reading, (start + stop + PIECE) // 2)
        self.open(settings, start, stop)
        return str(settings)

    def read(self, start, stop):
        return self.session.read(stop - start)

    def start_decoding(self, position):
        settings = self.fastest(self.try_decoding, position)
        self.open(settings, position - BURST, position)
        self.decode(2, math.inf)
        return {"state_bytes": self.session.state_bytes * position // self.session.length, "settings": str(settings)}

    def step(self):
        return self.session.read(1)

    def end_turn(self, tokens):
        self.session.crop(self.session.length - tokens)


class Llama16(Llama):
    caches = (("f16", "f16", False), ("f16", "f16", True))


class Llama8(Llama):
    """llama.cpp quantises values only with flash attention, so without it only the keys are in 8 bits."""

    caches = (("q8_0", "f16", False), ("q8_0", "q8_0", True))
