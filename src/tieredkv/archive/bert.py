"""Runs a small BERT encoder with NumPy, which starts in a fraction of the time that torch takes to import."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from threadpoolctl import ThreadpoolController
from tokenizers import Encoding, Tokenizer

FILES = ("config.json", "tokenizer.json", "model.safetensors")
MOST_TOKENS = 256  # of one text, or one pair of texts
_BATCH = 256  # tokens, whose activations fit a core's cache
_THREADS = min(os.cpu_count() or 1, 8)

Floats = NDArray[np.float32]


class Bert:
    """Texts are packed end to end, so there is no padding. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self._layers, self._heads = config["num_hidden_layers"], config["num_attention_heads"]
        self._epsilon = config["layer_norm_eps"]
        file, mapped = (safe_open(folder / "model.safetensors", "numpy", backend=each) for each in ("pread", "mmap"))
        names = {name.removeprefix("bert."): name for name in file.keys()}  # noqa: SIM118 (not a dict)
        # The words' vectors are half of the file, and a text needs few of them.
        self._words = mapped.get_slice(names.pop("embeddings.word_embeddings.weight"))
        self._weights = {short: file.get_tensor(name) for short, name in names.items()}
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MOST_TOKENS)
        self._pools = ThreadpoolController()

    def embed(self, texts: Sequence[str]) -> Floats:
        """The mean of each text's last hidden states."""
        states = self._encode([self._tokenizer.encode(text) for text in texts])
        return np.stack([each.mean(axis=0) for each in states])

    def classify(self, pairs: Sequence[tuple[str, str]]) -> Floats:
        """The logit of each pair of texts, from a cross-encoder."""
        states = self._encode([self._tokenizer.encode(*pair) for pair in pairs])
        pooled = np.tanh(self._linear("pooler.dense", np.stack([each[0] for each in states])))
        return self._linear("classifier", pooled)[:, 0]

    def _encode(self, texts: Sequence[Encoding]) -> list[Floats]:
        # BLAS would share out only the products, and its threads would then spin on the language model's cores.
        with self._pools.limit(limits=1, user_api="blas"), ThreadPoolExecutor(_THREADS) as pool:
            return [states for batch in pool.map(self._forward, _batches(texts)) for states in batch]

    def _forward(self, texts: Sequence[Encoding]) -> list[Floats]:
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, texts))])]
        hidden = self._norm("embeddings.LayerNorm", np.concatenate([self._embeddings(text) for text in texts]))
        for number in range(self._layers):
            layer = f"encoder.layer.{number}"
            inputs = [self._linear(f"{layer}.attention.self.{name}", hidden) for name in ("query", "key", "value")]
            attended = np.concatenate([self._attend(*(each[span] for each in inputs)) for span in spans])
            hidden += self._linear(f"{layer}.attention.output.dense", attended)
            hidden = self._norm(f"{layer}.attention.output.LayerNorm", hidden)
            hidden += self._linear(f"{layer}.output.dense", _gelu(self._linear(f"{layer}.intermediate.dense", hidden)))
            hidden = self._norm(f"{layer}.output.LayerNorm", hidden)
        return [hidden[span] for span in spans]

    def _embeddings(self, text: Encoding) -> Floats:
        words: Floats = np.stack([self._words[token] for token in text.ids])
        for kind, rows in (("position", range(len(text))), ("token_type", text.type_ids)):
            words += self._weights[f"embeddings.{kind}_embeddings.weight"][rows]
        return words

    def _attend(self, *inputs: Floats) -> Floats:
        queries, keys, values = (each.reshape(len(each), self._heads, -1).swapaxes(0, 1) for each in inputs)
        scores = (queries / math.sqrt(queries.shape[-1])) @ keys.swapaxes(1, 2)
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed: Floats = scores @ values / scores.sum(axis=-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(inputs[0].shape)

    def _linear(self, name: str, inputs: Floats) -> Floats:
        outputs: Floats = inputs @ self._weights[f"{name}.weight"].T
        outputs += self._weights[f"{name}.bias"]
        return outputs

    def _norm(self, name: str, inputs: Floats) -> Floats:
        centred = inputs - inputs.mean(axis=-1, keepdims=True)
        centred /= np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + self._epsilon)
        normed: Floats = centred * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
        return normed


def _batches(texts: Sequence[Encoding]) -> Iterator[Sequence[Encoding]]:
    start = tokens = 0
    for end, text in enumerate(texts, 1):
        tokens += len(text)
        if tokens >= _BATCH or end == len(texts):
            yield texts[start:end]
            start, tokens = end, 0


def _gelu(inputs: Floats) -> Floats:
    """The approximation by tanh, since NumPy has no erf. It works in one buffer, which halves its time."""
    gate = np.square(inputs)
    gate *= 0.044715 * math.sqrt(2 / math.pi)
    gate += math.sqrt(2 / math.pi)
    gate *= inputs
    np.tanh(gate, out=gate)
    gate += 1
    gate *= inputs
    gate *= 0.5
    return gate
