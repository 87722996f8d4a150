"""The text layer of a PDF, page by page. PDFium finds the characters and their order, and we mend them into words."""

import bisect
import ctypes
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any

from tieredkv.documents.reading import Part, Reading, UnreadableError
from tieredkv.errors import UnsupportedError, require_extra

_LISTED_PAGES = 8
_UNKNOWN = "\ufffd"
_ACCENTS = "`´ˆ˜¯˘˙¨˚˝ˇ¸˛"
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328"
_TEX_LIGATURES = {chr(first + n): each for first in (11, 27) for n, each in enumerate(["ff", "fi", "fl", "ffi", "ffl"])}
_ARABIC = re.compile("(?<=[\u0621-\u064a\u0671-\u06d3])[\u0621-\u064a\u0671-\u06d3]")
_EXPONENT = re.compile(r"[-+−–]?\d|[-−]$")
_WORD = re.compile(r"\w+(?:-\w+)*")
_CUT = re.compile(r"(?<![\w-])([\w-]+)([-\xad\u2010]) ?\n([\w-]+)")
_UNSPACED = re.compile("[\u3001-\u30ff\u3400-\u9fff\uff01-\uff5e]")  # Chinese and Japanese


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    scanned, unmapped, broken, has_text = [], [], [], False
    words: set[str] = set()
    sizes: Counter[float] = Counter()
    with closing(_opened(file, reading)) as document:
        from pypdfium2 import PdfiumError

        count = len(document)
        for number in range(1, count + 1):
            try:
                with closing(document[number - 1]) as source:
                    page = _Page(source.get_textpage())
                    text = "\n".join([page.markdown(sizes), *dict.fromkeys(_filled_fields(source))]).strip()
            except PdfiumError:
                broken.append(number)
                continue
            if page.has_unmapped:
                unmapped.append(number)
            if text.replace(_UNKNOWN, "").strip():
                has_text = True
                yield Part(_whole_words(text, words) + "\n\n", number)
            elif not page.has_unmapped:
                scanned.append(number)

    if unmapped and not has_text:
        raise reading.refusal("has no text layer that can be read: its fonts have no Unicode map, so it needs OCR")
    if not has_text:
        scan = "has no text layer: it is scanned or blank, and a scan needs OCR first"
        raise reading.refusal("is broken: its pages cannot be read" if broken else scan)
    for pages, predicate in [
        (scanned, "has no text layer on {}: scanned, blank or broken"),
        (unmapped, "has a font with no Unicode map on {}: its characters are guessed, or read as U+FFFD"),
        (broken, "is broken on {}; the rest was read"),
    ]:
        if pages:
            shown, more = ", ".join(map(str, pages[:_LISTED_PAGES])), len(pages) - _LISTED_PAGES
            listed = f"page{'s' * (len(pages) > 1)} {shown}" + (f" and {more} more" if more > 0 else "")
            reading.note(f"{reading.name} {predicate.format(f'{listed} of {count}')}")


def _opened(file: IO[bytes], reading: Reading) -> Any:
    try:
        require_extra("documents", "pypdfium2")
    except UnsupportedError as error:
        raise UnreadableError.failed(reading.name, error) from None
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(file)  # one that only restricts editing or copying needs no password
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise reading.refusal("is encrypted: save a copy without the password") from None
        raise reading.refusal("is broken: it is cut short or damaged, or has no pages") from None
    if document.get_formtype() in (pypdfium2.raw.FORMTYPE_XFA_FULL, pypdfium2.raw.FORMTYPE_XFA_FOREGROUND):
        reading.note(f"{reading.name} has an XFA form, which is not read")
    else:
        document.init_forms()
    return document


def _filled_fields(page: Any) -> Iterator[str]:
    """What was typed into a form is kept beside the page, not in it."""
    from pypdfium2 import raw

    def string(getter: Any, *arguments: Any) -> str:
        buffer = (ctypes.c_ushort * (getter(*arguments, None, 0) // 2))()
        getter(*arguments, buffer, ctypes.sizeof(buffer))
        return bytes(buffer)[:-2].decode("utf-16-le", "replace")

    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        field, form = raw.FPDFPage_GetAnnot(page, index), page.formenv
        value, label, name = (string(raw.FPDFAnnot_GetStringValue, field, key) for key in (b"V", b"TU", b"T"))
        if form:  # which also finds what a field inherits
            value = string(raw.FPDFAnnot_GetFormFieldValue, form, field) or value
            label = label or string(raw.FPDFAnnot_GetFormFieldAlternateName, form, field)
            name = name or string(raw.FPDFAnnot_GetFormFieldName, form, field)
        if raw.FPDFAnnot_GetSubtype(field) == raw.FPDF_ANNOT_FREETEXT:  # typed straight onto the page
            label, value = "added text", string(raw.FPDFAnnot_GetStringValue, field, b"Contents")
        raw.FPDFPage_CloseAnnot(field)
        if value not in ("", "Off"):
            yield f"{label or name}: " + "\n".join(value.splitlines())


@dataclass
class _Run:
    """Characters that one command draws."""

    places: range
    text: str
    x: float
    y: float
    size: float
    is_level: bool


class _Page:
    """Mends `_letters` in place, so that its indexes stay PDFium's. Character 2 is a hyphen at the end of a line."""

    def __init__(self, text_page: Any) -> None:
        from pypdfium2 import raw

        self._raw, self._page, self._handle = raw, text_page, text_page.raw
        text, count = text_page.get_text_range().replace("\ufffe", "\x02"), text_page.count_chars()
        if len(text) != count:  # the quick call leaves some characters out
            text = "".join(chr(min(raw.FPDFText_GetUnicode(self._handle, place), 0x10FFFF)) for place in range(count))
        self._text, self._letters = text, list(text)
        self.has_unmapped = self._mark_unmapped()
        self._runs = list(self._runs_drawn_once())
        for found in re.finditer(f"[{_ACCENTS}]", text):
            if self._letters[found.start()] == found[0]:
                self._set_accent(found.start())
        for place in (found.start() for found in _ARABIC.finditer(text)):
            if self._origin(place) == self._origin(place - 1):  # PDFium also reverses the letters within a ligature
                self._letters[place - 1 : place + 1] = "", self._letters[place] + self._letters[place - 1]
        self._close_letter_spacing()
        self._mark_exponents()

    def markdown(self, sizes: Counter[float]) -> str:
        """`sizes` counts the document's characters so far by size. A few lines above the usual size are a heading."""
        breaks = re.finditer("[\n\x02]", self._text)
        starts = [0, *(found.end() for found in breaks if self._letters[found.start()].strip(" "))]
        line_sizes: dict[int, float] = {}
        for run in self._runs:
            sizes[run.size] += len(run.text)
            if run.text.upper() != run.text.lower() or run.text[0].isalpha():
                line = bisect.bisect(starts, run.places[0]) - 1
                line_sizes[line] = min(run.size, line_sizes.get(line, run.size))
        usual, blocks, ends = max(sizes, key=sizes.__getitem__, default=0), [], [*starts[1:], None]
        for size, lines in itertools.groupby(range(len(starts)), lambda line: line_sizes.get(line, 0)):
            text = "".join("".join(self._letters[starts[line] : ends[line]]) for line in lines)
            text = re.sub("[\0-\x08\x0b-\x1f]", "", text.replace("\x02", "-\n")).replace("\t", " ").replace("\xa0", " ")
            is_short = text.count("\n") <= 3 and 2 < len(text.strip()) < 160
            if size > 1.15 * usual and is_short and text.strip()[-1] not in ".,-":
                level = 1 if size > 1.6 * usual else 2 if size > 1.3 * usual else 3
                text = f"\n{'#' * level} " + re.sub(r"(?<!-)\n", " ", text.strip()) + "\n\n"
            blocks.append(text)
        text = re.sub(r" (?<=\S ) *(?= |$)", "", "".join(blocks), flags=re.MULTILINE)  # the padding of justified lines
        return re.sub(r"\n\s*\n", "\n\n", text).strip()

    def _origin(self, place: int) -> tuple[float, float]:
        x, y = ctypes.c_double(), ctypes.c_double()
        self._raw.FPDFText_GetCharOrigin(self._handle, place, x, y)
        return x.value, y.value

    def _is_added(self, place: int) -> bool:
        """Whether PDFium put this space or line end in for a gap."""
        return bool(self._raw.FPDFText_IsGenerated(self._handle, place) == 1)

    def _mark_unmapped(self) -> bool:
        """With no Unicode map, PDFium gives a font's own codes. Those of TeX's bitmap fonts are mostly ASCII."""
        checked, letters = self._raw.FPDFText_HasUnicodeMapError, self._letters
        is_unmapped = ctypes.cast(checked, type(checked))  # with no check of the arguments' types, twice as fast
        flags = map(is_unmapped, itertools.repeat(self._handle), range(len(letters)))
        found = dict(itertools.compress(enumerate(letters), flags))
        plain = re.findall("[a-z0-9 ]", "".join(found.values()))
        is_ascii = len(plain) > 0.6 * len(found) and len(set(plain)) > 10
        for place, letter in found.items():
            beside = "".join(letters[n] for n in (place - 1, place + 1) if 0 <= n < len(letters) and n not in found)
            is_ligature = "\x1b" <= letter <= "\x1f" and re.search("[a-z]", beside)
            letters[place] = _TEX_LIGATURES.get(letter, letter) if is_ascii or is_ligature else _UNKNOWN
        return bool(found)

    def _spans(self) -> Iterator[range]:
        """The characters of each drawing command, line by line. A call for each character would be slow."""

        def command(place: int) -> bytes:
            return bytes(self._raw.FPDFText_GetTextObject(self._handle, place))

        for line in re.finditer(r"\S(?:[^\n\x02]*[^\s\x02])?", self._text):
            if command(line.start()) == command(line.end() - 1):
                yield range(*line.span())
                continue
            for _, group in itertools.groupby((n for n in range(*line.span()) if self._text[n] != " "), command):
                places = list(group)
                yield range(places[0], places[-1] + 1)

    def _runs_drawn_once(self) -> Iterator[_Run]:
        """Erases text that is drawn again in nearly the same spot, to look bold or cast a shadow."""
        raw, matrix = self._raw, self._raw.FS_MATRIX()
        drawn: dict[tuple[str, float, float], _Run] = {}
        for own in self._spans():
            first, text = own[0], self._text[own.start : own.stop]
            raw.FPDFText_GetMatrix(self._handle, first, matrix)
            size = abs(raw.FPDFText_GetFontSize(self._handle, first)) * math.hypot(matrix.c, matrix.d)
            run = _Run(own, text, *self._origin(first), size=round(size, 1), is_level=matrix.b == 0)
            near = min(size / 8, 2)
            squares = [(text, (run.x + dx) // 4, (run.y + dy) // 4) for dx in (-2, 2) for dy in (-2, 2)]
            if any(math.hypot(run.x - twin.x, run.y - twin.y) < near for twin in filter(None, map(drawn.get, squares))):
                self._letters[own.start : own.stop] = [""] * len(own)
            else:
                drawn[text, run.x // 4, run.y // 4] = run
                yield run

    def _set_accent(self, place: int) -> None:
        """TeX draws an accent as a character of its own, over its letter, and sometimes later in the line."""
        letters, reach = self._letters, 3 if self._letters[place] == "`" else 100
        mark = _COMBINING[_ACCENTS.index(letters[place])]
        left, bottom, right, top = self._page.get_charbox(place)
        nearby = range(max(0, place - reach), min(len(letters), place + reach))
        for base in sorted(nearby, key=lambda other: abs(other - place)):
            if not letters[base].isalpha() or letters[base] in _ACCENTS:
                continue
            box = self._page.get_charbox(base, loose=True)
            if box[0] < (left + right) / 2 < box[2] and box[1] < top and bottom < box[3] + (box[3] - box[1]) / 4:
                letters[base] = unicodedata.normalize("NFC", letters[base].replace("ı", "i") + mark)
                letters[place] = ""
                if abs(base - place) == 2 and self._is_added((base + place) // 2):
                    letters[(base + place) // 2] = ""
                return

    def _close_letter_spacing(self) -> None:
        """Where letters are drawn singly at a fixed pitch, the gap after a thin letter is no space."""
        for _, line in itertools.groupby(self._runs, lambda run: (run.y, len(run.places) == 1)):
            steps = [(run, round(after.x - run.x, 1)) for run, after in itertools.pairwise(line)]
            if len(steps) <= 3:
                continue
            for pitch, count in Counter(step for _, step in steps).most_common(1):
                for run, step in steps if count > max(3, 0.7 * len(steps)) else []:
                    if step == pitch < 0.65 * run.size and self._is_added(run.places[0] + 1):
                        self._letters[run.places[0] + 1] = ""

    def _mark_exponents(self) -> None:
        """A million must not read as 106. PDFium also takes the step down after an exponent for a new line."""
        for before, run in itertools.pairwise(self._runs):
            start, first, rise = before.places[-1] + 1, run.places[0], run.y - before.y
            if not run.is_level or run.x < before.x or abs(rise) > 0.6 * max(run.size, before.size):
                continue
            if "\n" in self._letters[start:first]:
                self._letters[start:first] = [" "] + [""] * (first - start - 1)
            is_raised = first == start and run.size < 0.85 * before.size and rise > 0.2 * before.size
            if is_raised and _EXPONENT.match(run.text):
                self._letters[first] = "^" + self._letters[first]


def _whole_words(page: str, words: set[str]) -> str:
    """Joins what the end of a line has cut. The document's `words` so far tell a compound from a cut word."""

    def whole(cut: re.Match[str]) -> str:
        start, hyphen, end = cut.groups()
        if not start[-1].isalpha() or not end[0].isalpha():
            return cut[0]
        if hyphen == "\xad" or (start + end).lower() in words:
            return start + end
        is_compound = "-" in start + end or start[-1].isupper() != end[0].isupper()
        is_known = f"{start}-{end}".lower() in words or {start.lower(), end.lower()} <= words
        return f"{start}-{end}" if is_compound or is_known else start + end

    words.update(_WORD.findall(_CUT.sub(" ", page).lower()))
    page = _CUT.sub(whole, page).replace("\xad", "")
    if not _UNSPACED.search(page):
        return page
    # These scripts have no spaces, and a full line may end in the middle of a word.
    lines = page.split("\n")
    widths = [sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in line) for line in lines]
    full = 0.8 * max(widths)
    return "".join(
        line if width >= full and _UNSPACED.match(line[-1:]) and _UNSPACED.match(following) else line + "\n"
        for line, width, following in zip(lines, widths, [*lines[1:], ""], strict=True)
    ).removesuffix("\n")
