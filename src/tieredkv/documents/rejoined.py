"""Looking at the start of a stream that cannot go back."""

import io
from typing import IO, Any


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def rejoined(head: bytes, rest: IO[bytes]) -> IO[bytes]:
    """`head`, then what is left in `rest`. Closing it leaves `rest` open."""
    return io.BufferedReader(_Rejoined(head, rest))
