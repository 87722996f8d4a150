"""Made-up facts in a long text, each with a question that shares little with it but its subject."""

import random
from dataclasses import dataclass
from itertools import cycle

# The first half name their subject. The rest describe it in everyday words, which the text around may use too.
FORMS = [
    ("The access code for the {name} vault is {number}.", "Which number opens the {name} vault?"),
    ("Doctor {name} was born in the town of {word}.", "Where does Doctor {name} come from?"),
    ("The {name} bridge was designed by {word}.", "Who was the architect of the {name} bridge?"),
    ("Captain {name} paid {number} crowns for the schooner.", "What did Captain {name}'s ship cost?"),
    ("The {name} observatory employs {number} people.", "How large is the staff at the {name} observatory?"),
    ("Mrs {name} owns a parrot called {word}.", "What is the name of Mrs {name}'s bird?"),
    ("Project {name} was cancelled by {word} last spring.", "Who put an end to project {name}?"),
    ("The {name} library holds {number} manuscripts.", "How many handwritten works does the {name} library have?"),
    ("The password for the {thing} is {word}.", "What do I type to log in to the {thing}?"),
    ("The {thing} was purchased for {number} dollars.", "How much did the {thing} cost?"),
    ("The {thing} is maintained by {word}.", "Who looks after the {thing}?"),
    ("The {thing} weighs {number} kilograms.", "How heavy is the {thing}?"),
    ("The {thing} was manufactured in {word}.", "Where was the {thing} made?"),
    ("The serial number of the {thing} is {number}.", "Which digits identify the {thing}?"),
    ("The {thing} was donated by {word}.", "Who gave us the {thing}?"),
    ("The {thing} is insured for {number} pounds.", "How much cover does the {thing} have?"),
]
_PLACES = ["harbour", "orchard", "kitchen", "school", "north", "garden", "station", "village", "cellar", "tower"]
_THINGS = ["pump", "clock", "printer", "boiler", "crane", "organ", "server", "engine", "scale", "furnace"]
_SOURCE_LENGTH = 100_000  # characters


@dataclass(frozen=True)
class Fact:
    statement: str
    question: str
    answer: str
    source: str
    is_named: bool


def haystack(texts, tokenizer, tokens):
    """Sources of `tokens` tokens in all, by name. The texts are used again if they run out."""
    stretches = [text[at : at + _SOURCE_LENGTH] for text in texts for at in range(0, len(text), _SOURCE_LENGTH)]
    sources = {}
    for stretch in cycle(stretches):
        ends = [end for _, end in tokenizer.encode(stretch).offsets][:tokens]
        sources[f"part-{len(sources):02}.txt"] = stretch[: max(ends)]
        if not (tokens := tokens - len(ends)):
            break
    return sources


def plant(sources, count, seed):
    """Each fact goes between two lines, in the run of the text."""
    rng, facts = random.Random(seed), []
    things = rng.sample([f"{place} {thing}" for place in _PLACES for thing in _THINGS], count)
    for (statement, question), thing in zip(cycle(FORMS), things, strict=False):
        values = {"name": _word(rng), "word": _word(rng), "number": str(rng.randrange(1000, 9999)), "thing": thing}
        answer, source = values["number" if "{number}" in statement else "word"], rng.choice(list(sources))
        facts.append(Fact(statement.format(**values), question.format(**values), answer, source, "{name}" in question))
        text = sources[source]
        at = text.rfind("\n", 0, rng.randrange(len(text))) + 1
        sources[source] = f"{text[:at]}{facts[-1].statement}\n{text[at:]}"
    return facts


def _word(rng):
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).title() + rng.choice("nrlk")
