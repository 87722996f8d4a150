"""One file, pipe or standard input, as parts of text."""

import os
import stat
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from tieredkv.documents import formats
from tieredkv.documents.limits import MIB, NEVER_ALLOWED
from tieredkv.documents.reading import PART_LENGTH, EmptyError, Note, Part, Reading, UnreadableError
from tieredkv.documents.rejoined import rejoined

STANDARD_INPUT = "-"


def name_of(path: str | os.PathLike[str]) -> str:
    """Valid Unicode even where the file's name is not, and different for different files."""
    if os.fspath(path) == STANDARD_INPUT:
        return "standard input"
    return os.fsencode(path).decode("utf-8", "backslashreplace")


class Document:
    """Making one refuses what can be known from the start of the text. It holds no file open.

    A named pipe cannot be looked into and left, so it is refused, and its `is_plain` is sure, only once it is read.
    """

    def __init__(self, path: str, *, raw: bool, encoding: str | None, note: Note, in_folder: bool = False) -> None:
        self.name = name_of(path)
        self.path = None if path == STANDARD_INPUT else Path(path)
        self.in_folder = in_folder
        self._raw = raw
        self._suffix = self.path.suffix.lower() if self.path else ""
        self.is_plain = raw or formats.suggests_plain(self._suffix)
        self._reading = Reading(self.name, encoding, note, self._suffix)
        self._begun: Iterator[Part] | None = None
        self._was_read = False
        with self._naming_failures():
            self.size = self._regular_size(path)
        if self.path is None:
            self._begun = _started(self._read(self._reading))
        elif self.size is not None:
            with closing(self._read(Reading(self.name, encoding, lambda _: None, self._suffix))) as parts:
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
        with self._naming_failures(), ExitStack() as stack:
            source = stack.enter_context(self.path.open("rb")) if self.path else sys.stdin.buffer
            head = source.read(formats.HEAD)
            kind = formats.PLAIN if self._raw else formats.identify(head, self._suffix, reading)
            self.is_plain = kind is formats.PLAIN
            file: IO[bytes] = source
            if not kind.seeks:
                file = rejoined(head, source)
            elif self.path is None or self.size is None:
                file = stack.enter_context(_spooled(rejoined(head, source), reading))
            for part in _cleaned(kind.read(file, reading), reading):
                if self.size and not kind.seeks:
                    reading.done = min(1.0, source.tell() / self.size)
                has_text = has_text or not part.text.isspace()
                yield part
        if not has_text:
            raise EmptyError.because(self.name, "is empty: there is nothing to read")
        reading.done = 1.0

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (UnreadableError, MemoryError, BrokenPipeError):  # the last is from a note, not from the file
            raise
        except OSError as error:
            raise UnreadableError.failed(self.name, error) from None
        except UnicodeError as error:
            raise self._reading.refusal(f"cannot be decoded: {error}") from None
        except Exception as error:  # on a broken file, the parsers raise errors of every kind
            raise self._reading.broken(error) from error


def _started(parts: Iterator[Part]) -> Iterator[Part]:
    """Reads ahead, so that empty or binary input is refused now."""
    ahead = [next(parts)]
    if ahead[0].text.isspace() and (second := next(parts, None)):
        ahead.append(second)
    return (part for source in (ahead, parts) for part in source)


@contextmanager
def _spooled(pipe: IO[bytes], reading: Reading) -> Iterator[IO[bytes]]:
    """PDF and zip files keep their index at the end."""
    with tempfile.TemporaryFile() as copy:
        while block := pipe.read(MIB):
            copy.write(block)
            if copy.tell() > NEVER_ALLOWED:
                raise reading.refusal(f"is over the limit of {NEVER_ALLOWED // MIB:,} MiB for a document in a pipe")
        yield copy


def _cleaned(parts: Iterator[Part], reading: Reading) -> Iterator[Part]:
    """Parts that are neither empty nor too long, and that SQLite and tokenizers can take."""
    had_nul = False
    for part in parts:
        text = part.text
        if "\0" in text:
            if not had_nul:
                reading.note(f"{reading.name} has NUL characters, which are left out")
            text, had_nul = text.replace("\0", ""), True
        if not text.isascii():  # joins the halves of a pair, which a PDF can give apart
            text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        for start in range(0, len(text), PART_LENGTH):
            yield Part(text[start : start + PART_LENGTH], part.page, part.section)
