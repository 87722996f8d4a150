"""Words that the end of a printed line has cut, made whole so that a search finds them."""

import re
from unicodedata import east_asian_width

_WORD = re.compile(r"\w+(?:-\w+)*")
_CUT = re.compile(r"(?<![\w-])([\w-]+)([-\xad\u2010]) ?\n([\w-]+)")
_UNSPACED = re.compile("[\u3001-\u30ff\u3400-\u9fff\uff01-\uff5e]")  # Chinese and Japanese
_FULL_LINE = 0.8  # of the widest on its page; a shorter one ends a heading or a paragraph


class Mender:
    """Takes the pages of one document in order, whose own words tell a compound from a word that was cut."""

    def __init__(self) -> None:
        self._words: set[str] = set()

    def mend(self, page: str) -> str:
        self._words.update(_WORD.findall(_CUT.sub(" ", page).lower()))
        page = _CUT.sub(self._whole, page).replace("\xad", "")
        return _unwrapped(page) if _UNSPACED.search(page) else page

    def _whole(self, cut: re.Match[str]) -> str:
        start, hyphen, end = cut.groups()
        if not start[-1].isalpha() or not end[0].isalpha():
            return cut[0]
        if hyphen == "\xad" or (start + end).lower() in self._words:
            return start + end
        is_compound = (
            "-" in start + end
            or start[-1].isupper() != end[0].isupper()
            or f"{start}-{end}".lower() in self._words
            or {start.lower(), end.lower()} <= self._words
        )
        return start + "-" * is_compound + end


def _unwrapped(page: str) -> str:
    """These scripts have no spaces, and their lines end in the middle of a word with no hyphen."""
    lines = page.split("\n")
    widths = [sum(1 + (east_asian_width(letter) in "WF") for letter in line) for line in lines]
    full = _FULL_LINE * max(widths)
    return "".join(
        line if width >= full and _UNSPACED.match(line[-1:]) and _UNSPACED.match(following) else line + "\n"
        for line, width, following in zip(lines, widths, [*lines[1:], ""], strict=True)
    ).removesuffix("\n")
