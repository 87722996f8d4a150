"""Invented facts, planted in a text, to be asked for after it has been read."""

import random
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from tieredkv.errors import InputError

KINDS = ("number", "name", "word")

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
class Passage:
    ids: list[int]
    facts: list[Fact]


def plant(tokenizer: Any, text: list[int], count: int, seed: int) -> Passage:
    """A passage as long as `text`, with `count` facts spread evenly over it, each after the end of a sentence.

    Three facts in four are asked for in the words in which they were told, and the fourth in others.
    """
    chance = random.Random(seed)

    def tokens(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False).input_ids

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
    facts, used = [], 0
    for index, (kind, sentence, question, answer_ids) in enumerate(told):
        earliest = max(used, int((index + chance.random()) / count * room), 1)
        nearby = range(earliest, min(room, earliest + room // count // 2))
        place = next((at for at in nearby if tokenizer.decode(text[at - 1 : at]).endswith((".", "\n"))), earliest)
        ids += text[used:place]
        facts.append(Fact(kind, len(ids) / len(text), question, answer_ids))
        ids += sentence
        used = place
    return Passage(ids + text[used:room], facts)


def _answer(kind: str, chance: random.Random) -> str:
    if kind == "number":
        return str(chance.randrange(1000, 100_000))
    if kind == "name":
        return f"{chance.choice(_FIRST_NAMES.split())} {chance.choice(_SURNAMES.split())}"
    return " ".join(chance.sample(_WORDS.split(), 2))
