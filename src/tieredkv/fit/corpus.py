"""The passages that a scorer is fitted on. A full fit takes the model's own writing, and Python's docs and code."""

import argparse
import calendar
import inspect
import json.decoder
import random
import re
import tarfile
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple, Protocol

import numpy as np
from rich.progress import Progress
from tokenizers import Tokenizer

from tieredkv.errors import UnsupportedError
from tieredkv.fit import seeds
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.cache import Cache

PASSAGES, DOCUMENTS = 14, 3  # a passage is a few documents, end to end
LENGTH = 300  # tokens of a document
SNIPPET = 14, 36
NOTE_CHANCE = 0.2  # after each snippet
TOP_K = 200
FIRST_TOKENS = 4000  # the most that a first calibration reads, quotations included
FIRST_PASSAGES = 2  # at most, for a model that cannot read so many tokens at once
SAMPLE = Path(__file__).with_name("sample.txt")  # invented prose, chat, code and records, for a first calibration
LEAST_TEXT = 32  # tokens of a passage

Encode = Callable[[str], list[int]]


class Writer(Protocol):
    """The part of a Runtime that a full fit needs, since it also has the model write."""

    name: str
    vocabulary: Tokenizer

    @property
    def has_chat_template(self) -> bool: ...
    @property
    def end_tokens(self) -> list[int]: ...
    @property
    def special_tokens(self) -> dict[int, str]: ...
    @property
    def norms(self) -> str: ...
    def render_chat(self, messages: Sequence[Mapping[str, Any]], tools: None, /) -> str: ...
    def new_cache(self, spec: str) -> Cache: ...
    def step(self, rows: Sequence[tuple[Cache, Sequence[int]]], logits: bool = True) -> np.ndarray: ...


class Passage(NamedTuple):
    text: list[int]
    quotations: list[int]  # all of the text again, as snippets in another order


def first_passages(model: Architecture, vocabulary: Tokenizer, vocab_size: int, texts: Sequence[str]) -> list[Passage]:
    """From the `texts`, and then from our sample. One long passage best tells the heads that look far from the rest."""
    chance, room = random.Random(0), min(FIRST_TOKENS, model.longest_text)
    count = min(FIRST_PASSAGES, FIRST_TOKENS // room)

    def encode(text: str) -> list[int]:
        return [token for token in vocabulary.encode(text, add_special_tokens=False).ids if token < vocab_size]

    length = min(LENGTH, room // 2)
    given = _stretches(texts, -(-count * room // 2 // length), length, encode)
    ids = [*chain(*given), *encode(SAMPLE.read_text("utf-8"))][: count * room // 2]
    if len(ids) < count * LEAST_TEXT:
        raise UnsupportedError("no scorer can be fitted, since the tokenizer makes too few tokens of the text")
    documents = [ids[len(ids) * index // count : len(ids) * (index + 1) // count] for index in range(count)]
    words = _words(vocabulary, documents)
    return [_passage([each], words, vocabulary, encode, room, chance) for each in documents]


def passages(runtime: Writer, model: Architecture, texts: Sequence[str], seed: int, bar: Progress) -> list[Passage]:
    chance, room = random.Random(seed), model.longest_text

    def encode(text: str) -> list[int]:
        return runtime.vocabulary.encode(text, add_special_tokens=False).ids

    length, wanted = min(LENGTH, room // (3 * DOCUMENTS)), PASSAGES * DOCUMENTS
    documents = _stretches(texts, wanted, length, encode)
    if missing := wanted - len(documents):
        manual = [text for text in topics.values() if len(text) > 3000]
        code = [inspect.getsource(module)[-12_000:] for module in (argparse, calendar, json.decoder, tarfile)]
        found = [encode(text[200:3000])[:length] for text in chance.sample(manual, 6) + code]
        openings = [*seeds.OPENINGS, *(_chat(runtime, request) for request in seeds.REQUESTS)]
        chosen = chance.sample([*found, *openings], missing)
        started = [encode(each)[: length // 2] for each in chosen if isinstance(each, str)]
        documents += [each for each in chosen if isinstance(each, list)] + _written(runtime, started, length, seed, bar)
    chance.shuffle(documents)

    words, firsts = _words(runtime.vocabulary, documents), range(0, wanted, DOCUMENTS)
    return [_passage(documents[at : at + DOCUMENTS], words, runtime.vocabulary, encode, room, chance) for at in firsts]


def _words(vocabulary: Tokenizer, documents: list[list[int]]) -> list[str]:
    return sorted(set(re.findall(r"\b[^\W\d_]{4,12}\b", " ".join(vocabulary.decode_batch(documents))))) or ["a"]


def _passage(
    documents: list[list[int]],
    words: list[str],
    vocabulary: Tokenizer,
    encode: Encode,
    room: int,
    chance: random.Random,
) -> Passage:
    """With its quotations it has at most `room` tokens. Notes made of `words` are strewn through it."""
    start, gap = vocabulary.encode("").ids[:1], encode("\n\n")
    rest = [token for each in documents for token in each + gap]
    snippets: list[list[int]] = []
    while rest and sum(map(len, snippets)) < room // 2:
        size = chance.randrange(*SNIPPET)
        snippets, rest = [*snippets, rest[:size]], rest[size:]
        snippets += [encode(_note(words, chance))] * (chance.random() < NOTE_CHANCE)
    text = [*start, *chain(*snippets)][: room // 2]
    quotations = list(chain(*(gap + each for each in chance.sample(snippets, len(snippets)))))
    return Passage(text, quotations[: room - len(text)])


def _stretches(texts: Sequence[str], most: int, length: int, encode: Encode) -> list[list[int]]:
    """Spread evenly over the texts, of which only what is used is tokenised."""
    whole, characters = "\n\n".join(texts), 4 * length
    count = min(most, -(-len(whole) // characters))
    found = (encode(whole[len(whole) * index // count :][: 2 * characters])[:length] for index in range(count))
    return [ids for ids in found if ids]


def _chat(runtime: Writer, request: str) -> str:
    if runtime.has_chat_template:
        return runtime.render_chat([{"role": "user", "content": request}], None)
    return f"User: {request}\nAssistant:"


def _written(runtime: Writer, openings: list[list[int]], length: int, seed: int, bar: Progress) -> list[list[int]]:
    """Each opening, continued by sampling."""
    start, generator = runtime.vocabulary.encode("").ids[:1], np.random.default_rng(seed)
    empty, banned = runtime.new_cache(f"sink:4,{length}"), [*runtime.special_tokens, *runtime.end_tokens]
    caches, unread = [empty.emptied() for _ in openings], [start + each for each in openings]
    for _ in bar.track(range(length - min(map(len, openings), default=length)), description="Writing sample texts"):
        logits = runtime.step(list(zip(caches, unread, strict=True)))
        logits[:, [token for token in banned if token < logits.shape[1]]] = -np.inf
        likeliest = np.argpartition(-logits, min(TOP_K, logits.shape[1]) - 1)[:, :TOP_K]
        # With Gumbel noise added, the greatest logit is a sample of their softmax.
        noisy = np.take_along_axis(logits, likeliest, 1) + generator.gumbel(size=likeliest.shape)
        unread = np.take_along_axis(likeliest, noisy.argmax(1, keepdims=True), 1).tolist()
        openings = [each + token for each, token in zip(openings, unread, strict=True)]
    return [each[:length] for each in openings]


def _note(words: list[str], chance: random.Random) -> str:
    first, second, *pair = chance.choices(words, k=4)
    values = chance.randrange(100, 10 ** chance.randrange(3, 8)), " ".join(pair).title(), " ".join(pair).lower()
    return chance.choice(seeds.NOTES).format(first.lower(), second.lower(), chance.choice(values))
