"""Tells whether a finished answer rests on the passages that were shown, and on which. It runs no model.

An answer does if it says something that they say, if they have each of its names and numbers, and if the passages
that it draws on are about what was asked. The last catches a near miss, such as another product's warranty.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from tieredkv.archive import outline, query, words
from tieredkv.archive.cutting import sentence_ends
from tieredkv.archive.passage import ASSISTANT, Passage
from tieredkv.archive.ranking import Hit
from tieredkv.session import numbers

FOUND = 0.5  # of the words that a sentence adds to the question, which must be in the passages
# A passage is to the point if it has this share of the question's words, by weight, or gets this logit of the reranker.
COVERAGE, LOGIT = 0.75, 1.0
LOOSE_COVERAGE, LOOSE_LOGIT = 0.5, -6.0  # for a message, which tells in other words; the first also with no reranker
MOST_QUOTES = 3  # of a passage

_DECLINES = re.compile(
    r"\b(?:I (?:do not|don't|cannot|can't|could not|couldn't|am not able to|am unable to|'m unable to) "
    r"(?:know|have|find|see|tell|answer|say|provide|determine)|"
    r"(?:documents?|passages?|texts?|context|sources?|information|excerpts?|files?)(?: \w+)? "
    r"(?:do|does|did)(?: not|n't) (?:say|tell|mention|specify|state|contain|provide|include|give)|"
    r"(?:is|are|was) not (?:\w+ly )?(?:mentioned|specified|stated|provided|given)|no (?:information|mention)\b)",
    re.IGNORECASE,
)
_AGREES = re.compile(r"\W*(?:yes|no)\b", re.IGNORECASE)
_NUMBERING = re.compile(r"^\W*(?:step )?(\d{1,2})[.):]\s", re.IGNORECASE | re.MULTILINE)
_IDENTIFIER = re.compile(r"[A-Z]\w*[- ]?\d[\d.]*|\d{3,}")
_TOKEN = re.compile(r"[^\W_]+(?:_+[^\W_]+|(?<=\w\w)\.[a-z]{2,})*")
_BREAK = re.compile(r"""[:"“(|]|\s[-–—*]\s""")  # after which a capital tells no more than at the start of a sentence
_FRAMING = words.stems(
    "answer based context document information mention mentioned passage provided question specifically state text"
)


class Evidence(NamedTuple):
    question: str
    passages: Sequence[Passage]  # best first
    hits: Sequence[Hit]  # from which they were made
    count_tokens: Callable[[str], int]

    def cited(self, answer: str) -> list[Passage]:
        """Best first. With none, the answer is not supported."""
        answer = words.plain(answer).replace("’", "'")
        if (numbering := _NUMBERING.search(answer)) and numbering[1] == "1":
            answer = _NUMBERING.sub("", answer)
        sentences, asked = words.sentences(answer), _facts(self.question)
        known = {passage: _known(passage) for passage in self._usable()}
        everything, particulars = set[str]().union(*known.values()), self._particulars(answer)
        if not sentences or _DECLINES.search(sentences[0]) or not particulars <= everything:
            return []
        claimed = asked & everything if _AGREES.match(answer) else set()  # "Yes" says the question's own words
        for added in (_facts(sentence) - asked - _FRAMING for sentence in sentences):
            if len(added & everything) >= FOUND * len(added) or added & particulars:
                claimed |= added & everything
        apt = [passage for passage in known if self._is_to_the_point(passage) and known[passage] & claimed]
        if not apt:
            return []
        # One that is to the point must give a name or a number of the answer, if that has any. Others can add to it.
        new = claimed & particulars - asked
        cited = [max(apt, key=lambda each: (len(known[each] & new), len(known[each] & claimed)))]
        if (new and not new & known[cited[0]]) or not _identifiers(self.question) <= known[cited[0]]:
            return []
        left = (claimed | particulars) - known[cited[0]]
        for passage in known:
            if known[passage] & left & particulars or len(known[passage] & left) > 3:
                cited.append(passage)
                left -= known[passage]
        return [passage for passage in known if passage in cited]

    def _usable(self) -> list[Passage]:
        """Beside other text, the model's own earlier words are no source, unless it is asked what it said."""
        others = [passage for passage in self.passages if passage.speaker != ASSISTANT]
        has_documents = any(not passage.speaker for passage in others)
        return others if has_documents and query.speaker_meant(self.question) != ASSISTANT else list(self.passages)

    def _particulars(self, answer: str) -> set[str]:
        """Its numbers, names and identifiers. A word that begins a sentence is a name unless it is a common one."""
        found = numbers.stated(answer)
        for clause in (each for sentence in words.sentences(answer) for each in _BREAK.split(sentence)):
            for place, word in enumerate(words.matches(_TOKEN, numbers.NUMBER.sub(" and ", clause))):
                is_name = word != word.lower() and len(word) > 1
                if is_name and not place and word.istitle():
                    is_name = word.lower() not in words.STOP_WORDS and self.count_tokens(f" {word.lower()}") > 1
                if is_name or "_" in word or "." in word:
                    found |= words.stems(word) or {word.lower()}
        return found - _FRAMING

    def _is_to_the_point(self, passage: Passage) -> bool:
        for hit in self.hits:
            if hit.passage.overlaps(passage):
                coverage = LOOSE_COVERAGE if passage.speaker or hit.logit is None else COVERAGE
                logit = LOOSE_LOGIT if passage.speaker else LOGIT
                if hit.coverage >= coverage or (hit.logit is not None and hit.logit > logit):
                    return True
        return False


def quotes(answer: str, cited: Sequence[Passage]) -> list[Passage]:
    """The sentences or lines of each passage that share the most with the answer."""
    told, found = _facts(answer), []
    for passage in cited:
        lines, line = [], passage._replace(text="")
        for start, end in pairwise([0, *sentence_ends(passage.text)]):
            lines.append(line := line.following(passage.text[start:end]))
        shared = {line: len(_facts(line.text) & told) for line in lines}
        best = sorted(lines, key=lambda line: -shared[line])[:MOST_QUOTES]
        found += [line for line in lines if line in best and 2 * shared[line] > shared[best[0]]]
    return found


def _facts(text: str) -> set[str]:
    """Its numbers, and the stems of its other words. Text with no spaces gives pairs of characters."""
    rest = numbers.NUMBER.sub(" ", text)
    pairs = {"".join(pair) for run in words.UNSPACED_RUN.findall(rest) for pair in pairwise(run)}
    return numbers.stated(text) | words.stems(words.UNSPACED_RUN.sub(" ", rest)) | pairs


def _known(passage: Passage) -> set[str]:
    """What an answer can take from a passage, with its place and its headings."""
    text = words.plain("\n".join([passage.source, passage.section or "", *passage.headings, passage.text]))
    is_table = outline.is_in_table(passage)
    capitals = {word.lower() for word in _TOKEN.findall(text) if word != word.lower()}  # "May" and "US" have no stem
    return _facts(text) | numbers.known(f"{text} {passage.page or ''}", is_table) | (capitals & words.STOP_WORDS)


def _identifiers(question: str) -> set[str]:
    """The numbers in names such as K-1077 or "Heron 12". A passage on another such thing can match all the rest."""
    return numbers.stated(" ".join(_IDENTIFIER.findall(question)))
