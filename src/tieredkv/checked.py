"""JSON from a file, checked against the annotations of a dataclass."""

import json
from typing import Annotated, TypeVar

from pydantic import PlainValidator, TypeAdapter, ValidationError


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 53:
        raise ValueError("it must be a natural number below 2^53")
    return value


Count = Annotated[int, PlainValidator(_count)]
T = TypeVar("T")


def parsed(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError, in one line that names the first bad field."""
    try:
        return TypeAdapter(kind).validate_python(json.loads(text))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        message = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ").lower()])
        raise ValueError(" ".join(message.split())) from None  # a key of the file's own is among the words
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
