"""A question as search terms, and what kind of question it is. The cues are English, with a little Chinese."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from tieredkv.archive import words
from tieredkv.archive.passage import ASSISTANT, USER
from tieredkv.archive.words import STOP_WORDS

MOST_TERMS = 64  # of a long message, the last ones
LONGEST_QUESTION = 1000  # characters. A longer message holds a text as well as a question

_HIRAGANA = re.compile("[\u3041-\u309f]+")
_JOINED_WORDS = re.compile(r"\w+(?:[-./:@]\w+)*")
# These frame a question. The passage that answers it may well do without them.
_FRAMING_WORDS = """
    answer before briefly called describe document earlier exactly explain file give kind know long many mean mention
    mentioned more much name named now once one only repeat said say says sentence show sort summarise summarize text
    told word words"""
_FRAMING = frozenset(_FRAMING_WORDS.split())
_POINTS_BACK = re.compile(
    r"^\W*(?:and|but|so|what about|how about)\b|[他她它]|それ|その|"
    r"\b(?:he|her|him|his|it|its|she|that|their|them|then|there|these|they|this|those)\b",
    re.IGNORECASE,
)
_YOU_SAID = re.compile(r"\b(?:did you|you (?:\w+ed|said|told|wrote|gave|made|chose))\b", re.IGNORECASE)
FIRST_PERSON = re.compile(r"\b(?:I|[Mm]y)\b(?![/.])")
_HOW_TO = re.compile(r"\b(?:how do|can|could|should|shall|must|if) (?:I|we)\b|\bI need\b", re.IGNORECASE)
_SEVERAL = re.compile(
    r"\b(?:wh(?:at|ich) (?:\w+ ){0,3}?(?:\w+[^s\W]s (?:do|does|did|has|have)|are|were)|how many times|both|list)\b",
    re.IGNORECASE,
)
_TAKES_BACK = re.compile(
    r"\W*(?:actually|correction|sorry|oops|wait|no,|scratch that|make that|i meant)", re.IGNORECASE
)
_ONLY_ENGLISH = frozenset(["the", "what", "which", "who", "when", "where", "why", "how", "does", "did"])
# Question words and the like of other languages, which are no English words.
_FOREIGN_WORDS = """
    wie wer wo wann warum welche welcher welches ist sind der das dem ein eine und ich viel wat waar hoe welke het
    een wanneer qui que quel quelle quels quelles quand où combien pourquoi est sont les une qué quién cuál cuándo dónde
    cómo cuánto cuánta quem qual quando onde quanto chi che cosa quale è é kto kiedy gdzie ile jaki jaka jakie czy
    кто что когда где какой какая какое какие каков какова сколько почему как это"""
_FOREIGN = frozenset(_FOREIGN_WORDS.split())
_CREATIVE = re.compile(
    r"\W*(?:(?:please|now|can you|could you|would you)\W+)*(?:write|compose|create|make up|invent|give|tell)"
    r"(?: me| us)? (?:an?|another|some|one|two|three)(?: [\w-]+){0,3}? "
    r"(?:poem|haiku|limerick|sonnet|song|rap|rhyme|verse|story|tale|fable|joke|pun|riddle)s?(?<!user story)"
    r"(?: (?:about|on|of|for|in|with|to|that|where|please)\b|[^\w ]|\s*$)",
    re.IGNORECASE,
)
_OURS = re.compile(
    r"\b(?:my|our|this|these|about us|based on|(?:from|by) the|documents?|files?|notes|(?:I|you|we) (?:told|wrote))\b",
    re.IGNORECASE,
)
_PLACES = {
    "first": 1,
    "second": 2,
    "third": 3,
    "fourth": 4,
    "fifth": 5,
    "last": -1,
    "previous": -1,
    "start": 1,
    "beginning": 1,
}
_PLACE, _SAID = "|".join(_PLACES), "(?:ask|asked|say|said|tell|told|write|wrote|send|sent)"
_TURN = re.compile(
    rf"\b(?:(?:my|your) (?:very )?(?:{_PLACE}) (?:question|message|prompt|request|answer|reply|response)|"
    rf"(?:{_PLACE}) (?:thing|question|message)\b.{{0,12}}?\b(?:I|you) (?:ever )?{_SAID}|"
    rf"(?:I|you) (?:{_PLACE}) {_SAID}|(?:I|you) {_SAID}\b.{{0,24}}?\b(?:{_PLACE}))\b",
    re.IGNORECASE,
)
_OF_A_TURN = words.stems("conversation chat today exactly repeat quote word back")


class Term(NamedTuple):
    words: str  # as the index takes them, to be found side by side
    share: float = 1.0  # of a word's weight
    is_name: bool = False  # written as a name, a number or an identifier is
    is_bonus: bool = False  # a passage lacks nothing without it
    spelling: str = ""  # of a single word, as it was written


def terms(question: str) -> list[Term]:
    found: list[Term] = []
    for sentence in words.sentences(words.plain(question)):
        for number, run in enumerate(words.UNSPACED_RUN.split(sentence)):
            found += _unspaced_terms(run) if number % 2 else _spaced_terms(run)
    if not words.WORD.search(question):  # beside words they only set the tone
        found = [Term(word) for word in words.emoji(question)]
    return unique(found)


def unique(found: Iterable[Term]) -> list[Term]:
    return list({term.words.casefold(): term for term in found}.values())[-MOST_TERMS:]


def is_long(message: str) -> bool:
    return len(message) > LONGEST_QUESTION


def question_of(message: str) -> str | None:
    """The message, or of a long one the part that asks, at its end or its start. None if no part does."""
    if not is_long(message):
        return message
    end, start = message.rstrip()[-LONGEST_QUESTION:], message.lstrip()[:LONGEST_QUESTION]
    cut, *last = end.split("\n\n")
    first, is_whole, _ = start.partition("\n\n")
    sentences = " ".join(each.strip() for each in words.sentences(cut)[-3:])
    return next(filter(asks, [*last[:-3:-1], first if is_whole else "", "" if last else sentences]), None)


def asks(message: str) -> bool:
    return bool(words.told_and_asked(message)[1])


def is_english(question: str) -> bool:
    """Whether common English words make up a good part of it, as they do of nearly any English sentence."""
    used = words.words_of(question)
    common = [word for word in used if word in STOP_WORDS and word.isascii() and len(word) > 1]
    return (3 * len(common) > len(used) and _FOREIGN.isdisjoint(used)) or not _ONLY_ENGLISH.isdisjoint(common)


def is_creative(message: str) -> bool:
    """Whether it asks for a poem, a joke or the like, and names nothing that would have to be looked up."""
    return bool(_CREATIVE.match(message)) and not (_OURS.search(message) or any(t.is_name for t in terms(message)))


def follows_up(question: str) -> bool:
    """Whether it leans on the turn before, as "And when was that?" does."""
    own = [term for term in terms(question) if not term.is_bonus]
    return (not own or (len(own) <= 3 and points_back(question))) and asks(question)


def points_back(question: str) -> bool:
    """Whether it has a word such as "she" or "that", and no name of its own for that word to mean."""
    return bool(_POINTS_BACK.search(question)) and not any(term.is_name for term in terms(question))


def speaker_meant(question: str) -> str | None:
    """The assistant, if it is about what that said, or else the user if it is about them."""
    if _YOU_SAID.search(question):
        return ASSISTANT
    rest, is_how_to = _HOW_TO.subn("", question)  # "How do I reset my password?" is about the product
    return USER if re.search(r"\bI\b" if is_how_to else r"(?i)\b(?:I|my|our)\b", rest) else None


def asks_for_several(question: str) -> bool:
    """Whether its answer may be spread over many passages, as for "Which books has she read?"."""
    return bool(_SEVERAL.search(question))


def takes_back(message: str) -> bool:
    """Whether it begins as a correction of the message before."""
    return bool(_TAKES_BACK.match(message))


def turn_named(question: str) -> tuple[int, str] | None:
    """The number of the message that it asks for by its place, from 1 or back from -1, and who wrote that."""
    if not (match := _TURN.search(question)) or words.stems(question) - words.stems(match[0]) - _OF_A_TURN:
        return None
    said = match[0].lower()
    number = next(number for place, number in _PLACES.items() if place in said)
    return number, USER if re.search(r"\b(?:i|my)\b", said) else ASSISTANT


def _spaced_terms(sentence: str) -> list[Term]:
    found, before = [], ""
    for number, joined in enumerate(words.matches(_JOINED_WORDS, sentence)):
        parts = words.matches(words.WORD, joined)
        if len(parts) > 1:  # such as max_new_tokens or INV-2041
            is_identifier = "-" not in joined or any(map(str.isdigit, joined))
            found.append(Term(words.folded(" ".join(parts)), is_name=is_identifier, is_bonus=True))
        for word in parts:
            is_capital = word != word.lower() and (number > 0 or not word.istitle())
            is_quoted = len(parts) > 1 and "-" not in joined  # as `get` and `all` are in `Queue.get_all`
            if word.casefold() in STOP_WORDS and not (is_quoted or (is_capital and len(word) > 1)):
                before = ""
                continue
            form, is_name = words.folded(word), is_capital or any(map(str.isdigit, word))
            is_slight = word.lower() in STOP_WORDS or (len(word) == 1 and word.isascii() and word.isalpha())
            is_framing = not is_name and (word.lower() in _FRAMING or word.lower() in _FOREIGN)
            if not is_quoted and (is_slight or is_framing):
                found.append(Term(form, 0.5, is_bonus=True))
            else:
                found.append(Term(form, is_name=is_name, spelling=word))
            if word.isascii() and (humps := words.humps(word)) != word:
                found.append(Term(humps, 0.3, is_bonus=True))
            if before and word is parts[0]:
                found.append(Term(f"{before} {form}", 0.3, is_bonus=True))
            before = form
    return found


def _unspaced_terms(run: str) -> list[Term]:
    """Most words are two characters or more. Hiragana mostly spells grammar."""
    pairs = [pair for pair in pairwise(run) if "".join(pair) not in STOP_WORDS]
    found = [Term(" ".join(pair), 0.1 if any(map(_is_grammar, pair)) else 0.6) for pair in pairs]
    return found + [Term(each, 0.25 if len(run) > 1 else 1.0) for each in run if not _is_grammar(each)]


def _is_grammar(character: str) -> bool:
    return character in STOP_WORDS or bool(_HIRAGANA.match(character))
