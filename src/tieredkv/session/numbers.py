"""The numbers in a text, each in one spelling, so that "twenty-four" is found in "24" and 4.6 is not found in 6.4."""

import re
from decimal import Decimal

_SMALL = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: n for n, word in enumerate(_SMALL.split())} | {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_PERIODS = ("second", "minute", "hour", "day", "week", "month", "year")
_MONTHS = "january february march april may june july august september october november december"

_DIGITS = r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)*(?:,\d\d?(?![.,]?\d))?"
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_WORD = rf"(?:{'|'.join(_VALUES)})\b(?:(?<=ty)[- ](?:{'|'.join(_SMALL.split()[1:10])})\b)?"
NUMBER = re.compile(
    rf"(?P<date>\d{{4}}-[01]\d-[0-3]\d)|(?P<han>[一二两三四五六七八九十][一二两三四五六七八九十百千万亿]+)|"
    rf"(?P<amount>(?:{_DIGITS}|\b{_WORD}|\b{_SCALE})(?: {_SCALE}(?: (?:and )?{_WORD})?){{0,4}})"
    rf"(?=(?:[ -](?P<period>{'|'.join(_PERIODS)})s?\b)?)",
    re.IGNORECASE,
)


def stated(text: str) -> set[str]:
    """The numbers that an answer states. A length of time comes with its unit, and a date is also one whole."""
    found = set()
    for match in NUMBER.finditer(text):
        if not match["amount"]:
            found.add(match[0])
        elif match["period"]:
            found.add(f"{_value(match['amount'])} {match['period'].lower()}")
        elif match[0].lower() != "one":  # which is mostly no count
            found.add(_value(match["amount"]))
    return found


def known(text: str, is_table: bool = False) -> set[str]:
    """All that an answer may take from a text, whichever way its commas and full stops are read."""
    found = stated(text)
    for match in NUMBER.finditer(text):
        if match["date"]:
            year, month, day = map(int, match[0].split("-"))
            found |= {str(year), str(month), str(day), *_MONTHS.split()[month - 1 : month]}
        elif amount := match["amount"]:
            readings = [amount, re.sub(r"\.(?=\d{3}\b)", "", amount), *(amount.split(",") if is_table else ())]
            values = set(map(_value, readings))
            # The unit may stand elsewhere, as in a table's header.
            found |= values | {f"{value} {period}" for value in values for period in _PERIODS if not match["period"]}
    return found


def _value(amount: str) -> str:
    total = part = Decimal(0)
    for word in re.split(r" (?:and )?|-", amount.lower()):
        if word == "hundred":
            part = (part or 1) * Decimal(100)
        elif word in _SCALES:
            total, part = total + (part or 1) * _SCALES[word], Decimal(0)
        elif word in _VALUES:
            part += _VALUES[word]
        elif (digits := re.sub(r",(?=\d{3})", "", word).replace(",", ".")).count(".") > 1 or len(digits) > 18:
            return word  # a version, an address or a code
        else:
            part += Decimal(digits)
    return f"{(total + part).normalize():f}"
