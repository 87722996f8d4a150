"""Measuring JSON by its values, each of which takes far more memory than the two or three bytes that can spell it."""

from collections.abc import Iterable, Iterator
from typing import Any

MOST_OBJECTS, BYTES_AN_OBJECT = 500_000, 16  # a text may have so many, or one for so many bytes if that is more


def most_objects(size: int) -> int:
    return max(MOST_OBJECTS, size // BYTES_AN_OBJECT)


def is_too_dense(texts: Iterable[bytes], most: int) -> bool:
    """Whether they spell more than `most` strings, arrays and objects in all. Nothing is parsed."""
    for text in texts:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        if (most := most - text.count(b'"') // 2) < 0:
            return True
        markup = b"".join(text.split(b'"')[::2])
        if (most := most - markup.count(b"[") - markup.count(b"{")) < 0:
            return True
    return False


def values_in(value: Any) -> Iterator[Any]:
    """It, and all that it holds at any depth."""
    unseen = [value]
    while unseen:
        yield (value := unseen.pop())
        unseen += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
