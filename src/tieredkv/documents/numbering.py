"""The numbers of a Word document's lists and headings. They are not in its text: each reader counts them anew."""

import re
from collections import defaultdict

from tieredkv.documents.package import Attributes

Elements = list[tuple[str, Attributes]]
_LEVELS = 9
_PLACE = re.compile(r"%([1-9])")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5}
_ROMAN |= {"iv": 4, "i": 1}


class Numbering:
    def __init__(self, elements: Elements) -> None:
        self._levels: defaultdict[tuple[str, int], Attributes] = defaultdict(dict)  # by scheme, or by "list " and id
        self._schemes: dict[str, str] = {}  # lists of one scheme count together
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        owner, level = "", 0
        for tag, found in elements:
            if tag == "abstractNum":
                owner = found.get("abstractNumId", "")
            elif tag == "num":
                owner = f"list {found.get('numId')}"
            elif tag == "abstractNumId":
                self._schemes[owner] = found.get("val", "")
            elif tag in ("lvl", "lvlOverride"):
                level = _integer(found.get("ilvl"))
            elif tag in ("start", "startOverride", "numFmt", "lvlText", "isLgl"):
                self._levels[owner, level][tag] = found.get("val", "")

    def next_label(self, list_id: str, depth: str | None) -> str:
        """That of the next paragraph in this list, such as `2.1 `, `  (a) ` or `- `."""
        own, level = f"list {list_id}", min(_integer(depth), _LEVELS - 1)
        scheme = self._schemes.get(own, "")
        levels = [self._levels[scheme, each] | self._levels[own, each] for each in range(_LEVELS)]
        starts = [_integer(each.get("start")) for each in levels]
        counts = {each: self._counts[scheme].get(each, starts[each]) for each in range(level)}
        restart = self._levels[own, level].pop("startOverride", None)
        counts[level] = _integer(restart) if restart else self._counts[scheme].get(level, starts[level] - 1) + 1
        self._counts[scheme] = counts

        def spelled(place: re.Match[str]) -> str:
            each = int(place[1]) - 1
            form = "" if "isLgl" in levels[level] else levels[each].get("numFmt", "")
            return _spelled(counts.get(each, starts[each]), form)

        is_bullet = levels[level].get("numFmt") == "bullet"
        label = "-" if is_bullet else _PLACE.sub(spelled, levels[level].get("lvlText", "-")[:100]).strip()
        return "  " * level + label + " " if label else ""


def _integer(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 10 else 0


def _spelled(number: int, form: str) -> str:
    text = ""
    if form.endswith("Letter") and 0 < number <= 780:  # after z come aa and bb
        text = chr(ord("a") + (number - 1) % 26) * (1 + (number - 1) // 26)
    elif form.endswith("Roman") and 0 < number < 4000:
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    else:
        return f"{number:02}" if form == "decimalZero" else str(number)
    return text.upper() if form.startswith("upper") else text
