"""Cutting a text into passages. They tile it, and do not depend on the pieces in which it came."""

import re

from tieredkv.archive.passage import Passage

SHORTEST, LONGEST = 120, 360  # in bytes, which follow tokens across scripts better than characters do

_CLOSER = r"""(?:["')\]]|”|’)?"""
# The latest cut of the best kind wins. A full stop after a short capitalised word is taken for "Mr." or "J."
_STOP = r"(?:[!?]|\.(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.))"
_CUTS = (r"\n\n", rf"{_STOP}{_CLOSER}\n", rf"{_STOP}{_CLOSER} |。|！|？|।", r"\n", r"[ \t]|，|、")
_SPAN = f".{{{SHORTEST},{LONGEST}}}"
_PASSAGE = re.compile(
    "|".join(f"{_SPAN}(?:{cut})" for cut in _CUTS).encode() + rb"|%b(?![\x80-\xbf])" % _SPAN.encode(), re.DOTALL
)
_SIGHT = LONGEST + 8  # how far a cut looks


def cut(text: Passage) -> tuple[list[Passage], Passage]:
    """The passages that later text cannot change, and the rest."""
    data, at = text.text.encode(), 0
    passages, last = [], text._replace(text="")
    while len(data) - at > _SIGHT and (match := _PASSAGE.match(data, at)):
        passages.append(last := last.following(match[0].decode()))
        at = match.end()
    return passages, last.following(data[at:].decode())
