"""What the reader of each format is given, and what it gives back."""

import errno
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tieredkv.errors import InputError

PART_LENGTH = 64_000
_LONGEST_SECTION = 200  # characters
_LASTING = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}
if sys.platform != "win32":  # where it is also the error for a file that another program has open
    _LASTING.add(errno.EACCES)

Note = Callable[[str], object]


@dataclass(frozen=True)
class Part:
    """A stretch of a document. The parts joined are its whole text."""

    text: str
    page: int | None = None  # from 1, in a PDF
    section: str | None = None  # in a format that has no pages, such as "slide 3" or "sheet Budget"

    @property
    def section_name(self) -> str | None:
        """A file can give a sheet any name, so this makes it one short line of valid Unicode."""
        return " ".join((self.section or "").encode(errors="replace").decode().split())[:_LONGEST_SECTION] or None


class UnreadableError(InputError):
    """A file cannot be read. `cause` says why without naming it."""

    cause = ""
    may_pass = False  # the fault is not the file's: a failing disk, say, or a parser that is not installed

    @classmethod
    def because(cls, name: str, predicate: str) -> "UnreadableError":
        error = cls(f"{name} {predicate}")
        error.cause = f"it {predicate}"
        return error

    @classmethod
    def failed(cls, name: str, failure: Exception) -> "UnreadableError":
        cause = getattr(failure, "strerror", None) or str(failure)
        error = cls(f"cannot read {name}: {cause}")
        error.cause, error.may_pass = cause, getattr(failure, "errno", None) not in _LASTING
        return error


class EmptyError(UnreadableError):
    """A file holds no text."""


class NotTextError(UnreadableError):
    """A file is no document, but a picture, a program or an archive, say."""


@dataclass
class Reading:
    """One pass over a file."""

    name: str
    encoding: str | None
    note: Note
    suffix: str = ""  # of the file's name, in lower case and without .gz, such as ".json"
    done: float = 0.0

    def refusal(self, predicate: str) -> UnreadableError:
        return UnreadableError.because(self.name, predicate)

    def broken(self, failure: Exception) -> UnreadableError:
        detail = " ".join(str(failure).split())[:200] or type(failure).__name__
        return self.refusal(f"is broken: {detail}")

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (UnreadableError, MemoryError, BrokenPipeError):  # the last is from a note, not from the file
            raise
        except UnicodeError as error:
            raise self.refusal(f"cannot be decoded: {error}") from None
        except Exception as error:  # on a broken file, the libraries raise errors of every kind
            if isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno):
                raise UnreadableError.failed(self.name, error) from None
            raise self.broken(error) from error


def cleaned(parts: Iterator[Part], reading: Reading) -> Iterator[Part]:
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
