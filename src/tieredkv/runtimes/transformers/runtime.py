"""A transformers model and its tokenizer, as a Runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tieredkv.calibrations import Scores
from tieredkv.errors import UnsupportedError
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.cache import Cache
from tieredkv.memory.files import Source
from tieredkv.runtimes import transformers as hf
from tieredkv.runtimes.base import CallParser, Message, Runtime, vocabulary_of
from tieredkv.runtimes.retrieval import tokens_wanted
from tieredkv.runtimes.sizing import Calibrator
from tieredkv.runtimes.transformers import calibration, chat, identity
from tieredkv.runtimes.transformers.families import probed
from tieredkv.runtimes.transformers.versions import require_supported, text_part


class TransformersRuntime(Runtime):
    def __init__(self, model: Any, tokenizer: Any, scores: Scores | None = None) -> None:
        """`scores` take the place of the retrieval scores that are kept for the model."""
        if model.get_output_embeddings() is None:
            raise UnsupportedError(f"a Stream needs a language-model head, and {type(model).__name__} has none")
        require_supported()
        probed(model)  # a model that is refused may lack what is read here
        self.model, self.tokenizer, self.name = model, tokenizer, model.name_or_path
        self.vocabulary, self.vocab_size = vocabulary_of(tokenizer), len(model.get_input_embeddings().weight)
        self.trained_length = hf.trained_length(model)
        self._scores = scores
        self._compiled: hf.CompiledStep | None = None

    # These three are looked up each time, since a user may change them on `stream.model` or `stream.tokenizer`.

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def generation_defaults(self) -> Mapping[str, Any]:
        # A config's length is mostly left over from an example, and would cut answers short.
        return vars(self.model.generation_config) | {"max_new_tokens": None}

    @property
    def end_tokens(self) -> list[int]:
        ids = self.model.generation_config.eos_token_id
        ids = [*(ids if isinstance(ids, Sequence) else [ids]), self.tokenizer.eos_token_id]
        return [token for token in ids if token is not None]

    @property
    def norms(self) -> str:
        # A scorer is fitted to the order of a key's dimensions, and a GGUF model's rotary pairs become two halves.
        interleaved = any(layer.rotary.interleaved for layer in probed(self.model).layers)
        return "" if interleaved else identity.of_norms(text_part(self.model))

    def render_chat(self, messages: Sequence[Message], tools: Sequence[Any] | None, /, **variables: Any) -> str:
        return chat.render(self.tokenizer, messages, tools, variables)

    def call_parser(self) -> CallParser | None:
        return chat.call_parser(self.tokenizer, self.model.config)

    def new_cache(self, spec: str) -> Cache:
        return hf.attach_with(self.model, spec, self.tokenizer, self._scores)

    def load_cache(self, source: Source, architecture: Architecture | None = None) -> Cache:
        return hf.load_for(architecture, source) if architecture else hf.load(self.model, source)

    @torch.no_grad()
    def step(self, rows: Sequence[tuple[Any, Sequence[int]]], logits: bool = True) -> np.ndarray:
        ids, cache, lengths = self._packed(rows)
        if not logits:
            hf.read(self.model, ids, cache, lengths)
            return np.empty((len(rows), 0), np.float32)
        packed = torch.tensor([ids], device=hf.input_device(self.model))
        if self._compiled and max(lengths) == 1:
            result = self._compiled(packed.T, cache)
        else:
            result = hf.predict(self.model, packed, cache, lengths)
        return result.float().numpy(force=True)

    @torch.no_grad()
    def predict(self, rows: Sequence[tuple[Any, Sequence[int]]], places: Sequence[int]) -> np.ndarray:
        ids, cache, lengths = self._packed(rows)
        packed = torch.tensor([ids], device=hf.input_device(self.model))
        return hf.predict(self.model, packed, cache, lengths, places).float().numpy(force=True)

    def compile(self) -> None:
        self._compiled, self.compiles = hf.CompiledStep(self.model), True

    def calibrate(self, first_tokens: Callable[[int], list[int]] | None) -> Scores:
        self._scores = None
        return hf.calibrate(self.model, first_tokens(tokens_wanted(self.trained_length)) if first_tokens else None)

    def calibrator(self, model: Architecture) -> Calibrator:
        return calibration.calibrator(self.model, model, self.tokenizer, self._scores)

    def _packed(self, rows: Sequence[tuple[Any, Sequence[int]]]) -> tuple[list[int], hf.TieredCache, list[int]]:
        """Their ids end to end, one cache that is ready for them all, and the length of each."""
        for cache, ids in rows:
            self.calibrate_for(cache, len(ids))
        cache = rows[0][0] if len(rows) == 1 else hf.TieredCache.joined([cache for cache, _ in rows])
        return [token for _, ids in rows for token in ids], cache, [len(ids) for _, ids in rows]
