"""The options of a policy: dataclass fields that know their valid range."""

import math
from dataclasses import field
from typing import Any

from tieredkv.memory.formats import CODECS
from tieredkv.sizes import Size

MOST_SLOTS = 1 << 20
LEAST_BUDGET, MOST_BUDGET_BYTES = 80, 256 << 30
AUTO = "auto"


def number(default: float, low: float, high: float = math.inf) -> Any:
    """An option from `low` to `high`. It is whole if its default is an int."""
    kind = "a whole number" if isinstance(default, int) else "a number"
    valid = f"{kind} from {low} to {high:,}" if high < math.inf else f"{kind} of at least {low}"
    return field(default=default, metadata={"valid": valid, "accepts": lambda x: low <= x <= high and x < math.inf})


def choice(*names: str) -> Any:
    """An option that is one of `names`; the first is its default."""
    return field(default=names[0], metadata={"valid": " or ".join(names), "accepts": names.__contains__})


def formats() -> Any:
    """An option that names the format of keys and values, or of each with a slash between. Its default is AUTO."""

    def accepts(text: str) -> bool:
        return text == AUTO or (text.count("/") < 2 and set(text.split("/")) <= {"16", *CODECS})

    valid = f"{AUTO}, 16, {' or '.join(CODECS)}, or one for keys and one for values, as in 8/4"
    return field(default=AUTO, metadata={"valid": valid, "accepts": accepts})


def tokens_or_size(default: int | str) -> Any:
    """A budget. It can be AUTO only where that is its default."""
    takes_auto = default == AUTO

    def accepts(value: int | Size | str) -> bool:
        if isinstance(value, str):
            return takes_auto and value == AUTO
        if isinstance(value, Size):
            return 0 < value.nbytes <= MOST_BUDGET_BYTES
        return LEAST_BUDGET <= value <= MOST_SLOTS

    def read(text: str) -> int | Size | str:
        return AUTO if text == AUTO else Size.parse(text) or int(text)

    valid = f"{LEAST_BUDGET} to {MOST_SLOTS:,} tokens, or a size such as 64MiB, up to {Size(MOST_BUDGET_BYTES)}"
    if takes_auto:
        valid += f", or {AUTO}"
    return field(default=default, metadata={"valid": valid, "accepts": accepts, "read": read})
