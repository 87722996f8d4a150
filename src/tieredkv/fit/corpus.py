"""The passages that a scorer is fitted on. By default: the model's own writing, and Python's docs and code."""

import argparse
import calendar
import inspect
import json.decoder
import random
import re
import tarfile
from collections.abc import Callable, Sequence
from itertools import chain
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

from tieredkv.errors import UnsupportedError
from tieredkv.fit import seeds
from tieredkv.memory.architecture import Architecture
from tieredkv.runtimes.base import Runtime

PASSAGES, DOCUMENTS = 14, 3  # a passage is a few documents, end to end
LENGTH = 300  # tokens of a document
SNIPPET = 14, 36
NOTE_CHANCE = 0.2  # after each snippet
TOP_K = 200
SHORTEST_MODEL = 256  # tokens


class Passage(NamedTuple):
    text: list[int]
    quotations: list[int]  # all of the text again, as snippets in another order


def passages(runtime: Runtime, model: Architecture, texts: Sequence[str], seed: int, bar: Progress) -> list[Passage]:
    chance, room = random.Random(seed), min(model.limit, runtime.trained_length)
    if room < SHORTEST_MODEL:
        raise UnsupportedError(f"a scorer needs a model that reads at least {SHORTEST_MODEL} tokens, not {room}")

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

    words = sorted(set(re.findall(r"\b[^\W\d_]{4,12}\b", " ".join(runtime.vocabulary.decode_batch(documents))))) or [
        "a"
    ]
    start, gap, result = runtime.vocabulary.encode("").ids[:1], encode("\n\n"), []
    for first in range(0, wanted, DOCUMENTS):
        rest = [token for each in documents[first : first + DOCUMENTS] for token in each + gap]
        snippets: list[list[int]] = []
        while rest:
            size = chance.randrange(*SNIPPET)
            snippets, rest = [*snippets, rest[:size]], rest[size:]
            snippets += [encode(_note(words, chance))] * (chance.random() < NOTE_CHANCE)
        text = [*start, *chain(*snippets)][: room // 2]
        quotations = list(chain(*(gap + each for each in chance.sample(snippets, len(snippets)))))
        result.append(Passage(text, quotations[: room - len(text)]))
    return result


def _stretches(texts: Sequence[str], most: int, length: int, encode: Callable[[str], list[int]]) -> list[list[int]]:
    """Spread evenly over the texts, of which only what is used is tokenised."""
    whole, characters = "\n\n".join(texts), 4 * length
    count = min(most, -(-len(whole) // characters))
    found = (encode(whole[len(whole) * index // count :][: 2 * characters])[:length] for index in range(count))
    return [ids for ids in found if ids]


def _chat(runtime: Runtime, request: str) -> str:
    if runtime.has_chat_template:
        return runtime.render_chat([{"role": "user", "content": request}], None)
    return f"User: {request}\nAssistant:"


def _written(runtime: Runtime, openings: list[list[int]], length: int, seed: int, bar: Progress) -> list[list[int]]:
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
