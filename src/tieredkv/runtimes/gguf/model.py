"""A model in llama.cpp, and a context that decodes with it."""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tieredkv.errors import InputError, StateError
from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.gguf.offload import BATCH, ON_CPU, Offload

MOST_BATCH, LEAST_BATCH = 512, 32
BATCH_WORK = 2.5e11  # parameters times tokens: a few seconds on a small machine, which is how long Ctrl-C can wait


class Model:
    def __init__(
        self,
        parts: Sequence[Path],
        overrides: Mapping[str, Any],
        check_weights: bool = False,
        offload: Offload = ON_CPU,
    ) -> None:
        """`overrides` are read in place of the header's values."""
        self.parts, self.overrides, self.offload = parts, overrides, offload
        options = api.llama_model_default_params()
        gpus = (ctypes.c_void_p * (len(offload.gpus) + 1))(*offload.gpus)  # a null ends it
        options.devices, options.n_gpu_layers = ctypes.addressof(gpus), offload.layers
        options.check_tensors = check_weights
        options.kv_overrides = _override_list(overrides)
        paths = (ctypes.c_char_p * len(parts))(*map(os.fsencode, parts))
        self.handle = api.llama_model_load_from_splits(paths, len(parts), options)
        if not self.handle:
            raise InputError(f"llama.cpp cannot load {parts[0]}")
        weakref.finalize(self, api.llama_model_free, self.handle).atexit = False
        self.vocab = api.llama_model_get_vocab(self.handle)
        self.vocab_size: int = api.llama_vocab_n_tokens(self.vocab)
        self.is_hybrid: bool = api.llama_model_is_hybrid(self.handle)
        shared = self._value(f"{self._value('general.architecture')}.attention.shared_kv_layers")
        self.shared_layers = int(shared) if shared.isdecimal() else 0  # the last ones, which use others' keys
        # The most tokens in one pass over the weights.
        affordable = int(BATCH_WORK / max(1, api.llama_model_n_params(self.handle)))
        self.batch = BATCH if offload.layers else min(MOST_BATCH, 1 << max(LEAST_BATCH, affordable).bit_length() - 1)

    def _value(self, key: str) -> str:
        """Of the header, as text. Empty if it is not there."""
        text = ctypes.create_string_buffer(64)
        api.llama_model_meta_val_str(self.handle, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    def tokenise(self, text: str) -> list[int]:
        data = text.encode()
        ids = (api.llama_token * (len(data) + 8))()
        return ids[: api.llama_tokenize(self.vocab, data, len(data), ids, len(ids), True, False)]


class Context:
    """One sequence in llama.cpp's own cache, which has `room` for so many tokens."""

    def __init__(
        self, model: Model, room: int, threads: int, callback: Any = None, argument: int = 0, sequences: int = 1
    ) -> None:
        """`callback` is shown each node of a graph before the graph runs. Only a hybrid needs more `sequences`."""
        options = api.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = max(room, model.batch), model.batch, model.batch
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED  # which makes attention a single node
        self.sequences, options.n_seq_max, options.kv_unified = sequences, sequences, sequences > 1
        options.op_offload = model.offload.layers > 0  # a GPU multiplies a prompt with the CPU's layers too
        options.offload_kqv = options.op_offload and room <= model.batch  # `auto` leaves no room for a longer cache
        if callback:
            options.cb_eval = ctypes.cast(callback, api.ggml_backend_sched_eval_callback)
            options.cb_eval_user_data = argument
        self.model, self.threads, self._callback = model, threads, callback
        self.handle = api.llama_init_from_model(model.handle, options)
        if not self.handle:
            raise InputError(f"llama.cpp cannot make a context of {options.n_ctx:,} tokens for this model")
        weakref.finalize(self, _free, self.handle, model).atexit = False
        if callback and model.shared_layers:
            # Layers that use another's keys would skip the tokens with no logits, and their memories need them all.
            api.llama_set_embeddings_nextn(self.handle, True, False)
        self.memory = api.llama_get_memory(self.handle)
        self._ids, self._wanted = np.zeros(model.batch, np.int32), np.zeros(model.batch, np.int8)
        self._batch = api.llama_batch_get_one(self._ids.ctypes.data_as(api.llama_token_p), 0)
        self._batch.logits = self._wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8))
        self.sequence_of, self._ones = np.zeros(model.batch, np.int32), np.ones(model.batch, np.int32)  # by token
        if sequences > 1:
            self._lists = self.sequence_of.ctypes.data + 4 * np.arange(model.batch, dtype=np.uintp)
            self._batch.seq_id = self._lists.ctypes.data_as(type(self._batch.seq_id))
            self._batch.n_seq_id = self._ones.ctypes.data_as(type(self._batch.n_seq_id))

    def clear(self) -> None:
        api.llama_memory_clear(self.memory, False)

    def use_threads(self, threads: int) -> None:
        if threads != self.threads:
            api.llama_set_n_threads(self.handle, threads, threads)
            self.threads = threads

    def decode(self, ids: Sequence[int], places: Sequence[int]) -> np.ndarray:
        """Append at most a batch -> the logits [places, vocabulary], which last until the next call. `places` rise."""
        self._batch.n_tokens = count = len(ids)
        self._ids[:count], self._wanted[:count] = ids, 0
        for place in places:
            self._wanted[place] = 1
        if code := api.llama_decode(self.handle, self._batch):
            raise StateError(f"llama.cpp failed to decode {count} tokens, with the code {code}")
        if not places:
            return np.empty((0, self.model.vocab_size), np.float32)
        address = ctypes.addressof(api.llama_get_logits(self.handle).contents)
        numbers = (ctypes.c_float * (len(places) * self.model.vocab_size)).from_address(address)
        return np.frombuffer(memoryview(numbers), np.float32).reshape(len(places), -1)


def _override_list(overrides: Mapping[str, Any]) -> Any:
    """An entry with no key ends it."""
    entries = (api.llama_model_kv_override * (len(overrides) + 1))()
    for entry, (key, value) in zip(entries, overrides.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.value.val_str = api.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, float):
            entry.tag, entry.value.val_f64 = api.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            entry.tag, entry.value.val_i64 = api.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return entries


def _free(handle: int, model: Model) -> None:
    """It holds the model, which must outlive its contexts."""
    api.llama_free(handle)
