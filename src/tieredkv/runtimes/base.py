"""What `stream`, `server` and the command need of a model, whatever runs its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tieredkv.calibrations import Scores
from tieredkv.errors import UnsupportedError
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.cache import Cache
from tieredkv.memory.files import Source
from tieredkv.memory.layout import UNLIMITED
from tieredkv.runtimes.sizing import Calibrator

Message = Mapping[str, Any]
# From a model's text and the tools to each call's name and arguments. There are none if the text is not understood.
CallParser = Callable[[str, Sequence[Any]], list[tuple[str, Any]]]


class Runtime(ABC):
    """A loaded model. It holds no sequence: the caller owns each cache."""

    # The runtime's own objects, which a Stream only hands on to its user.
    model: Any = None
    tokenizer: Any = None

    name: str
    vocabulary: Tokenizer  # tokenising a text in pieces needs its offsets, and llguidance its JSON
    vocab_size: int  # the model's, which can differ from the tokenizer's
    trained_length: int
    compiles = False
    # What the model's publisher opens every chat with. A system message here gives way to the caller's own.
    default_messages: Sequence[Message] = ()

    @property
    @abstractmethod
    def has_chat_template(self) -> bool: ...

    @property
    @abstractmethod
    def generation_defaults(self) -> Mapping[str, Any]:
        """By the names of transformers' generation config."""

    @property
    @abstractmethod
    def end_tokens(self) -> list[int]:
        """The ids that end a text, by the model's account or the tokenizer's."""

    @property
    def special_tokens(self) -> dict[int, str]:
        added = self.vocabulary.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @property
    def norms(self) -> str:
        """The digest by which a GGUF file that was made from this model finds its scorer, if one can."""
        return ""

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Where Ctrl-C cannot stop a step anyway, this puts it off until the step's logits have been used."""
        return nullcontext()

    def call_parser(self) -> CallParser | None:
        """One that comes with the model, or with what runs it."""
        return None

    @abstractmethod
    def render_chat(self, messages: Sequence[Message], tools: Sequence[Any] | None, /, **variables: Any) -> str:
        """The chat template's text, with the generation prompt. Raises whatever the template does."""

    @abstractmethod
    def new_cache(self, spec: str) -> Cache:
        """An empty cache. A model's first may have to calibrate it, though under `budget=auto` that waits."""

    @abstractmethod
    def load_cache(self, source: Source, architecture: Architecture | None = None) -> Cache:
        """Raises StateError unless the state is this model's. An `architecture` saves describing the model again."""

    @abstractmethod
    def step(self, rows: Sequence[tuple[Cache, Sequence[int]]], logits: bool = True) -> np.ndarray:
        """Append each row's ids to its cache -> the logits after each row's last id, float32 [rows, vocab_size].

        Without `logits` the head is skipped, and the result is [rows, 0]. If a step of several rows fails, their
        caches must be dropped.
        """

    @abstractmethod
    def predict(self, rows: Sequence[tuple[Cache, Sequence[int]]], places: Sequence[int]) -> np.ndarray:
        """As `step`, for the logits after any ids. `places` rise, and count among the rows' ids laid end to end."""

    @abstractmethod
    def compile(self) -> None:
        """Decode with a compiled step from now on, which is compiled when it is first needed."""

    @abstractmethod
    def calibrate(self, first_tokens: Callable[[int], list[int]] | None) -> Scores:
        """Measure and keep the retrieval scores, on random tokens or on as many as it asks `first_tokens` for."""

    def calibrator(self, model: Architecture) -> Calibrator:
        """Only a runtime that makes provisional caches needs one."""
        raise NotImplementedError

    def calibrate_for(self, cache: Cache, tokens: int = UNLIMITED) -> None:
        """Calibrates a provisional cache if it could not take so many more tokens exactly. A step does this itself."""
        if cache.memory.needs_calibration(tokens):
            self.calibrator(cache.architecture).calibrate(cache)


def runtime_of(model: Any, tokenizer: Any) -> Runtime:
    """`model` is a runtime already, or a transformers model."""
    if isinstance(model, Runtime):
        return model
    from tieredkv.runtimes.transformers.runtime import TransformersRuntime

    return TransformersRuntime(model, tokenizer)


def vocabulary_of(tokenizer: Any) -> Tokenizer:
    """`tokenizer` itself, or the one that it wraps."""
    if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", tokenizer), Tokenizer):
        raise UnsupportedError(f"a Stream needs a fast tokenizer (a tokenizer.json), not {type(tokenizer).__name__}")
    return backend
