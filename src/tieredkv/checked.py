"""JSON from a file, checked against the annotations of a dataclass. msgspec is far quicker to import than pydantic."""

import json
from typing import Annotated, TypeVar

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]
T = TypeVar("T")


def parsed(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError, in one line that names the first bad field."""
    try:
        return msgspec.convert(json.loads(text), kind)  # msgspec's own parser refuses NaN and lone surrogates
    except msgspec.ValidationError as error:
        raise ValueError(" ".join(str(error).split())) from None  # a key of the file's own is among the words
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
