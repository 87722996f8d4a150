"""Streams that cannot go back: looking at the start of one, and unpacking gzip."""

import gzip
import io
from contextlib import suppress
from typing import IO, Any

from tieredkv.documents import limits
from tieredkv.documents.reading import Reading


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest, self._position = io.BytesIO(head), rest, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Gunzipped(gzip.GzipFile):
    def __init__(self, packed: IO[bytes], reading: Reading) -> None:
        super().__init__(fileobj=packed, mode="rb")
        self._packed, self._reading, self._unpacked = packed, reading, 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(-1 if size is None else size)
        self._unpacked += len(data)
        if self._unpacked > limits.unpacking_limit(self._packed.tell()):
            raise self._reading.refusal(limits.BOMB)
        return data


def rejoined(head: bytes, rest: IO[bytes]) -> IO[bytes]:
    """`head`, then what is left in `rest`. Closing it leaves `rest` open."""
    return io.BufferedReader(_Rejoined(head, rest))


def gunzipped(packed: IO[bytes], reading: Reading) -> Any:
    """Unpacks the start on trial, so that a bomb is refused before any of its text is used."""
    start = packed.read(limits.MIB // 4)
    with suppress(EOFError), _Gunzipped(io.BytesIO(start), reading) as trial:
        while trial.read(limits.MIB // 16):
            pass
    return _Gunzipped(rejoined(start, packed), reading)
