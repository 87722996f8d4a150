"""Sizes in bytes, and counts, as people write them."""

import re
from dataclasses import dataclass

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


def readable(nbytes: int) -> str:
    """Such as "4.7 MiB"."""
    unit = next((unit for unit in ("GiB", "MiB", "KiB") if nbytes >= UNITS[unit]), None)
    return f"{nbytes / UNITS[unit]:.1f}".removesuffix(".0") + f" {unit}" if unit else f"{nbytes} bytes"


def counted(count: int, noun: str) -> str:
    """Such as "1 file" or "2,500 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
