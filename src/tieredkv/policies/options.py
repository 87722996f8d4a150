"""The options of a policy: dataclass fields that know their valid range."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

MOST_SLOTS = 1 << 20
UNITS = {"TiB": 1 << 40, "TB": 10**12, "GiB": 1 << 30, "GB": 10**9, "MiB": 1 << 20, "MB": 10**6}
UNITS |= {"KiB": 1 << 10, "kB": 10**3, "B": 1}


@dataclass(frozen=True)
class Size:
    """A number of bytes, as opposed to a number of tokens."""

    nbytes: int

    def __str__(self) -> str:
        unit = next(unit for unit, size in UNITS.items() if self.nbytes % size == 0)
        return f"{self.nbytes // UNITS[unit]}{unit}"

    @classmethod
    def parse(cls, text: str) -> "Size | None":
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([a-z]+)", text)
        unit = match and {unit.lower(): size for unit, size in UNITS.items()}.get(match[2])
        return cls(int(float(match[1]) * unit)) if match and unit else None


def number(default: float, low: float, high: float = math.inf) -> Any:
    """An option from `low` to `high`. It is whole if its default is an int."""
    kind = "a whole number" if isinstance(default, int) else "a number"
    valid = f"{kind} from {low} to {high:,}" if high < math.inf else f"{kind} of at least {low}"
    return field(default=default, metadata={"valid": valid, "accepts": lambda x: low <= x <= high and x < math.inf})


def choice(*names: str) -> Any:
    """An option that is one of `names`; the first is its default."""
    return field(default=names[0], metadata={"valid": " or ".join(names), "accepts": names.__contains__})


def tokens_or_size(default: int, least: int, most_bytes: int) -> Any:
    def accepts(value: int | Size) -> bool:
        return 0 < value.nbytes <= most_bytes if isinstance(value, Size) else least <= value <= MOST_SLOTS

    def read(text: str) -> int | Size:
        return Size.parse(text) or int(text)

    valid = f"{least} to {MOST_SLOTS:,} tokens, or a size such as 64MiB, up to {Size(most_bytes)}"
    return field(default=default, metadata={"valid": valid, "accepts": accepts, "read": read})
