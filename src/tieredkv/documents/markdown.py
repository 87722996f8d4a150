"""The pieces of Markdown that several readers write."""

import re

_ROMAN_DIGITS = ["", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"]


def fenced(code: str, language: str = "") -> str:
    fence = "`" + max(["``", *re.findall("`+", code)], key=len)
    return f"{fence}{language}\n{code.rstrip()}\n{fence}" if code.strip() else ""


def table(rows: list[list[str]]) -> str:
    """The first row is the head."""
    if not rows:
        return ""
    width = max(map(len, rows))
    rows = [rows[0] + [""] * (width - len(rows[0])), ["---"] * width, *rows[1:]]
    cells = [[" ".join(text.split()).replace("|", r"\|") for text in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def roman(number: int) -> str:
    if not 0 < number < 1000:
        return str(number)
    places = zip(f"{number:03}", ["cdm", "xlc", "ivx"], strict=True)
    return "".join(_ROMAN_DIGITS[int(digit)].translate(str.maketrans("ivx", letters)) for digit, letters in places)
