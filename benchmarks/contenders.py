"""What speed.py times: ours, and the stock caches of llama.cpp, ik_llama.cpp and transformers.

Each runs in a process of its own, and imports only its own runtime. `read_to` and `decode` return seconds.
"""

import ctypes
import os
import resource
import sys
import time
import weakref
from typing import NamedTuple

import numpy as np

BLOCK = 32  # tokens in one turn of decoding. The default policy folds once in so many
SAMPLE = 64  # real entries, which are repeated to fill a stock cache


def peak_mib(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


class Ours:
    """Reads and decodes in the steps that a turn takes. `states` has a file for each position to decode at."""

    def __init__(self, args, ids, spec, states=()):
        from tieredkv.runtimes.loading import load_runtime
        from tieredkv.session import turn

        self.turn, self.ids, self.states = turn, ids, states
        self.runtime = load_runtime(args.model, "cpu", args.dtype)
        self.runtime.step([(self.runtime.new_cache(spec), [0] * BLOCK)])  # brings the weights into memory
        self.reader, self.decoders = turn.Context(self.runtime, self.runtime.new_cache(spec)), {}

    def read_to(self, stop):
        seconds = 0.0
        for end in sorted({stop, *self.states}):
            if self.reader.cache.tokens_seen < end <= stop:
                self.reader.pending.extend(self.ids[len(self.reader) : end + 1])  # the last stays pending
                seconds += timed(self.reader.prefill)
                if end in self.states:  # a copy in memory would raise the peak
                    self.reader.cache.save(self.states[end])
        return seconds

    def peak(self):
        """Decodes a block. Returns the process's peak MiB, and the bytes of the memory."""
        self._decode(self.reader)
        return peak_mib(), self.reader.cache.nbytes

    def prepare_decode(self, position):
        self.decoders[position] = self.turn.Context(self.runtime, self.runtime.load_cache(self.states[position]))
        self.decode(position)

    def decode(self, position):
        """A memory cannot take tokens back, so each block follows the last."""
        return timed(self._decode, self.decoders[position])

    def _decode(self, context):
        context.pending.extend(self.ids[len(context) : context.cache.tokens_seen + BLOCK])
        while context.pending:
            self.turn.step([context], 1, logits=True)[0].argmax()


class Stock:
    """A runtime with its full cache. A subclass opens sessions, which have `length`, `read` and `crop`."""

    def __init__(self, args, ids):
        self.args, self.ids = args, ids
        self.reader, self.decoders = None, {}

    def prepare_prefill(self, tokens):
        settings = self.best_for_prefill(tokens)
        self.reader = self.open(settings, 0, tokens)
        return str(settings)

    def read_to(self, stop):
        return timed(self.reader.read, self.ids[self.reader.length : stop])

    def peak(self, nbytes):
        """Fills a context of `nbytes` at the default settings. Returns the process's peak MiB, and that context."""
        room = max(256, nbytes // self.token_bytes() // 256 * 256)  # llama.cpp would round it up
        session = self.open(self.DEFAULT, max(0, room - 512 - BLOCK), room)
        session.read(self.ids[: room - BLOCK - session.length])
        self.time_decode(session, BLOCK)
        return peak_mib(), room

    def prepare_decode(self, position):
        settings = self.best_for_decode(position)
        self.decoders[position] = self.open(settings, position - BLOCK, position)
        self.time_decode(self.decoders[position], 2)
        return str(settings)

    def decode(self, position):
        return self.time_decode(self.decoders[position], BLOCK)

    def time_decode(self, session, tokens):
        """The tokens are taken back, so the session stays at its position."""
        seconds = sum(timed(session.read, [token]) for token in self.ids[:tokens])
        session.crop(session.length - tokens)
        return seconds

    def best_for_prefill(self, tokens):
        return self.DEFAULT

    def best_for_decode(self, position):
        return self.DEFAULT


class Settings(NamedTuple):
    keys: str = "f16"
    values: str = "f16"
    flash: bool = True
    batch: int = 512

    def __str__(self):
        flash = "on" if self.flash else "off"
        return f"{self.keys} keys, {self.values} values, flash attention {flash}, batches of {self.batch}"


def fastest(choices, trial):
    """Those within a fifth of the best time are tried again, since one trial can be unlucky."""
    times = {choice: trial(choice) for choice in choices}
    close = [choice for choice in choices if times[choice] <= 1.2 * min(times.values())]
    return close[0] if len(close) == 1 else min(close, key=lambda choice: min(times[choice], trial(choice)))


class Llama(Stock):
    PACKAGES = ("llama-cpp-python",)
    PROGRAM = """import os, sys, llama_cpp
threads = int(os.environ["OMP_NUM_THREADS"])
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model.create_chat_completion([{"role": "user", "content": sys.argv[2]}], max_tokens=1), flush=True)"""
    DEFAULT = Settings()
    # llama.cpp quantises values only with flash attention.
    CACHES = [DEFAULT, Settings("q8_0", "q8_0")]
    CACHES += [Settings(*types, flash=False) for types in [("f16", "f16"), ("bf16", "bf16")]]
    CACHES += [Settings("q8_0", values, flash=False) for values in ("f16", "bf16")]

    def __init__(self, args, ids):
        from llama_cpp import llama_cpp as api

        super().__init__(args, ids)
        # Any C function that ignores its arguments silences the log.
        api.llama_log_set(ctypes.cast(api.llama_time_us, api.llama_log_callback), None)
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        self.api, self.samples = api, {}
        self.model = api.llama_model_load_from_file(os.fsencode(args.model), options)
        if not self.model:
            raise SystemExit(f"llama.cpp cannot load {args.model}")

    def open(self, settings, filled, room):
        session = LlamaSession(self, settings, room)
        if filled:
            session.fill(self.sample(settings), filled)
        return session

    def sample(self, settings):
        """The saved entries of the text's first tokens."""
        if (settings := settings._replace(batch=SAMPLE)) not in self.samples:
            session = LlamaSession(self, settings, SAMPLE)
            session.read(self.ids[:SAMPLE])
            self.samples[settings] = session.save()
        return self.samples[settings]

    def token_bytes(self):
        return len(self.sample(self.DEFAULT)) // SAMPLE

    def best_for_prefill(self, tokens):
        """Tries one batch in the middle of the prompt, where a token costs what it does on average."""

        def trial(settings):
            session = self.open(settings, (tokens - settings.batch) // 2, tokens)
            return timed(session.read, self.ids[: settings.batch]) / settings.batch

        best = fastest([each._replace(batch=128) for each in [*self.CACHES, Settings("f32", "f32")]], trial)
        return fastest([best._replace(batch=batch) for batch in (128, 256, 512) if batch <= tokens], trial)

    def best_for_decode(self, position):
        def trial(settings):
            session = self.open(settings, position - BLOCK, position)
            return min(self.time_decode(session, 1) for _ in range(6))

        return fastest(self.CACHES, trial)


class LlamaSession:
    """A context of stock llama.cpp. The text is sequence 0, and `fill` brings entries in through sequence 1."""

    TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}  # ggml's numbers

    def __init__(self, peer, settings, room):
        api = self.api = peer.api
        options = api.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = room, room, settings.batch
        options.n_threads = options.n_threads_batch = peer.args.threads
        options.n_seq_max, options.kv_unified = 2, True
        options.type_k, options.type_v = self.TYPES[settings.keys], self.TYPES[settings.values]
        options.flash_attn_type = int(settings.flash)
        self.context = api.llama_init_from_model(peer.model, options)
        if not self.context:
            raise SystemExit(f"llama.cpp cannot make a context with {settings}")
        weakref.finalize(self, api.llama_free, self.context)
        self.memory = api.llama_get_memory(self.context)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(peer.model))

    @property
    def length(self):
        return self.api.llama_memory_seq_pos_max(self.memory, 0) + 1

    def read(self, ids):
        return self.predict(ids, [len(ids) - 1]).argmax()

    def predict(self, ids, places):
        """Appends `ids`. Returns the logits [places, vocabulary], which last until the next call."""
        batch = self.api.llama_batch_get_one(tokens := (self.api.llama_token * len(ids))(*ids), len(tokens))
        batch.logits = (ctypes.c_int8 * len(ids))(*(at in places for at in range(len(ids))))
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        address = ctypes.addressof(self.api.llama_get_logits(self.context).contents)
        numbers = (ctypes.c_float * (len(places) * self.vocab_size)).from_address(address)
        return np.frombuffer(numbers, np.float32).reshape(len(places), self.vocab_size)

    def crop(self, length):
        self.api.llama_memory_seq_rm(self.memory, 0, length, -1)

    def drop(self, start, stop):
        self.api.llama_memory_seq_rm(self.memory, 0, start, stop)

    def save(self):
        state = (ctypes.c_uint8 * self.api.llama_state_seq_get_size(self.context, 0))()
        self.api.llama_state_seq_get_data(self.context, state, len(state), 0)
        return state

    def fill(self, sample, tokens):
        """Loads the saved `sample` over and over, each time at the next positions."""
        # After four words of header, a cell has three: its position, its number of sequences, and its sequence.
        positions = np.frombuffer(sample, np.int32, 3 * SAMPLE, offset=16)[::3]
        for start in range(0, tokens, SAMPLE):
            positions[:] = np.arange(start, start + SAMPLE)
            self.api.llama_state_seq_set_data(self.context, sample, len(sample), 1)
            self.api.llama_memory_seq_cp(self.memory, 1, 0, -1, -1)
            self.api.llama_memory_seq_rm(self.memory, 1, -1, -1)
        self.crop(tokens)
        if self.length != tokens:
            raise RuntimeError(f"llama.cpp's cache holds {self.length} tokens instead of {tokens}")


class IkLlama(Stock):
    """The fork of llama.cpp that is fastest on a CPU, with its weights repacked. It needs ik-llama-cpp-python."""

    PACKAGES = ("ik-llama-cpp-python",)
    CACHES = [Settings(), Settings("q8_0", "q8_0")]

    def __init__(self, args, ids):
        from ik_llama_cpp import _ctypes_api as api

        super().__init__(args, ids)
        api._lib.llama_log_set(api._lib.llama_time_us, None)
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers, options.repack_tensors, options.use_mmap = 0, True, False
        self.api, self.model = api, api.llama_model_load_from_file(os.fsencode(args.model), options)
        if not self.model:
            raise SystemExit(f"ik_llama.cpp cannot load {args.model}")

    def open(self, settings, filled, room):
        session = IkSession(self, settings, room)
        if filled:
            session.read(self.ids[:filled])
        return session

    # It can fill a cache only by reading, so its trials are near the start of the text.
    def best_for_prefill(self, tokens):
        return fastest(self.CACHES, lambda settings: timed(self.open, settings, min(tokens, 1024), tokens))

    def best_for_decode(self, position):
        def trial(settings):
            session = self.open(settings, min(position, 1024) - BLOCK, position)
            return min(self.time_decode(session, 1) for _ in range(6))

        return fastest(self.CACHES, trial)


class IkSession:
    def __init__(self, peer, settings, room):
        api = self.api = peer.api
        options = api.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = room, room, settings.batch
        options.n_threads = options.n_threads_batch = peer.args.threads
        options.type_k, options.type_v = LlamaSession.TYPES[settings.keys], LlamaSession.TYPES[settings.values]
        options.flash_attn = settings.flash
        self.context, self.length = api.llama_init_from_model(peer.model, options), 0
        if not self.context:
            raise SystemExit(f"ik_llama.cpp cannot make a context with {settings}")
        weakref.finalize(self, api.llama_free, self.context)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(peer.model))

    def read(self, ids):
        tokens = (self.api.llama_token * len(ids))(*ids)
        batch = self.api.llama_batch(n_tokens=len(ids), token=tokens, all_pos_0=self.length, all_pos_1=1)
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.length += len(ids)
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), [self.vocab_size]).argmax()

    def crop(self, length):
        self.api._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(self.context), 0, length, -1)
        self.length = length


class Transformers(Stock):
    PACKAGES = ("torch", "transformers")
    PROGRAM = """import sys, transformers
generate = transformers.pipeline("text-generation", sys.argv[1], device="cpu", dtype=sys.argv[3])
print(generate(sys.argv[2], max_new_tokens=1), flush=True)"""
    DEFAULT = "DynamicCache"

    def __init__(self, args, ids):
        from transformers import AutoModelForCausalLM

        super().__init__(args, ids)
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).requires_grad_(False)
        first = TransformersSession(self.model)
        first.read(ids[:SAMPLE])
        self.sample = [(layer.keys, layer.values) for layer in first.cache.layers]

    def open(self, settings, filled, room):
        session, repeated = TransformersSession(self.model), np.arange(filled) % SAMPLE
        for layer, (keys, values) in enumerate(self.sample if filled else []):
            session.cache.update(keys[:, :, repeated], values[:, :, repeated], layer)
        return session

    def token_bytes(self):
        return sum(keys.nbytes + values.nbytes for keys, values in self.sample) // SAMPLE


class TransformersSession:
    def __init__(self, model):
        from torch import tensor
        from transformers import DynamicCache

        self.model, self.tensor, self.cache = model, tensor, DynamicCache(config=model.config)

    @property
    def length(self):
        return self.cache.get_seq_length()

    def read(self, ids):
        return self.model(self.tensor([ids]), past_key_values=self.cache, logits_to_keep=1).logits.argmax()

    def crop(self, length):
        self.cache.crop(length - self.length)
