"""The text layer of a PDF, page by page."""

import io
import logging
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tieredkv.documents.limits import MIB, over_limit, unpacking_limit
from tieredkv.documents.lines import Mender
from tieredkv.documents.reading import Part, Reading, UnreadableError
from tieredkv.errors import UnsupportedError, require_extra

_LARGEST_STREAM = 64 * MIB
_LISTED_PAGES = 8
_SPARED_PAGES = 3
_PADDING = re.compile(r"(?<=\S) +(?= |$)", re.MULTILINE)  # of justified lines
_STREAM_LIMITS = ("zlib", "lzw", "run_length", "brotli", "array_based_stream")
# A search for "office" must find it where it is set with a ligature. Controls come from fonts with no Unicode map.
_PLAIN_LETTERS = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_PLAIN_LETTERS |= {code: "" for code in range(32) if chr(code) not in "\t\n"} | {ord("\r"): "\n", 0xA0: " "}


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    try:
        require_extra("documents", "pypdf", "cryptography")
    except UnsupportedError as error:
        raise UnreadableError.failed(reading.name, error) from None
    import pypdf

    for parser in ("pypdf", "fontTools"):
        logging.getLogger(parser).setLevel(logging.CRITICAL)
    budget = _Budget(file.seek(0, io.SEEK_END), reading)
    with budget.enforced():
        pages = list(_opened(pypdf, file, reading).pages)
        for page in pages:  # unpacking is quick and parsing is slow, so a bomb is found before any page is parsed
            budget.spend(_size_of(page))

    blank, broken, failure, mender = [], [], None, Mender()
    for number, page in enumerate(pages, 1):
        reading.done = number / len(pages)
        try:
            with budget.enforced(), budget.sparing_a_page():
                text = _text_of(page, budget)
        except (UnreadableError, OSError, MemoryError):
            raise
        except Exception as error:  # pypdf says that a broken file can raise anything
            broken.append(number)
            failure = failure or error
            continue
        if text:
            yield Part(mender.mend(text) + "\n\n", number)
        else:
            blank.append(number)

    if pages and len(blank) + len(broken) == len(pages):
        if failure:
            raise reading.broken(failure)
        raise reading.refusal("has no text layer: it is scanned or blank, and a scan needs OCR first")
    if blank:
        reading.note(f"{reading.name} has no text layer on {_listed(blank)} of {len(pages)}: scanned or blank")
    if broken:
        reading.note(f"{reading.name} is broken on {_listed(broken)} of {len(pages)}; the rest was read")


def _opened(pypdf: Any, file: IO[bytes], reading: Reading) -> Any:
    encrypted = reading.refusal("is encrypted: save a copy without the password")
    try:
        reader = pypdf.PdfReader(file)
    except NotImplementedError:  # for encryption by certificate or DRM
        raise encrypted from None
    if reader.is_encrypted and not reader.decrypt(""):  # one that only restricts editing opens with no password
        raise encrypted
    return reader


def _size_of(page: Any) -> int:
    from pypdf.errors import LimitReachedError

    try:
        return len(page.get_contents().get_data())
    except (LimitReachedError, MemoryError):
        raise
    except Exception:  # a blank or broken page is named when its turn comes
        return 0


def _text_of(page: Any, budget: "_Budget") -> str:
    # A page can draw one form thousands of times, and this method is the only place to see that.
    extract_form = page.extract_xform_text
    page.extract_xform_text = lambda form, *rest, **named: extract_form(budget.spend_on(form), *rest, **named)
    text = "\n".join([page.extract_text().strip(), *_filled_fields(page)])
    return _PADDING.sub("", text.replace("\r\n", "\n").translate(_PLAIN_LETTERS)).strip()


def _filled_fields(page: Any) -> Iterator[str]:
    """What was typed into a form is kept beside the page, not in it."""
    annotations = page.annotations
    for annotation in annotations if isinstance(annotations, list) else []:
        field = annotation.get_object()
        if isinstance(field, dict) and "/T" not in field and "/Parent" in field:
            field = field["/Parent"]
        if isinstance(field, dict) and "/T" in field and "/V" in field:
            label, value = field["/TU" if "/TU" in field else "/T"], field["/V"]
            if isinstance(value, str) and value not in ("", "/Off"):
                yield f"{label}: {value.removeprefix('/') if field.get('/FT') == '/Btn' else value}"


def _listed(pages: list[int]) -> str:
    shown, more = ", ".join(map(str, pages[:_LISTED_PAGES])), len(pages) - _LISTED_PAGES
    return f"page{'s' * (len(pages) > 1)} {shown}" + (f" and {more} more" if more > 0 else "")


class _Budget:
    """The drawing commands that a file may unpack to. pypdf limits each stream, but not their sum."""

    def __init__(self, file_size: int, reading: Reading) -> None:
        self._reading = reading
        self._limit = unpacking_limit(file_size)
        self._spent = self._tripped = 0
        self._seen_forms: set[int] = set()

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise self._reading.refusal(over_limit(self._limit))

    def spend_on(self, form: Any) -> Any:
        from pypdf.errors import LimitReachedError

        self.spend(0)
        try:
            commands = form.get_data()
        except LimitReachedError:
            self._spent += self._limit + 1
            raise
        # pypdf parses a form again at each use, unless it has no text, as a logo on every page has not.
        self.spend(len(commands) if id(form) not in self._seen_forms or b"BT" in commands else len(commands) // 100)
        self._seen_forms.add(id(form))
        return form

    @contextmanager
    def sparing_a_page(self) -> Iterator[None]:
        """A damaged font trips pypdf's limits too, so the first few such pages count as broken."""
        from pypdf.errors import LimitReachedError

        try:
            yield
        except LimitReachedError as error:
            self._tripped += 1
            if self._tripped > _SPARED_PAGES:
                raise
            self.spend(0)
            raise ValueError(error) from error

    @contextmanager
    def enforced(self) -> Iterator[None]:
        import pypdf
        from pypdf.errors import LimitReachedError

        largest = min(self._limit, _LARGEST_STREAM)
        limits: dict[str, Any] = {f"{kind}_maximum_output_length": largest for kind in _STREAM_LIMITS}
        try:
            # A picture is loaded but not unpacked, so it may be as large as the file.
            with pypdf.apply_configuration(maximum_declared_stream_length=self._limit, **limits):
                yield
        except LimitReachedError as error:
            raise self._reading.refusal(
                f"is broken or an archive bomb: a part of it is over the limit of {largest // MIB} MiB, "
                f"or too complex ({str(error).rstrip('.')})"
            ) from None
        self.spend(0)  # pypdf swallows what is raised inside a form
