"""The one sentence that answers, where the text around it is about something else.

A small model that is shown a line of a log or a list among unrelated ones often answers from those.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile

from tieredkv.archive import words
from tieredkv.archive.passage import Passage
from tieredkv.archive.segment import Segment
from tieredkv.archive.words import Term

# A wrapped line goes on in lower case, and "Mr." or "J." ends nothing.
_SENTENCE_END = re.compile(
    r"""(?<![A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)[.!?]["')”’]?(?:[ \t]*\n\s*|\s+(?![a-z\s]))|\n\s*(?=[A-Z#*-])|\n\s*\n"""
)
_WANTS_MORE = re.compile(
    r"\b(?:why|how (?:do|does|did|is|are|was|can|to|should|would)|explain|describe|summar\w+|list|about|all)\b", re.I
)
_LEANS = re.compile(r"\W*(?:\w+\W+)?(?:he|her|his|it|its|she|that|their|these|they|this|those)\b", re.IGNORECASE)


def lone_statement(around: Passage, question: str, terms: Sequence[Term]) -> Passage | None:
    """The sentence of `around` that matches the question and adds a name or a number, if it stands alone.

    It does if no neighbour shares a word with it. Sentences that go on with "he" or "it" come along.
    """
    if _WANTS_MORE.search(question):
        return None
    edges = sorted({0, *(match.end() for match in _SENTENCE_END.finditer(around.text)), len(around.text)})
    sentences, index = [around.text[start:end] for start, end in pairwise(edges)], Segment()
    index.append([(Passage(sentence), b"") for sentence in sentences], at=0)
    matches = _places(index, terms)
    if (at := _only_best(matches)) is None or not sentences[at].rstrip().endswith(".") or _LEANS.match(sentences[at]):
        return None
    own, asked = _places(index, words.terms(sentences[at])), set(words.words_of(question))
    is_tied = any(places & {at - 1, at + 1} for places in [*own.values(), *matches.values()])
    if is_tied or not any(_is_specific(term) and term.words.casefold() not in asked for term in own):
        return None
    text = sentences[at] + "".join(takewhile(_LEANS.match, sentences[at + 1 :]))
    return around._replace(text=around.text[: edges[at]]).following(text)


def _places(index: Segment, terms: Sequence[Term]) -> dict[Term, set[int]]:
    """The sentences that have each term, for the terms that any has."""
    found = {term: set(index.having([term.words], "told").tolist()) for term in terms if not term.is_bonus}
    return {term: places for term, places in found.items() if places}


def _only_best(matches: dict[Term, set[int]]) -> int | None:
    """The sentence with more terms than any other, if those are most of them, and two or a name."""
    counts = Counter(at for places in matches.values() for at in places).most_common(2)
    if not counts or (len(counts) > 1 and counts[0][1] == counts[1][1]):
        return None
    at, count = counts[0]
    is_enough = count > 1 or any(term.is_name for term in matches)
    return at if is_enough and 2 * count > len(matches) else None


def _is_specific(term: Term) -> bool:
    return term.is_name or any(map(str.isdigit, term.words))
