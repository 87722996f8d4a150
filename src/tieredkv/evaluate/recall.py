"""How many planted facts and how much of a text a memory can give back, asked only after all has been read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tieredkv.errors import InputError
from tieredkv.evaluate.asking import Question, ask
from tieredkv.evaluate.facts import Fact, Passage, plant
from tieredkv.evaluate.reader import Model, Reader
from tieredkv.evaluate.tokens import opens_texts

FACTS = 108  # at least
PLACES = 60  # to quote from, at least
SPACING = 113  # tokens for each fact; one takes about 15
SHORTEST = 2 * SPACING


@dataclass(frozen=True)
class Recall:
    name: str
    nbytes: int
    facts: list[Fact]
    recalled: list[bool]  # for each fact, whether greedy decoding gives its whole answer
    quoted: list[int]  # for each place, how many of its QUOTED tokens are predicted, each after the true ones


def facts_in(length: int) -> int:
    """How many facts a passage of `length` tokens holds."""
    if length < SHORTEST:
        raise InputError(f"recall needs at least {SHORTEST} tokens to plant facts in, and there are {length}")
    return min(FACTS, length // SPACING)


def passages_needed(length: int) -> int:
    return -(-FACTS // facts_in(length))


def make_passages(tokenizer: Any, ids: np.ndarray, length: int, trained_length: int, seed: int = 0) -> list[Passage]:
    """Enough passages of `length` tokens for FACTS facts. If `ids` are too few they overlap, with other facts.

    Passages within the trained length are shortened if need be, so that their questions are within it too.
    """
    count, opening = passages_needed(length), int(opens_texts(tokenizer, int(ids[0])))
    starts = np.linspace(opening, min(len(ids), count * length) - length + opening, count, dtype=int).tolist()
    texts = [ids[:opening].tolist() + ids[start : start + length - opening].tolist() for start in starts]

    def planted(tokens: int) -> list[Passage]:
        facts, places = facts_in(length), -(-PLACES // count)
        return [plant(tokenizer, text[:tokens], facts, seed + index, places) for index, text in enumerate(texts)]

    passages = planted(length)
    room = trained_length - max(map(_longest_question, passages))
    return planted(room) if room < length <= trained_length else passages


def measure(
    model: Model, passages: Sequence[Passage], spec: str | None, on_passage: Callable[[], None] = lambda: None
) -> Recall:
    """`spec` None is the model's ordinary cache."""
    recalled: list[bool] = []
    quoted: list[int] = []
    for passage in passages:
        reader = Reader(model, spec, len(passage.ids) + _longest_question(passage))
        reader.prefill(passage.ids)
        hits = ask(reader, _questions(passage))
        recalled += map(all, hits[: len(passage.facts)])
        quoted += map(sum, hits[len(passage.facts) :])
        on_passage()
    return Recall(
        reader.name, reader.nbytes, [fact for passage in passages for fact in passage.facts], recalled, quoted
    )


def _questions(passage: Passage) -> list[Question]:
    return [*passage.facts, *passage.quotations]


def _longest_question(passage: Passage) -> int:
    return max((len(each.question + each.answer) for each in _questions(passage)), default=0)
