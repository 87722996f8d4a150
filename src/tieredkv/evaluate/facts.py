"""Invented facts, planted in a text, and places to quote it from. Both are asked for after it has been read."""

import random
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

from tieredkv.errors import InputError
from tieredkv.evaluate.tokens import plain_tokens

KINDS = ("number", "name", "word")
CUE = QUOTED = 8  # tokens of the text that are given, and that follow them

_TRAITS = (
    "red blue green black white golden silver wooden northern southern broken hidden tiny ancient crooked silent "
    "yellow purple frozen narrow royal empty distant rusty marble copper eastern western lonely famous round"
)
_THINGS = (
    "barge tower lantern cabinet orchard wagon chapel bridge garden cellar windmill harbour tavern piano kennel well "
    "castle library bakery tunnel cottage theatre museum fountain temple stable lighthouse workshop gallery vault "
    "ferry tractor balloon telescope greenhouse factory prison hospital canoe submarine palace barn clock"
)
_FIRST_NAMES = "Agnes Boris Clara Dmitri Elena Farid Greta Hiro Ingrid Jamal Keiko Lars Marta Nadia Omar Priya Rosa"
_SURNAMES = "Abara Brandt Castillo Dufresne Eriksen Fujita Gallo Horvath Ivanov Kowalski Lindqvist Moreau Okafor"
_WORDS = (
    "apple basket candle donkey engine feather glove hammer island jacket kettle ladder mirror needle onion pillow "
    "rabbit saddle tiger umbrella violin wallet butter carpet dragon forest lemon monkey pencil river spider thunder"
)
# Each wording ends just before its answer.
_WORDINGS = {
    "number": (
        "The serial number of the {} is",
        "The {} was registered under the number",
        "In the records, the {} has the number",
        "The number painted on the {} reads",
    ),
    "name": (
        "The owner of the {} is",
        "The {} belongs to a person called",
        "Years ago the {} was bought by",
        "The person who owns the {} goes by the name",
    ),
    "word": (
        "The password for the {} is",
        "To enter the {} one must say the words",
        "The {} is opened with the secret phrase",
        "The secret words that guard the {} are",
    ),
}


@dataclass(frozen=True)
class Fact:
    kind: str
    depth: float  # how far into the passage it stands, from 0 to 1
    question: list[int]  # tokens
    answer: list[int]


@dataclass(frozen=True)
class Quotation:
    depth: float
    question: list[int]  # a blank line, and the cue
    answer: list[int]


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    facts: list[Fact]
    quotations: list[Quotation] = field(default_factory=list)


def plant(tokenizer: Any, text: list[int], count: int, seed: int, places: int = 0) -> Passage:
    """A passage as long as `text`, with `count` facts spread evenly over it, each after the end of a sentence.

    Three facts in four are asked for in the words in which they were told, and the fourth in others. The
    `places` to quote from are spread evenly too, over the text between the facts.
    """
    chance, tokens = random.Random(seed), partial(plain_tokens, tokenizer)

    # The two lists have coprime lengths, so no pair repeats and no word does sooner than it must.
    traits, things = (cycle(chance.sample(words.split(), len(words.split()))) for words in (_TRAITS, _THINGS))
    told = []
    for index in range(count):
        subject = f"{next(traits)} {next(things)}"
        kind = KINDS[(seed + index) % len(KINDS)]
        wording, other = (each.format(subject) for each in chance.sample(_WORDINGS[kind], 2))
        answer, cue = _answer(kind, chance), "\n\n" + (wording if index % 4 else other)
        question = tokens(cue)
        told.append((kind, tokens(f" {wording} {answer}."), question, tokens(f"{cue} {answer}")[len(question) :]))
    chance.shuffle(told)

    room = len(text) - sum(len(sentence) for _, sentence, _, _ in told)
    if room < count:
        raise InputError(f"with this tokenizer, {count} facts leave no room for text in {len(text):,} tokens")
    ids: list[int] = []
    facts, used, planted = [], 0, set[int]()
    for index, (kind, sentence, question, answer_ids) in enumerate(told):
        earliest = max(used, int((index + chance.random()) / count * room), 1)
        nearby = range(earliest, min(room, earliest + room // count // 2))
        place = next((at for at in nearby if tokenizer.decode(text[at - 1 : at]).endswith((".", "\n"))), earliest)
        ids += text[used:place]
        facts.append(Fact(kind, len(ids) / len(text), question, answer_ids))
        planted.update(range(len(ids), len(ids) + len(sentence)))
        ids += sentence
        used = place
    ids += text[used:room]

    starts = range(1, len(ids) - CUE - QUOTED + 1)  # the first token may be a special one
    clear = [start for start in starts if planted.isdisjoint(range(start, start + CUE + QUOTED))] or starts
    chosen = (clear[int((index + chance.random()) / places * len(clear))] for index in range(places))
    quotations = [
        Quotation(at / len(ids), tokens("\n\n") + ids[at : at + CUE], ids[at + CUE : at + CUE + QUOTED])
        for at in chosen
    ]
    return Passage(ids, facts, quotations)


def _answer(kind: str, chance: random.Random) -> str:
    if kind == "number":
        return str(chance.randrange(1000, 100_000))
    if kind == "name":
        return f"{chance.choice(_FIRST_NAMES.split())} {chance.choice(_SURNAMES.split())}"
    return " ".join(chance.sample(_WORDS.split(), 2))
