"""A model that reads and writes text of any length."""

import copy
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch

from tieredkv import hf
from tieredkv.errors import InputError, StateError
from tieredkv.memory.files import read_header
from tieredkv.spec import DEFAULT
from tieredkv.stream.decoder import Decoder
from tieredkv.stream.encoder import Encoder
from tieredkv.stream.sampling import Sampler, is_count

CHUNK = 256  # tokens in one forward, which bounds the activations
RECENT = 1024  # tokens that the repetition penalties look back over
_NOTE = "stream"
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Stream:
    """Feeds text to a model and generates from it, in constant memory.

    The last few tokens always wait outside the cache: later text may change them, and
    `generate` reads them to get its first prediction.
    """

    def __init__(self, model: Any, tokenizer: Any, spec: str = DEFAULT) -> None:
        self._set_up(model, tokenizer)
        self.cache = hf.attach(model, spec)

    def _set_up(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer)
        self._decoder = Decoder(tokenizer)
        self._unread: list[int] = []  # settled, but not yet through the model
        self._recent: deque[int] = deque(maxlen=RECENT)
        self._opening = True  # all the text so far is pinned

    @property
    def tokens(self) -> int:
        """The tokens fed and generated so far, with those that still wait outside the cache."""
        return self.cache.tokens_seen + len(self._unread) + len(self._encoder.peek())

    @property
    def last_token(self) -> int | None:
        """The id that the stream ends with, which tells whether `generate` stopped at an end token."""
        ids = self._encoder.peek() or self._unread
        return ids[-1] if ids else None

    def feed(self, text: str | Iterable[str], *, pin: bool = False, markup: bool = False) -> None:
        """Read more text. How it is cut into calls and items does not change its tokens.

        With `pin` it stays exact for good, within the budget; only the opening of a stream can be pinned.
        With `markup` the special tokens that it spells count as such, as in the output of a chat template.
        """
        pieces = _checked(text)
        if pin:
            self._pin(pieces, markup)
            return
        for piece in pieces:
            if self._is_empty() and not markup:
                self._unread += self._encoder.first_tokens
            self._opening = False
            self._decoder.reset()
            for ids in self._encoder.push(piece, markup):
                self._unread += ids
                while len(self._unread) > CHUNK:
                    self._forward(CHUNK)
        if not self._opening:
            self._unread += self._encoder.settle()
            self._read(leave=1)

    def generate(self, max_new_tokens: int = 256, **options: Any) -> Iterator[str]:
        """Yield the continuation in pieces of whole characters, up to an end token or `max_new_tokens`.

        Greedy unless `do_sample=True`. The options are transformers': temperature, top_k, top_p, min_p, typical_p,
        repetition_penalty, no_repeat_ngram_size, min_new_tokens, eos_token_id and suppress_tokens.
        What is generated becomes part of the stream, and the iterator can be dropped at any point.
        """
        if not is_count(max_new_tokens):
            raise InputError(f"max_new_tokens must be a whole number, 0 or more, not {max_new_tokens!r}")
        sampler = Sampler(self.model.generation_config, options)
        if self.last_token is None:
            raise InputError("there is nothing to read: feed some text before generating")
        return self._pieces(max_new_tokens, sampler)

    def save(self, path: str | os.PathLike[str], notes: dict[str, str] | None = None) -> None:
        """Write the cache and the waiting text to one file, atomically. The stream does not change."""
        state = {
            "tail": self._encoder.tail,
            "at_start": self._encoder.at_start,
            "unread": self._unread,
            "recent": list(self._recent),
            "opening": self._opening,
            "held": self._decoder.held,
            "shown": self._decoder.shown,
        }
        self.cache.save(path, notes={**(notes or {}), _NOTE: json.dumps(state)})

    @classmethod
    def load(cls, model: Any, tokenizer: Any, path: str | os.PathLike[str]) -> Self:
        """Continue from a file that a stream or a cache saved."""
        stream = cls.__new__(cls)
        stream._set_up(model, tokenizer)
        stream.cache = hf.load(model, path)
        stream._opening = stream._encoder.at_start = stream.cache.tokens_seen == 0
        if note := read_header(path).notes.get(_NOTE):
            try:
                state = json.loads(note)
                stream._encoder.tail, stream._encoder.at_start = state["tail"], state["at_start"]
                stream._decoder.held, stream._decoder.shown = state["held"], state["shown"]
                stream._unread, stream._opening = state["unread"], state["opening"]
                stream._recent.extend(state["recent"])
            except (ValueError, KeyError, TypeError):
                raise StateError(f"{path} has a note named {_NOTE!r} that no Stream wrote") from None
        return stream

    def _is_empty(self) -> bool:
        return self._opening and not self._unread and not self._encoder.tail

    def _pin(self, pieces: Iterator[str], markup: bool) -> None:
        """Nothing goes through the model yet, since only an empty cache can pin and more may follow."""
        if not self._opening:
            raise InputError("only the opening of a stream can be pinned: feed it before any other text")
        # Work on copies, so that a refusal changes nothing, and ask early, so that it comes quickly.
        encoder, unread, trial = copy.copy(self._encoder), list(self._unread), self.cache.fork()
        for piece in pieces:
            if not unread and not encoder.tail and not markup:
                unread += encoder.first_tokens
            for ids in encoder.push(piece, markup):
                unread += ids
                trial.pin(len(unread))
        if count := len(unread) + len(encoder.peek()):
            self.cache.pin(count)
        self._encoder, self._unread = encoder, unread

    def _pieces(self, count: int, sampler: Sampler) -> Iterator[str]:
        for step in range(count):
            self._opening = False
            self._unread += self._encoder.finish()
            token = sampler.choose(self._read(leave=0), self._recent, step)
            self._unread.append(token)
            self._encoder.follow(token)
            if token in sampler.stops:
                self._decoder.reset()
                return
            if piece := self._decoder.push(token):
                yield piece

    def _read(self, leave: int) -> Any:
        """Returns the logits after the last token read, if any was."""
        logits = None
        while len(self._unread) > leave:
            logits = self._forward(min(CHUNK, len(self._unread) - leave))
        return logits

    @torch.no_grad()
    def _forward(self, count: int) -> torch.Tensor:
        ids = self._unread[:count]
        embeddings = self.model.get_input_embeddings().weight
        if max(ids) >= len(embeddings):
            raise InputError(f"the tokenizer is not this model's: it gave id {max(ids)} of {len(embeddings)}")
        seen = self.cache.tokens_seen
        try:
            inputs = torch.tensor([ids], device=hf.input_device(self.model))
            cache = hf.cache_argument(self.model, self.cache)
            return self.model(inputs, use_cache=True, logits_to_keep=1, **cache).logits[:, -1]
        finally:
            # Go by the cache: Ctrl-C can come after the last layer has taken the tokens.
            if self.cache.tokens_seen > seen:
                self._recent.extend(ids)
                del self._unread[:count]


def _checked(text: str | Iterable[str]) -> Iterator[str]:
    """The pieces of `text` that are not empty, each whole or refused."""
    for piece in text if isinstance(text, Iterable) and not isinstance(text, str | bytes) else [text]:
        if not isinstance(piece, str):
            raise InputError(f"feed takes a string or an iterable of strings, not {type(piece).__name__}")
        if _SURROGATE.search(piece):
            raise InputError("the text is not valid Unicode: it holds a lone surrogate")
        if piece:
            yield piece
