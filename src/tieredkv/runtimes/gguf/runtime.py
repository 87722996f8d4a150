"""A GGUF model, as a Runtime."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tieredkv import calibrations, interrupts
from tieredkv.calibrations import Scores
from tieredkv.errors import InputError
from tieredkv.memory import files, snapshot
from tieredkv.memory import spec as specs
from tieredkv.memory.architecture import TRAINED_LENGTHS, Architecture, MixerShape
from tieredkv.memory.cache import Cache
from tieredkv.memory.formats import narrowed
from tieredkv.memory.layout import UNLIMITED, LayerShape, Rotary
from tieredkv.memory.memory import Memory
from tieredkv.memory.row import Row
from tieredkv.runtimes import retrieval, sizing
from tieredkv.runtimes.base import Message, Runtime
from tieredkv.runtimes.gguf import identity
from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.gguf.model import Model
from tieredkv.runtimes.gguf.modelfile import Modelfile, sampling_defaults
from tieredkv.runtimes.gguf.probe import Probe
from tieredkv.runtimes.gguf.stepper import Stepper
from tieredkv.runtimes.gguf.stock import Stock
from tieredkv.runtimes.gguf.survey import Survey
from tieredkv.runtimes.gguf.template import ChatTemplate, stand_in


class GgufRuntime(Runtime):
    model: Model

    def __init__(
        self,
        name: str,
        model: Model,
        vocabulary: Tokenizer,
        values: Mapping[str, Any],
        survey: Survey,
        dtype: np.dtype,
        threads: int,
        modelfile: Modelfile | None,
    ) -> None:
        """`values` are the file's metadata, and `dtype` is the memory's."""
        self.name, self.model, self.vocab_size = name, model, model.vocab_size
        self.vocabulary = self.tokenizer = vocabulary
        self.trained_length, self.dtype = survey.trained_length, dtype
        self.stepper = Stepper(model, survey.layers, threads, survey.recurrent)
        if modelfile and modelfile.is_for_chat and not values.get("tokenizer.chat_template"):
            values = {**values, "tokenizer.chat_template": stand_in(values)}
        self._survey, self._template = survey, ChatTemplate(values)
        self._bos = values.get("tokenizer.ggml.bos_token_id")
        self._fingerprint = identity.as_overridden(survey.weights, survey.architecture, model.overrides)

        self._sampling = sampling_defaults(values, modelfile)
        if suppressed := values.get("tokenizer.ggml.suppress_tokens"):
            self._sampling["suppress_tokens"] = [token for token in suppressed if 0 <= token < self.vocab_size]
        # A special token decodes to no text, so a stop string that names one must end the answer by its id.
        specials, stops = self.special_tokens, self._sampling.get("stop_strings", [])
        named = [token for token, text in specials.items() if text in stops and token not in survey.end_tokens]
        self._end_tokens = survey.end_tokens + named
        if modelfile:
            jinja = str(values.get("tokenizer.chat_template", ""))
            modelfile.require_template(name, str(model.parts[0]), jinja, self._template.named_tokens)
            self.default_messages = modelfile.messages

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    @property
    def generation_defaults(self) -> Mapping[str, Any]:
        return self._sampling | {"eos_token_id": self.end_tokens}

    @property
    def end_tokens(self) -> list[int]:
        return list(self._end_tokens)

    @property
    def norms(self) -> str:
        return self._survey.source

    def uninterrupted(self) -> AbstractContextManager[None]:
        return interrupts.put_off()

    def render_chat(self, messages: Sequence[Message], tools: Sequence[Any] | None, /, **variables: Any) -> str:
        return self._template.render(messages, tools, **variables)

    def new_cache(self, spec: str) -> Cache:
        policy, model = specs.parse(spec), self._described(self.trained_length)
        return sizing.new_cache(Cache, self.calibrator(model), policy, api.llama_model_size(self.model.handle))

    def load_cache(self, source: files.Source, architecture: Architecture | None = None) -> Cache:
        header, arenas = files.read(source)
        length, saved = self.trained_length, header.trained_length or 0
        # Unless one is given by hand, a state goes on with the trained length that it began with.
        if length == self._survey.trained_length and saved in TRAINED_LENGTHS:
            length = saved
        model = architecture or self._described(length)
        if self._survey.short_rope and header.fingerprint != model.fingerprint:  # and with the factors too
            model = self._described(model.shapes[0].trained_length, header.fingerprint == self._fingerprint)
        memory = snapshot.restored(model, source, header, arenas)
        if header.fingerprint == self._survey.weights != self._fingerprint:
            # It was saved by a release that read this file without the overrides, and so with other frequencies.
            layers = Probe(Model(self.model.parts, {}), self.stepper.threads).layers()
            for row in memory.rows:
                _correct_rotation(row, [layer.frequencies for layer in layers])
        return Cache(model, memory)

    def step(self, rows: Sequence[tuple[Cache, Sequence[int]]], logits: bool = True) -> np.ndarray:
        if logits:
            return self.predict(rows, [end - 1 for end in accumulate(len(ids) for _, ids in rows)])
        self.predict(rows, [])
        return np.empty((len(rows), 0), np.float32)

    def predict(self, rows: Sequence[tuple[Cache, Sequence[int]]], places: Sequence[int]) -> np.ndarray:
        for cache, ids in rows:  # llama.cpp would abort, and the kernels trust the sizes
            self._require_own(cache.architecture)
            if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
                raise InputError(f"a row takes one or more ids from 0 to {self.vocab_size - 1}")
        for cache, ids in rows:
            self.calibrate_for(cache, len(ids))
        return self.stepper.step([(cache.memory, ids) for cache, ids in rows], places)

    def stock(self, room: int) -> Stock:
        """With llama.cpp's own cache, which takes LongRoPE's long factors only if it has room for a long text."""
        short = self._survey.short_rope
        least = short.length + 1 if short and self.trained_length > short.length else 0
        return Stock(self.model, max(room, least), self.stepper.threads)

    def compile(self) -> None:
        """Its steps are native code already."""

    def calibrate(self, first_tokens: Callable[[int], list[int]] | None) -> Scores:
        scores = self._measure(first_tokens(retrieval.tokens_wanted(self.trained_length)) if first_tokens else None)
        calibrations.keep(self._described(self.trained_length).fingerprint, scores)
        return scores

    def calibrator(self, model: Architecture) -> sizing.Calibrator:
        self._require_own(model)
        return sizing.Calibrator(model, self._read, lambda: self.vocabulary, self.vocab_size, self._measure)

    def _require_own(self, model: Architecture) -> None:
        if model.weights != self._survey.weights:
            raise InputError(f"this cache belongs to another model than {self.name}")

    def _measure(self, ids: list[int] | None = None) -> Scores:
        return retrieval.measure(self._read, self._described(self.trained_length), self.vocab_size, self._bos, ids)

    def _read(self, memory: Memory, ids: list[int]) -> None:
        self.stepper.step([(memory, ids)], [])

    def _described(self, length: int, short_factors: bool = False) -> Architecture:
        """LongRoPE has its long factors from the first token, unless `short_factors` or the length needs no others."""
        survey, fingerprint, ratios = self._survey, self._fingerprint, [1.0]
        if survey.short_rope and (short_factors or length <= survey.short_rope.length):
            ratios = survey.short_rope.ratios
        elif survey.short_rope:
            fingerprint = identity.as_overridden(fingerprint, "rope", {"rope.factors": "long"})
        shapes = tuple(
            LayerShape(
                *(each.heads, each.group, each.width, self.dtype),
                *(Rotary(tuple(np.multiply(each.frequencies, ratios).tolist())), length),
                each.window if 0 < each.window < length else UNLIMITED,
            )
            for each in survey.layers
        )
        digests: dict[str, Any] = {"weights": survey.weights, "checkpoint": survey.weights, "norms": survey.source}
        mixers = (MixerShape((survey.recurrent.part,), resumes=True),) if survey.recurrent else ()
        return Architecture(self.name, fingerprint, shapes, False, mixers=mixers, **digests)


def _correct_rotation(row: Row, saved_frequencies: Sequence[tuple[float, ...]]) -> None:
    """Turns the keys that are stored rotated, from the frequencies that each layer had to those that it has."""
    length = row.history.length
    for layer, (program, arena) in row.shards.items():
        for index, plan in program.groups[layer].items():
            layout, pairs = plan.layout, zip(plan.shape.rotary.frequencies, saved_frequencies[layer], strict=True)
            if layout.reindex:
                continue
            change, stored = Rotary(tuple(now - then for now, then in pairs)), arena.fields(index)
            positions = np.arange(layout.pins + layout.recent)
            # A slot of the ring holds the last position that was written to it.
            positions[layout.pins :] = length - 1 - (length - 1 - positions[layout.pins :]) % layout.recent
            bank_positions = length - length % layout.block - stored["age"]  # ages count from the last fold
            for keys, turn in ((stored["keys"], positions), (stored["bank_keys"], bank_positions)):
                keys[...] = narrowed(change.rotated(keys, turn), keys.dtype)
