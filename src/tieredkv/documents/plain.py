"""Plain text, which takes in Markdown and code."""

from collections.abc import Iterator
from typing import IO

from tieredkv.documents.decoding import decode
from tieredkv.documents.reading import Part, Reading


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    for text in decode(file, reading):
        yield Part(text)
