"""One file, pipe, standard input or string of bytes, as parts of text."""

import io
import os
import re
import stat
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from tieredkv.documents import formats, plain
from tieredkv.documents.limits import LARGEST_COPY, MIB
from tieredkv.documents.reading import EmptyError, Note, NotTextError, Part, Reading, UnreadableError, cleaned
from tieredkv.documents.streams import gunzipped, rejoined

if TYPE_CHECKING:
    from tieredkv.documents.conversion import Conversion

STANDARD_INPUT = "-"
_CONTROL = re.compile(rb"[\x00-\x08]")


def name_of(path: str | os.PathLike[str]) -> str:
    """Valid Unicode even where the file's name is not, and different for different files."""
    if os.fspath(path) == STANDARD_INPUT:
        return "standard input"
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def suffix_of(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


class Document:
    """Making one refuses what can be known from the start of the text. It does not hold its file open.

    Plain text is streamed. Any other format is converted now, and again only if the file changes.
    A named pipe cannot be looked into and left, so it is refused, and its `is_plain` is sure, only once it is read.
    """

    def __init__(
        self,
        path: str,
        *,
        raw: bool,
        encoding: str | None,
        note: Note,
        in_folder: bool = False,
        content: bytes | None = None,
    ) -> None:
        """With `content`, nothing is opened and `path` is only a name."""
        self.name = name_of(path) if content is None else path
        self.path = None if path == STANDARD_INPUT or content is not None else Path(path)
        self._content = None if content is None else io.BytesIO(content)
        self.in_folder = in_folder
        self._raw = raw
        self._reading = Reading(self.name, encoding, note, "" if raw else suffix_of(path))
        self.is_plain = raw or formats.suggests_plain(self._reading.suffix)
        self._converted: tuple[object, Conversion] | None = None  # with the version of the file that it is of
        self._begun: Iterator[Part] | None = None
        self._was_read = False
        with self._reading.naming_failures():
            self.size = self._regular_size(path) if content is None else len(content)
        if self.path is None:
            self._begun = _started(self._read(self._reading))
        elif self.size is not None:
            with closing(self._read(replace(self._reading, note=lambda _: None))) as parts:
                next(part for part in parts if not part.text.isspace())

    @property
    def done(self) -> float:
        """How far `parts` has come, from 0 to 1. It stays 0 until the end where the size is not known."""
        return self._reading.done

    def parts(self) -> Iterator[Part]:
        """The text in order. A fault further on in the file raises `UnreadableError` when it is reached."""
        if self._was_read and (self.path is None or self.size is None):
            raise self._reading.refusal("can be read only once")
        self._was_read = True
        if self._begun is not None:
            return self._begun
        self._reading.done = 0.0
        return self._read(self._reading)

    def _regular_size(self, path: str) -> int | None:
        if self.path is not None:
            status = os.stat(path)  # noqa: PTH116 (Path makes the current folder of an empty name)
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        if sys.stdin is None:
            raise self._reading.refusal("is closed")
        with suppress(OSError):  # what stands in for standard input may have no descriptor
            status = os.fstat(sys.stdin.fileno())
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def _read(self, reading: Reading) -> Generator[Part, None, None]:
        has_text = False
        with reading.naming_failures(), ExitStack() as stack:
            source = stack.enter_context(self.path.open("rb")) if self.path else self._content or sys.stdin.buffer
            head = source.read(formats.HEAD)
            file = stored = rejoined(head, source)
            if head.startswith(formats.GZIP_START) and not self._raw:
                unpacked = stack.enter_context(gunzipped(stored, reading))
                head = unpacked.read(formats.HEAD)
                file = rejoined(head, unpacked)
            reader = formats.PLAIN if self._raw else formats.identify(head, reading)
            self.is_plain = reader == formats.PLAIN
            if self.is_plain:
                parts = _plain_parts(file, head, reading)
            else:
                parts = self._conversion(reader, file, stored, reading).parts(reading)
            for part in parts:
                if self.size and self.is_plain:
                    reading.done = min(1.0, stored.tell() / self.size)
                has_text = has_text or not part.text.isspace()
                yield part
        if not has_text:
            raise EmptyError.because(self.name, "is empty: there is nothing to read")
        reading.done = 1.0

    def _conversion(self, reader: str, file: IO[bytes], stored: IO[bytes], reading: Reading) -> "Conversion":
        """`file` is `stored` itself, or what that unpacks to."""
        from tieredkv.documents.conversion import Conversion  # the worker starts faster without its imports

        if self.path is None or self.size is None:
            return Conversion(reader, _content(file, reading), stored.tell(), reading)
        status, real = self.path.stat(), os.path.realpath(self.path)
        # A forked process cannot share the text on disk with its parent.
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid())
        if self._converted is None or self._converted[0] != version:
            # A path such as /dev/stdin means another file in the worker.
            if file is stored and not real.startswith("/dev/") and Path(real).exists():
                self._converted = version, Conversion(reader, real, status.st_size, reading)
            else:
                self._converted = version, Conversion(reader, _content(file, reading), stored.tell(), reading)
        return self._converted[1]


def _plain_parts(file: IO[bytes], head: bytes, reading: Reading) -> Iterator[Part]:
    try:
        yield from cleaned(plain.read(file, reading), reading)
    except UnreadableError as error:
        if error.cause.startswith("it is binary") and _CONTROL.search(head):  # not text in an unknown encoding
            raise NotTextError.because(reading.name, error.cause.removeprefix("it ")) from None
        raise


def _content(file: IO[bytes], reading: Reading) -> bytearray:
    data = bytearray()
    while block := file.read(MIB):
        data += block
        if len(data) > LARGEST_COPY:
            raise reading.refusal(f"is over the limit of {LARGEST_COPY // MIB:,} MiB for a document in a pipe or gzip")
    return data


def _started(parts: Iterator[Part]) -> Iterator[Part]:
    """Reads ahead, so that empty or binary input is refused now."""
    ahead = [next(parts)]
    if ahead[0].text.isspace() and (second := next(parts, None)):
        ahead.append(second)
    return (part for source in (ahead, parts) for part in source)
