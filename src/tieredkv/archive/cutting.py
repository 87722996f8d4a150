"""Cutting a text into passages or sentences. Both tile it."""

import re
from collections.abc import Iterator
from itertools import chain

from tieredkv.archive import outline
from tieredkv.archive.passage import Passage
from tieredkv.archive.words import STOP_WORDS

SHORTEST, LONGEST = 120, 360  # in bytes, which follow tokens across scripts better than characters do

_CLOSER = r"""(?:["')\]]|”|’)?"""
# The latest cut of the best kind wins. A full stop after a short capitalised word is taken for "Mr." or "J."
_STOP = r"(?:[!?]|\.(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.))"
_CUTS = (r"\n\n", rf"{_STOP}{_CLOSER}\n", rf"{_STOP}{_CLOSER} |。|！|？|।", r"\n", r"[ \t]|，|、")
_SPAN = f".{{{SHORTEST},{LONGEST}}}"
_PASSAGE = re.compile(
    "|".join(f"{_SPAN}(?:{cut})" for cut in _CUTS).encode() + rb"|%b(?![\x80-\xbf])" % _SPAN.encode(), re.DOTALL
)
_ROWS = re.compile(rb".{0,%d}\n|%b" % (LONGEST, _PASSAGE.pattern), re.DOTALL)  # a row is cut only if it is too long
_SIGHT = LONGEST + 8  # how far a cut looks

_LINE = re.compile(r"[^\n\r]*[\n\r]*")
_TABLE_ROW = re.compile(r"\s*\||.*\S\t")
_NUMBERING = re.compile(r"\W*\w{1,3}\.\s+")
_END = re.compile(r"""(?<![.!?…؟])[.!?…؟]+["')\]”’*_]*(?:\s+|$)|[。！？।]+[」』”’）]*\s*""")
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e)$")
_INITIAL = re.compile(r"\b[A-Z]$")
_WORD = re.compile(r"\w*")
_PROSE = re.compile(r"[^\W\d]{2,},? [^\W\d]+,? \w")
_NARROWEST = 50  # characters at which prose is wrapped
_MOST_WRAPS = 8  # lines over which a sentence is followed


def cut(text: Passage, before: str, is_complete: bool = False) -> tuple[list[Passage], Passage]:
    """The passages that later text cannot change, and the rest. They do not depend on the pieces in which it came.

    `before` is the text of the passage before. No passage runs over a change of headings.
    """
    data, at = text.text.encode(), 0
    settled = len(data) if is_complete else len(data) - _SIGHT - outline.SIGHT
    if settled <= 0:
        return [], text
    passages, last, headings = [], text._replace(text=""), text.headings
    kind = outline.kind_of(text.source)
    for end, following in chain(outline.changes(data, kind, headings, before), [(len(data), ())]):
        pattern = _ROWS if headings and outline.is_header(headings[-1], kind) else _PASSAGE
        while at < min(end, settled):
            match = pattern.match(data, at, end) if end - at > _SIGHT else None
            piece = match[0] if match else data[at:end]
            passages.append(last := last.following(piece.decode(), headings))
            at += len(piece)
        headings = following
    return passages, last.following(data[at:].decode())


def sentence_ends(text: str) -> list[int]:
    """Where each sentence ends, with the space after it. In a list, a log or a table each line ends one.

    A line break is within a sentence only if the text looks like wrapped prose, and a full stop follows soon.
    """
    ends: list[int] = []
    wraps: list[int] = []  # line breaks since the last end, which may yet prove to be within a sentence
    for line in _LINE.finditer(text):
        stops = [line.start() + end for end in _stops(line[0])]
        if stops and len(wraps) <= _MOST_WRAPS:
            wraps = []
        ends += stops
        if line.end() not in stops and _is_wrapped(line[0], text[line.end() : line.end() + 16]):
            wraps.append(line.end())
        else:
            ends += [*wraps, line.end()]
            wraps = []
    return sorted({*ends, len(text)})


def _stops(line: str) -> Iterator[int]:
    """The ends of the sentences in a line that have a full stop or the like."""
    if _TABLE_ROW.match(line):
        return
    numbering = _NUMBERING.match(line)
    start = numbering.end() if numbering and any(map(str.isdigit, numbering[0])) else 0
    for stop in _END.finditer(line, start):
        before = (line, max(stop.start() - 4, 0), stop.start())
        if stop[0].strip() == "." and stop.end() < len(line):
            word = _WORD.match(line, stop.end())
            begins_a_sentence = word and word[0].lower() in STOP_WORDS
            if _ABBREVIATION.search(*before) or (_INITIAL.search(*before) and not begins_a_sentence):
                continue
        yield stop.end()


def _is_wrapped(line: str, following: str) -> bool:
    """Whether a line is prose that goes on, in lower case, in the next."""
    if len(line) < _NARROWEST or line.count("\n") > 1 or "=" in line or _TABLE_ROW.match(line):
        return False
    return following.lstrip(" ")[:1].islower() and bool(_PROSE.search(line[-80:]))
